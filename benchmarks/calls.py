"""One call of each array function, as text that runs on any array namespace."""

import math
from types import SimpleNamespace

import numpy as np
import scipy.special


def each(names, call):
    return {name: call.replace("@", name) for name in names.split()}


# x and y are matrices in (0.1, 0.9), i and j hold integers, p and q booleans, z complex numbers,
# v is a vector, r holds row numbers, s is short and sorted, and m is a batch of small matrices.
CALLS = {
    **each(
        "abs acos asin asinh atan atanh ceil conj cos cosh erf exp expm1 floor isfinite isinf "
        "isnan log log10 log1p log2 negative positive reciprocal round sigmoid sign signbit sin "
        "sinh sqrt square tan tanh trunc all any argmax argmin count_nonzero max mean min prod std "
        "sum var logsumexp softmax sort diff flip matrix_transpose tril triu asarray "
        "zeros_like ones_like empty_like nonzero",
        "xp.@(x)",
    ),
    **each(
        "add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal "
        "logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract vecdot",
        "xp.@(x, y)",
    ),
    **each(
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", "xp.@(i, j)"
    ),
    **each("logical_and logical_or logical_xor", "xp.@(p, q)"),
    **each("real imag", "xp.@(z)"),
    **each("cumulative_sum cumulative_prod", "xp.@(x + 0.5, axis=1)"),
    **each("concat stack", "xp.@([x, y])"),
    **each("zeros ones empty", "xp.@(x.shape, dtype=x.dtype)"),
    **each("unique_all unique_counts unique_inverse unique_values", "xp.@(i)"),
    **each("fft.fft fft.ifft fft.fftn fft.ifftn fft.irfft fft.irfftn fft.hfft", "xp.@(z)"),
    **each("fft.rfft fft.rfftn fft.ihfft fft.fftshift fft.ifftshift", "xp.@(x)"),
    **each("fft.fftfreq fft.rfftfreq arange", "xp.@(x.size)"),
    **each(
        "linalg.cholesky linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals "
        "linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.pinv linalg.qr "
        "linalg.slogdet linalg.svd linalg.svdvals linalg.trace linalg.vector_norm linalg.norm",
        "xp.@(m)",
    ),
    "acosh": "xp.acosh(x + 1)",
    "add_at": "xp.add_at(x, r, y)",
    "argsort": "xp.argsort(x, stable=True)",
    "astype": "xp.astype(i, x.dtype)",
    "bitwise_invert": "xp.bitwise_invert(i)",
    "broadcast_arrays": "xp.broadcast_arrays(x, x[0])",
    "broadcast_to": "xp.broadcast_to(x[0], x.shape)",
    "clip": "xp.clip(x, 0.3, 0.7)",
    "dynamic_slice": "xp.dynamic_slice(x, (0, 3), (x.shape[0], x.shape[1] - 5))",
    "dynamic_update_slice": "xp.dynamic_update_slice(x, y[:, :5], (0, 3))",
    "einsum": "xp.einsum('bij,bjk->bik', m, m)",
    "expand_dims": "xp.expand_dims(x, axis=1)",
    "eye": "xp.eye(*x.shape, dtype=x.dtype)",
    "full": "xp.full(x.shape, 2, dtype=x.dtype)",
    "full_like": "xp.full_like(x, 2)",
    "isin": "xp.isin(x, s)",
    "linalg.cross": "xp.linalg.cross(x[:, :3 * (x.shape[1] // 3)].reshape(-1, 3), s[:3])",
    "linalg.matrix_power": "xp.linalg.matrix_power(m, 3)",
    "linalg.outer": "xp.linalg.outer(x[:, 0], y[0])",
    "linalg.solve": "xp.linalg.solve(m, m * m)",
    "linspace": "xp.linspace(0, 1, x.size, dtype=x.dtype)",
    "logical_not": "xp.logical_not(p)",
    "matmul": "xp.matmul(x, y[:8].T)",
    "meshgrid": "xp.meshgrid(x[:, 0], y[0])",
    "moveaxis": "xp.moveaxis(m, 1, 2)",
    "pad": "xp.pad(x, 1)",
    "permute_dims": "xp.permute_dims(x, (1, 0))",
    "repeat": "xp.repeat(x, 2, axis=1)",
    "reshape": "xp.reshape(x, (-1,))",
    "roll": "xp.roll(x, 3, axis=0)",
    "searchsorted": "xp.searchsorted(s, x)",
    "squeeze": "xp.squeeze(x[:, None], axis=1)",
    "take": "xp.take(x, r, axis=0)",
    "take_along_axis": "xp.take_along_axis(x, j, axis=1)",
    "tensordot": "xp.tensordot(x, y)",
    "tile": "xp.tile(x, (1, 2))",
    "unstack": "xp.unstack(m, axis=2)",
    "where": "xp.where(p, x, y)",
}
EAGER_ONLY = ("nonzero", "unique_")


def numpy_add_at(x, indices, values):
    np.add.at(x := x.copy(), indices, values)
    return x


def numpy_update(x, update, starts):
    (x := x.copy())[tuple(map(slice, starts, np.add(starts, update.shape)))] = update
    return x


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in dir(np) if not name.startswith("_")},
    erf=scipy.special.erf,
    sigmoid=scipy.special.expit,
    logsumexp=scipy.special.logsumexp,
    softmax=lambda x: scipy.special.softmax(x, -1),
    add_at=numpy_add_at,
    dynamic_slice=lambda x, starts, sizes: x[tuple(map(slice, starts, np.add(starts, sizes)))],
    dynamic_update_slice=numpy_update,
)


def host_inputs(size, dtype, order):
    rng, rows = np.random.default_rng(0), round(math.sqrt(size * 0.625))
    x, y = rng.uniform(0.1, 0.9, (2, rows, size // rows)).astype(dtype)
    i, j = rng.integers(20, size=(2, *x.shape), dtype=f"i{x.itemsize}")
    roots = x.reshape(-1, order, order)
    hosts = {"x": x, "y": y, "i": i, "j": j, "p": x < 0.5, "q": y < 0.5, "z": x + 1j * y}
    hosts |= {"r": rng.integers(rows, size=rows), "s": np.sort(x[0, :32])}
    hosts["m"] = roots @ roots.mT + np.eye(order, dtype=dtype)
    return hosts
