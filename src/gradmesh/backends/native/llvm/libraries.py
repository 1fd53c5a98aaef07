"""Functions of SciPy and NumPy that machine code calls without Python.

Code names each by a symbol, and the symbol gets its address when the code is loaded. So the code
holds no address, and can be cached on disk.
"""

import ctypes
import importlib
import re
from functools import cache
from typing import Any, Literal

import numpy as np

# "batched" is LAPACK too, where the cores each take some matrices and it must start no threads.
Library = Literal["lapack", "batched", "blas", "special", "sort", "argsort"]

_CYTHON_MODULES = {
    "lapack": "scipy.linalg.cython_lapack",
    "batched": "scipy.linalg.cython_lapack",
    "blas": "scipy.linalg.cython_blas",
    "special": "scipy.special.cython_special",
}
_SYMBOL = re.compile(rb"gm\.(lapack|batched|blas|special|sort|argsort)\.(\w+)\0")
# NumPy's C API keeps these places throughout version 2: that of `PyDataType_GetArrFuncs` in its
# table, and those of the quick sort and the stable argsort in `PyArray_ArrFuncs`.
_GET_FUNCTIONS, _SORT_SLOTS = 365, {"sort": 33, "argsort": 38}


def symbol(library: Library, name: str) -> str:
    """The symbol for a function of SciPy's Cython API, or for NumPy's sort of a dtype."""
    return f"gm.{library}.{name}"


def addresses(image: bytes) -> dict[str, int]:
    """The address of each such symbol that an object file needs."""
    found = {(library.decode(), name.decode()) for library, name in _SYMBOL.findall(image)}
    return {f"gm.{library}.{name}": _address(library, name) for library, name in found}


def needs_one_thread(image: bytes, threads: int) -> bool:
    """Whether LAPACK's own threads would compete with a program's."""
    prefixes = ("gm.batched.", "gm.lapack.") if threads > 1 else ("gm.batched.",)
    return any(name.startswith(prefixes) for name in addresses(image))


@cache
def _address(library: str, name: str) -> int:
    if library in _CYTHON_MODULES:
        exported = importlib.import_module(_CYTHON_MODULES[library]).__pyx_capi__
        # A special function may have a version for each of several types.
        versions = [
            x for key, x in exported.items() if re.fullmatch(rf"(__pyx_fuse[_\d]+)?{name}", key)
        ]
        return _opened(next(x for x in versions if len(versions) == 1 or _is_real(x)))
    api = _opened(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API)
    functions = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(_entry(api, _GET_FUNCTIONS))
    return _entry(functions(np.dtype(name)), _SORT_SLOTS[library])


def _entry(table: int, position: int) -> int:
    return (ctypes.c_size_t * (position + 1)).from_address(table)[position]


def _name(capsule: Any) -> bytes:
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    name: bytes = signature(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return name


def _is_real(capsule: Any) -> bool:
    return bool(re.fullmatch(rb"double \((double, )+int \w+\)", _name(capsule)))


def _opened(capsule: Any) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _name(capsule)))
