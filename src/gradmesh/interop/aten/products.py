"""Products of matrices, linear algebra and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import gradmesh as gm
from gradmesh import Array, fft, linalg
from gradmesh.interop.aten.table import define, rule

# ATen numbers its scalings: none, by the root of the length, and by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]
# A product with this many rows repays reading its matrix. More would only add padding.
_MOST_BLOCK_ROWS = 192


@rule("addmm addmv baddbmm")
def _add_product(start: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Any:
    product = x @ y if alpha == 1 else (x @ y) * alpha
    # With beta = 0, NaN in the start does not count.
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


@rule("_grouped_mm transformers::grouped_mm_fallback", "unpredictable")
def _grouped_product(x: Array, weights: Array, ends: Array, *options: Any) -> Any:
    """Each run of rows meets its own matrix, as tokens meet their experts.

    Runs are padded to whole blocks, whose number has a fixed bound (Gale et al., 2023).
    """
    if (x.ndim, weights.ndim) != (2, 3) or any(own is not None for own in options):
        return NotImplemented
    total, groups = len(x), len(weights)
    height = min(max(1, total // (2 * groups)), _MOST_BLOCK_ROWS)
    blocks = gm.arange((total + min(groups, total) * (height - 1)) // height)
    starts = gm.pad(ends[:-1], (1, 0))
    counts = (ends - starts + height - 1) // height
    last = gm.cumsum(counts)
    # How far each run's rows move, and the run of each block.
    shifts = (last - counts) * height - starts
    owners = gm.minimum(gm.searchsorted(last, blocks, side="right"), groups - 1)
    rows = (blocks * height - shifts[owners])[:, None] + gm.arange(height)
    exists = rows < ends[owners, None]
    padded = gm.where(exists[..., None], x[gm.where(exists, rows, 0)], 0)

    def multiply(_: None, block: Any) -> tuple[None, Array]:
        own, owner, is_used = block
        nothing = gm.zeros((height, weights.shape[2]), x.dtype)
        return None, gm.cond(is_used, lambda: own @ weights[owner], lambda: nothing)

    found = gm.scan(multiply, None, (padded, owners, exists[:, 0]))[1].reshape(-1, weights.shape[2])
    rows = gm.arange(total)
    exists = rows < ends[-1]
    runs = gm.minimum(gm.searchsorted(ends, rows, side="right"), groups - 1)
    return gm.where(exists[:, None], found[gm.where(exists, rows + shifts[runs], 0)], 0)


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


def _cholesky_solve(b: Array, factor: Array, is_upper: bool) -> Any:
    lower = factor.mT.conj() if is_upper else factor
    half = _solve_triangular(lower, b, False, True, False)
    return _solve_triangular(lower.mT.conj(), half, True, True, False)


define(
    {
        "addbmm": lambda start, x, y, *factors: _add_product(
            start, gm.concat(list(x), axis=1), gm.concat(list(y)), *factors
        ),
        "cholesky_solve": _cholesky_solve,
        "cholesky_inverse": lambda x, upper: _cholesky_solve(
            gm.eye(x.shape[-1], dtype=x.dtype), x, upper
        ),
        # Where PyTorch would give a status other than 0, these raise.
        "linalg_cholesky_ex": lambda x, upper, _: (linalg.cholesky(x, upper=upper), 0),
        "linalg_inv_ex": lambda x, _: (linalg.inv(x), 0),
        "linalg_solve_ex": lambda a, b, is_left, _: (_solve(a, b, is_left), 0),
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
