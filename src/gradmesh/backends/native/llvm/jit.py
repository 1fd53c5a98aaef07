"""From LLVM's text form to machine code in this process."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gradmesh.backends.native.llvm import libraries
from gradmesh.backends.native.target import Target, current_target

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


def assemble(text: str, optimised: Iterable[str] = ()) -> bytes:
    """An object file. Kernels are already fused and vectorised, so one pass is enough for all
    functions but those to be `optimised`."""
    with _lock:
        machine = machine_for(target := current_target())
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(header + text, context) as module,
        ):
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
            for name in optimised:
                builder = llvm.create_pass_builder(
                    machine, llvm.PipelineTuningOptions(speed_level=2)
                )
                builder.getFunctionPassManager().run(module.get_function(name), builder)
            return bytes(machine.emit_object(module))


def load(image: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Link an object file. The result maps names to addresses, and frees the code when dropped."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in {**libraries.addresses(image), **imports}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(), f"gradmesh{next(_library_numbers)}")
