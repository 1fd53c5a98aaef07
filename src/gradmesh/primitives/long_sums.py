"""The one policy for single-precision sums, those in matrix products included.

Adding terms one after another loses accuracy in proportion to their number, and a float32 total
stops growing at 2**24 ones. So a long sum is never one chain of single-precision additions: kernels
accumulate it in double precision, and products and NumPy's evaluation add it in blocks.
"""

from collections.abc import Sequence

import numpy as np

from gradmesh.ir import DType, NDArray

# A chain this long has a relative error of about 1e-6 on random terms, as BLAS's products do.
LONGEST_CHAIN = 1024
# A product's blocks have this many terms, which is what the first cache holds of the widest panel.
SUM_BLOCK = 160


def is_long(terms: int, dtype: DType) -> bool:
    return terms > LONGEST_CHAIN and dtype.char in "fF"


def doubled(dtype: DType) -> DType:
    """The dtype in which kernels accumulate a long sum."""
    return np.result_type(dtype, np.float64)


def shortened(x: NDArray, axes: Sequence[int]) -> NDArray:
    """Partial sums with the same total. NumPy adds in pairs only along a contiguous axis."""
    for axis in axes:
        while is_long(x.shape[axis], x.dtype) and x.strides[axis] != x.itemsize:
            rows = np.moveaxis(x, axis, 0)
            count = -(-len(rows) // LONGEST_CHAIN)
            whole = len(rows) // count * count
            sums = rows[:whole].reshape(-1, count, *rows.shape[1:]).sum(axis=0)
            sums[: len(rows) - whole] += rows[whole:]
            x = np.moveaxis(sums, 0, axis)
    return x
