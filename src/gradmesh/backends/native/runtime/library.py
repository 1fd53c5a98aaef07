"""The machine code that all programs share, loaded once."""

import ctypes
from functools import cache

from gradmesh.backends.native import disk_cache
from gradmesh.backends.native.emit import scheduler, stacks, support
from gradmesh.backends.native.llvm import jit
from gradmesh.backends.native.llvm.writer import Module

_FUNCTIONS = (*support.FUNCTIONS, *scheduler.FUNCTIONS)


def _assembled() -> bytes:
    module = Module()
    for define in (stacks.define_switch, *_FUNCTIONS):
        define(module)
    return jit.assemble(str(module))


class Library:
    def __init__(self) -> None:
        names = [f"gm{define.__name__}" for define in _FUNCTIONS]
        self._code = jit.load(disk_cache.cached("support", _assembled), names, {})
        # Workers may still be inside this code when the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._code))
        self.symbols: dict[str, int] = {name: self._code[name] for name in names}
        address, integer = ctypes.c_void_p, ctypes.c_int64
        self.serve = ctypes.CFUNCTYPE(None, address)(self.symbols["gm_serve"])
        self.signal = ctypes.CFUNCTYPE(None, address, integer)(self.symbols["gm_signal"])
        self.enter_phase = ctypes.CFUNCTYPE(integer, address, integer)(
            self.symbols["gm_enter_phase"]
        )
        launcher = ctypes.CFUNCTYPE(integer, address, address, ctypes.py_object)
        self.launch = launcher(self.symbols["gm_launch"])


library = cache(Library)
