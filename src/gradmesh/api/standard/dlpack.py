"""Arrays to and from other libraries: DLPack."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard.creation import asarray
from gradmesh.ir.types import BFLOAT16

__all__ = ["from_dlpack"]

HOST = (1, 0)
# DLPack's type codes, and where a tensor of each version keeps its own (dlpack.h).
_UNSIGNED, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """NumPy knows no bfloat16, so those tensors pass through it labelled as integers."""
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


def to_dlpack(x: Array, *, copy: bool | None = None, **options: Any) -> Any:
    # Consumers may ignore the read-only flag, so they get a copy unless they refuse one.
    host = np.asarray(x) if copy is False else np.array(x, order="C")
    if x.dtype != BFLOAT16:
        return host.__dlpack__(**options)
    capsule = host.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array with a copy of the values of any object that has `__dlpack__`."""
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("from_dlpack always copies, since an array shares no writable memory")
    codes = []

    def export(**options: Any) -> Any:
        capsule = x.__dlpack__(**options)
        code = _type_code(capsule)
        codes.append(code.value)
        code.value = _UNSIGNED if code.value == _BFLOAT else code.value
        return capsule

    source = SimpleNamespace(__dlpack__=export, __dlpack_device__=x.__dlpack_device__)
    is_here = tuple(x.__dlpack_device__()) == HOST
    host = np.from_dlpack(source) if is_here else np.from_dlpack(source, device="cpu")
    return asarray(host.view(BFLOAT16) if codes[-1] == _BFLOAT else host, device=device)
