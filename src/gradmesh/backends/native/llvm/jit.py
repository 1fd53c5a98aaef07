"""From LLVM's text form to machine code in this process."""

import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gradmesh.backends.native.llvm import libraries
from gradmesh.backends.native.target import Target, current_target

_DEFINITION = re.compile(
    r"^define (?P<internal>internal )?(?P<heading>[^@\n]*@(?P<name>\w+)[^\n]*) "
    r"(?P<body>\{\n.*?\n\})$",
    re.MULTILINE | re.DOTALL,
)
_lock = threading.RLock()
_library_numbers = itertools.count()


@cache
def machine_for(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    machine_for(current_target())
    return llvm.create_lljit_compiler(use_jit_link=True)


def assemble(text: str, optimised: Collection[str] = ()) -> bytes:
    """An object file. Kernels are already fused and vectorised, so one pass is enough for all
    functions but those to be `optimised`."""
    with _lock, llvm.create_context() as context, ExitStack() as modules:
        machine = machine_for(target := current_target())
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'

        def parsed(text: str) -> Any:
            module = modules.enter_context(llvm.parse_assembly(header + text, context))
            module.verify()
            return module

        module = parsed(_with_only(text, lambda name: name not in optimised) if optimised else text)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        if optimised:
            # The whole pipeline runs only on modules, so these functions get one of their own.
            loops, options = (
                parsed(_with_only(text, optimised.__contains__)),
                llvm.PipelineTuningOptions(2),
            )
            options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = (
                False
            )
            builder = llvm.create_pass_builder(machine, options)
            builder.getModulePassManager().run(loops, builder)
            module.link_in(loops, preserve=True)
        return bytes(machine.emit_object(module))


def _with_only(text: str, is_kept: Callable[[str], bool]) -> str:
    """A module in which the other functions are only declared, and all can be linked to."""

    def change(found: re.Match[str]) -> str:
        heading = "hidden " * bool(found["internal"]) + found["heading"]
        return (
            f"define {heading} {found['body']}" if is_kept(found["name"]) else f"declare {heading}"
        )

    return _DEFINITION.sub(change, text)


def load(image: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Link an object file. The result maps names to addresses, and frees the code when dropped."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in {**libraries.addresses(image), **imports}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(), f"gradmesh{next(_library_numbers)}")
