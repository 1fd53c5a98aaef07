"""One call of each array function, as text that runs on any array namespace."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.special


def each(names, call):
    return {name: call.replace("@", name) for name in names.split()}


# x and y are matrices in (0.1, 0.9), i and j hold integers, p and q booleans, z complex numbers,
# v, w and k are x, y and i as vectors, r holds row numbers, s is short and sorted, and m is a batch
# of small matrices.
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
        "linalg.cholesky linalg.det linalg.diagonal linalg.eigh linalg.eigvals "
        "linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.pinv linalg.qr "
        "linalg.slogdet linalg.svd linalg.svdvals linalg.trace linalg.vector_norm linalg.norm",
        "xp.@(m)",
    ),
    **each("fft.fft2 fft.ifft2 fft.irfft2", "xp.@(z)"),
    **each("lgamma digamma erfc erfcinv erfcx erfinv i0e i1 i1e j0 j1 k0 k1 y0 y1", "xp.@(x)"),
    "polygamma": "xp.polygamma(1, x)",
    "fft.rfft2": "xp.fft.rfft2(x)",
    **each(
        "linalg.bicgstab linalg.cg linalg.gmres",
        "xp.@(lambda u, d=w + 4: d * u, v, rtol=500 * float(xp.finfo(v.dtype).eps))[0]",
    ),
    "linalg.cho_factor": "xp.tril(xp.linalg.cho_factor(m, lower=True)[0])",
    "linalg.cho_solve": "xp.linalg.cho_solve((m, True), m * m)",
    "linalg.cond": "xp.linalg.cond(m)",
    # Rounding decides the signs of these vectors.
    "linalg.eig": "[abs(part) for part in xp.linalg.eig(m)]",
    "linalg.expm": "xp.linalg.expm(-m)",
    "linalg.lstsq": "xp.linalg.lstsq(v.reshape(-1, 8), w[::8])[0]",
    "linalg.multi_dot": "xp.linalg.multi_dot([x, y.T, y[:, :8]])",
    "linalg.solve_triangular": "xp.linalg.solve_triangular(m, m * m)",
    "linalg.tensorinv": "xp.linalg.tensorinv(m[0, :4, :4].reshape(2, 2, 4))",
    "linalg.tensorsolve": "xp.linalg.tensorsolve(m[0, :4, :4].reshape(2, 2, 4), m[1, :2, :2])",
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
# NumPy's functions beyond the array API.
CALLS |= {
    **each(
        "cbrt deg2rad exp2 fabs frexp modf rad2deg rint spacing sinc nan_to_num isneginf isposinf "
        "array copy asanyarray asarray_chkfinite ascontiguousarray asfortranarray require "
        "atleast_1d atleast_2d atleast_3d fliplr flipud rot90 ravel diagonal trace cumsum ptp "
        "minmax median nanmedian nanmax nanmin nanmean nanstd nanvar nansum nanprod nanargmax "
        "nanargmin nancumsum average ediff1d gradient trapezoid histogram histogram_bin_edges "
        "i0 sort_complex tril_indices_from triu_indices_from",
        "xp.@(x)",
    ),
    **each(
        "divmod float_power fmax fmin fmod heaviside logaddexp2 isclose allclose array_equal "
        "array_equiv vdot append",
        "xp.@(x, y)",
    ),
    **each("gcd lcm union1d intersect1d setdiff1d setxor1d", "xp.@(i, j)"),
    **each("angle iscomplex isreal real_if_close", "xp.@(z)"),
    **each("cumprod nancumprod", "xp.@(x + 0.5, axis=1)"),
    **each("hstack vstack dstack column_stack", "xp.@([x, y])"),
    **each("split array_split hsplit vsplit", "xp.@(x, [3, 7])"),
    **each("argwhere flatnonzero packbits", "xp.@(p)"),
    **each("quantile nanquantile percentile nanpercentile", "xp.@(x, 0.3, axis=1)"),
    **each("partition argpartition", "xp.@(x, 5)[:, 5]"),
    **each("convolve correlate", "xp.@(v, s[:9], 'same')"),
    **each("cov corrcoef", "xp.@(x.reshape(10, -1))"),
    **each("polyadd polysub", "xp.@(v, s)"),
    **each("polyder polyint trim_zeros", "xp.@(v)"),
    **each("bartlett blackman hamming hanning", "xp.@(x.size)"),
    **each("identity tri diag_indices tril_indices triu_indices", "xp.@(x.shape[0])"),
    **each("diag diagflat", "xp.@(x[0], 1)"),
    **each("logspace geomspace", "xp.@(1, 2, x.size)"),
    **each("mgrid ogrid", "xp.@[:x.shape[0], :x.shape[1]]"),
    **each("r_ c_", "xp.@[v, w]"),
    **each("bitwise_count unique", "xp.@(i)"),
    **each("putmask place", "changed(xp.@, x, p, s)"),
    "apply_along_axis": "xp.apply_along_axis(xp.cumsum, 1, x)",
    "apply_over_axes": "xp.apply_over_axes(xp.sum, m, (1, 2))",
    "bincount": "xp.bincount(k, v, minlength=20)",
    "block": "xp.block([[x, y], [y, x]])",
    "choose": "xp.choose(i % 3, [x, y, -x])",
    "compress": "xp.compress(p[:, 0], x, axis=0)",
    "copyto": "changed(xp.copyto, x, y, 'same_kind', p)",
    "cross": "xp.cross(x[:, :3 * (x.shape[1] // 3)].reshape(-1, 3), s[:3])",
    "delete": "xp.delete(x, 3, axis=0)",
    "diag_indices_from": "xp.diag_indices_from(m[0])",
    "digitize": "xp.digitize(x, s)",
    "dot": "xp.dot(x, y[0])",
    "dsplit": "xp.dsplit(m, [2])",
    "extract": "xp.extract(p, x)",
    "fill_diagonal": "changed(xp.fill_diagonal, x, s)",
    "fromfunction": "xp.fromfunction(lambda a, b: a * b, x.shape)",
    "histogram2d": "xp.histogram2d(v, w)",
    "histogramdd": "xp.histogramdd(x.reshape(-1, 2), 5)",
    "indices": "xp.indices(x.shape)",
    "inner": "xp.inner(x, y[:8])",
    "insert": "xp.insert(x, 3, y[0], axis=0)",
    "interp": "xp.interp(x, s, s * s)",
    "ix_": "xp.ix_(r, r)",
    "kaiser": "xp.kaiser(x.size, 5.0)",
    "kron": "xp.kron(x, y[:2, :2])",
    "ldexp": "xp.ldexp(x, i)",
    "lexsort": "xp.lexsort((x, i))",
    "mask_indices": "xp.mask_indices(x.shape[0], xp.triu)",
    "matvec": "xp.matvec(m, m[:, 0])",
    "outer": "xp.outer(x[:, 0], y[0])",
    "piecewise": "xp.piecewise(x, [p], [xp.sin, 2.0])",
    "poly": "xp.poly(s[:8])",
    "polydiv": "xp.polydiv(s[:8], s[8:11])",
    "polyfit": "xp.polyfit(v, w, 2)",
    "polymul": "xp.polymul(v, s[:9])",
    "polyval": "xp.polyval(s[:6], x)",
    "put": "changed(xp.put, x, r, s)",
    "put_along_axis": "changed(xp.put_along_axis, x, j[:, :1], y[:, :1], 1)",
    "ravel_multi_index": "xp.ravel_multi_index((i, j), (20, 20))",
    "resize": "xp.resize(x[0], (x.shape[1], x.shape[0]))",
    "rollaxis": "xp.rollaxis(m, 2)",
    "roots": "xp.sort(xp.abs(xp.roots(s[:4])))",
    "select": "xp.select([p, q], [x, y], 1.0)",
    "swapaxes": "xp.swapaxes(m, 1, 2)",
    "top_k": "xp.top_k(x, 5)",
    "unpackbits": "xp.unpackbits(k[:k.size // 8].astype(xp.uint8))",
    "unravel_index": "xp.unravel_index(i, (4, 5))",
    "unwrap": "xp.unwrap(9 * x)",
    "vander": "xp.vander(v[:v.size // 5], 5)",
    "vecmat": "xp.vecmat(m[:, 0], m)",
    "vectorize": "xp.vectorize(lambda a, b: a * b + 1)(x[0], 2.0)",
}
SPECIAL = {
    **each("entr exp1 expi expit gamma k0e k1e log_expit log_ndtr logit ndtr ndtri", "xp.@(x)"),
    **each("beta betaln xlog1py xlogy", "xp.@(x, y)"),
    **each("gammainc gammaincc iv ive jv kv kve yv", "xp.@(1.5, x)"),
    **each("kn yn", "xp.@(2, x)"),
    "betainc": "xp.betainc(1.5, 2.5, x)",
    "multigammaln": "xp.multigammaln(x + 1, 3)",
}
CALLS |= {f"special.{name}": text.replace("xp.", "xp.special.") for name, text in SPECIAL.items()}
# The arguments that follow the key. Libraries agree on the distributions, and not on the values.
DRAWS = {
    **each("cauchy exponential gumbel laplace logistic normal", "x.shape, x.dtype"),
    **each("bernoulli chisquare gamma loggamma poisson", "x"),
    "beta": "x, y",
    "bits": "x.shape",
    "categorical": "x.reshape(-1, 4)",
    "choice": "s, x.shape, p=s * s / (s * s).sum()",
    "dirichlet": "x.reshape(-1, 4)",
    "integers": "x.shape, 0, 20",
    "multivariate_normal": "s[:5], m[0, :5, :5], (x.size // 5,)",
    "permutation": "v",
    "t": "x + 2, x.shape",
    "truncated_normal": "-x, y",
    "uniform": "x.shape, dtype=x.dtype",
}
CALLS |= {f"random.{name}": f"xp.random.{name}(xp.random.key(1), {x})" for name, x in DRAWS.items()}
# The shapes or dtypes of their results depend on the data in a way that no program can hold.
EAGER_ONLY = {"polydiv", "polymul", "real_if_close", "roots", "trim_zeros"}


def changed(function, x, *args):
    """What a function that works in place leaves in a copy."""
    result = function(x := x.copy(), *args)
    return x if result is None else result


def call(name, xp, given):
    return eval(_code(name), {"xp": xp, "changed": changed, **given})


@functools.cache
def _code(name):
    return compile(CALLS[name], name, "eval")


def used_inputs(name, hosts):
    return {key: x for key, x in hosts.items() if key in _code(name).co_names}


def numpy_add_at(x, indices, values):
    np.add.at(x := x.copy(), indices, values)
    return x


def numpy_slice(x, starts, sizes):
    return x[tuple(map(slice, starts, np.add(starts, sizes)))]


def numpy_update(x, update, starts):
    (x := x.copy())[tuple(map(slice, starts, np.add(starts, update.shape)))] = update
    return x


def last_softmax(x):
    return scipy.special.softmax(x, -1)


def public(module):
    return {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}


def scipy_iteration(name, matvec, b, **options):
    operator = scipy.sparse.linalg.LinearOperator((b.size, b.size), matvec, dtype=b.dtype)
    return getattr(scipy.sparse.linalg, name)(operator, b, **options)


LINALG = SimpleNamespace(
    **public(scipy.linalg) | public(np.linalg),
    **{name: functools.partial(scipy_iteration, name) for name in ("bicgstab", "cg", "gmres")},
)


def standard(name):
    return lambda rng, shape, dtype: getattr(rng, name)(size=shape).astype(dtype, copy=False)


def numpy_dirichlet(rng, alpha):
    return (parts := rng.gamma(alpha)) / parts.sum(-1, keepdims=True)


def numpy_truncated(rng, lower, upper):
    return scipy.special.ndtri(rng.uniform(*scipy.special.ndtr([lower, upper])))


RANDOM = SimpleNamespace(
    **public(np.random.Generator)
    | {name: standard(name) for name in ("gumbel", "laplace", "logistic")}
    | {
        "key": np.random.default_rng,
        "bernoulli": lambda rng, p: rng.random(p.shape, p.dtype) < p,
        "bits": lambda rng, shape: rng.bit_generator.random_raw(shape),
        "categorical": lambda rng, logits: (logits + rng.gumbel(size=logits.shape)).argmax(-1),
        "cauchy": standard("standard_cauchy"),
        "dirichlet": numpy_dirichlet,
        "exponential": np.random.Generator.standard_exponential,
        "integers": lambda rng, shape, low, high: rng.integers(low, high, shape),
        "loggamma": lambda rng, a: np.log(rng.gamma(a)),
        "normal": np.random.Generator.standard_normal,
        "t": np.random.Generator.standard_t,
        "truncated_normal": numpy_truncated,
        "uniform": np.random.Generator.random,
    }
)
NUMPY = SimpleNamespace(
    **public(scipy.special)
    | public(np)
    | {"linalg": LINALG, "random": RANDOM, "softmax": last_softmax},
    special=scipy.special,
    lgamma=scipy.special.gammaln,
    sigmoid=scipy.special.expit,
    add_at=numpy_add_at,
    dynamic_slice=numpy_slice,
    dynamic_update_slice=numpy_update,
)


def host_inputs(size, dtype, order):
    rng, rows = np.random.default_rng(0), round(math.sqrt(size * 0.625))
    x, y = rng.uniform(0.1, 0.9, (2, rows, size // rows)).astype(dtype)
    i, j = rng.integers(20, size=(2, *x.shape), dtype=f"i{x.itemsize}")
    roots = x.reshape(-1, order, order)
    hosts = {"x": x, "y": y, "i": i, "j": j, "p": x < 0.5, "q": y < 0.5, "z": x + 1j * y}
    hosts |= {"r": rng.integers(rows, size=rows), "s": np.sort(x[0, :32])}
    hosts |= {"v": x.ravel(), "w": y.ravel(), "k": i.ravel()}
    hosts["m"] = roots @ roots.mT + np.eye(order, dtype=dtype)
    return hosts
