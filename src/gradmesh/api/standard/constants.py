"""The dtypes and constants of the namespace."""

from math import e, inf, nan, pi

import numpy as np

from gradmesh.ir.types import BFLOAT16

__all__ = [
    "bfloat16", "bool", "complex64", "complex128", "e", "float16", "float32", "float64", "inf",
    "int8", "int16", "int32", "int64", "nan", "newaxis", "pi", "uint8", "uint16", "uint32",
    "uint64",
]  # fmt: skip

newaxis = None
bool = np.dtype(np.bool)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float16 = np.dtype(np.float16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)
bfloat16 = BFLOAT16
