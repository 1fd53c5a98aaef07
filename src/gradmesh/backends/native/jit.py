"""From LLVM's text form to machine code in this process."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_lock = threading.RLock()
_library_numbers = itertools.count()


class Host(NamedTuple):
    """The processor that code is generated for."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@cache
def host() -> Host:
    features = llvm.get_host_cpu_features().flatten()
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = host()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    _machine()
    return llvm.create_lljit_compiler(use_jit_link=True)


def assemble(text: str) -> bytes:
    """An object file. The text is already fused and vectorised, so one pass is enough."""
    with _lock:
        machine = _machine()
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{host().triple}"\n'
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(header + text, context) as module,
        ):
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
            return bytes(machine.emit_object(module))


def load(image: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Link an object file. The result maps names to addresses, and frees the code when dropped."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(), f"gradmesh{next(_library_numbers)}")
