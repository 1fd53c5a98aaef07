"""Products of matrices, linear algebra and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import gradmesh as gm
from gradmesh import Array, fft, linalg
from gradmesh.interop.aten.table import define, rule

# ATen numbers its scalings: none, by the root of the length, and by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@rule("addmm addmv baddbmm")
def _add_product(start: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Any:
    product = x @ y if alpha == 1 else (x @ y) * alpha
    # With beta = 0, NaN in the start does not count.
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


@rule("_grouped_mm transformers::grouped_mm_fallback", "unpredictable")
def _grouped_product(x: Array, weights: Array, ends: Array, *options: Any) -> Any:
    """Each run of rows meets its own matrix. Shapes are fixed, so every row meets them all."""
    if (x.ndim, weights.ndim) != (2, 3) or any(own is not None for own in options):
        return NotImplemented
    groups = gm.searchsorted(ends, gm.arange(len(x)), side="right")
    return sum(gm.where((groups == n)[:, None], x @ own, 0) for n, own in enumerate(weights))


@rule("_fft_r2c")
def _real_transform(x: Array, axes: Sequence[int], norm: int, is_one_sided: bool) -> Any:
    return (fft.rfftn if is_one_sided else fft.fftn)(x, axes=axes, norm=_FORWARD_NORMS[norm])


@rule("_fft_c2r")
def _real_inverse(x: Array, axes: Sequence[int], norm: int, last: int) -> Any:
    lengths = [*(x.shape[axis] for axis in axes[:-1]), last]
    return fft.irfftn(x, s=lengths, axes=axes, norm=_INVERSE_NORMS[norm])


@rule("_fft_c2c")
def _complex_transform(x: Array, axes: Sequence[int], norm: int, is_forward: bool) -> Any:
    if is_forward:
        return fft.fftn(x, axes=axes, norm=_FORWARD_NORMS[norm])
    return fft.ifftn(x, axes=axes, norm=_INVERSE_NORMS[norm])


def _solve(a: Array, b: Array, is_left: bool) -> Any:
    if not is_left:
        return linalg.solve(a.mT, b.mT).mT
    is_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    return linalg.solve(a, b[..., None])[..., 0] if is_vectors else linalg.solve(a, b)


def _solve_triangular(a: Array, b: Array, is_upper: bool, is_left: bool, is_unit: bool) -> Any:
    if not is_left:
        return _solve_triangular(a.mT, b.mT, not is_upper, True, is_unit).mT
    return linalg.solve_triangular(a, b, lower=not is_upper, unit_diagonal=is_unit)


define(
    {
        "mm.default bmm.default matmul mv dot": gm.matmul,
        "linalg_solve": _solve,
        "linalg_solve_triangular": _solve_triangular,
        "linalg_eigh": lambda x, half: tuple(linalg.eigh(x, half)),
        "linalg_eigvalsh": linalg.eigvalsh,
        "linalg_svd": lambda x, is_full, _: tuple(linalg.svd(x, full_matrices=is_full)),
        "linalg_svdvals": lambda x, _: linalg.svdvals(x),
        "linalg_qr": lambda x, mode: (
            NotImplemented if mode == "r" else tuple(linalg.qr(x, mode=mode))
        ),
        "linalg_inv": linalg.inv,
        "linalg_det": linalg.det,
        "linalg_slogdet": lambda x: tuple(linalg.slogdet(x)),
        "linalg_cholesky": lambda x, upper: linalg.cholesky(x, upper=upper),
        "linalg_matrix_exp": linalg.expm,
    }
)
