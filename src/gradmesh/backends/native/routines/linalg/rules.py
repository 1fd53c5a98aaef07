"""Each factorisation and solve as steps on a workspace, and the choice of that workspace.

| Matrices | Workspace |
| --- | --- |
| Tiny | `Unrolled`: straight-line code, a matrix in each lane |
| Small, or medium in a batch | `Generated`: the same algorithms as loops |
| Small, for eigenvalues and singular values whose vectors' signs are not seen | `Jacobi` |
| The rest | `Lapack` |

A routine marks the matrices that it cannot do. If there are any, NumPy runs the operation again,
and so decides whether to raise.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.math import exponentials
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.lanes import Batch
from gradmesh.backends.native.routines.linalg.generated import Generated, Unrolled
from gradmesh.backends.native.routines.linalg.jacobi import Jacobi
from gradmesh.backends.native.routines.linalg.lapack import BatchedLapack, Lapack
from gradmesh.backends.native.routines.linalg.workspace import Stored, Workspace
from gradmesh.backends.native.target import current_target
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import BOOL, FLOAT64, ArrayType, Equation, Primitive
from gradmesh.primitives.linalg.decompositions import (
    Adjugate,
    Cholesky,
    Determinant,
    Eigen,
    LeastSquares,
    PseudoInverse,
    Qr,
    Svd,
)
from gradmesh.primitives.linalg.library import Fallible, Library
from gradmesh.primitives.linalg.solving import FactoredSolve, Lu, Solve, TriangularSolve
from gradmesh.primitives.long_sums import doubled

# Straight-line code for a larger real matrix would take over a tenth of a second to compile.
MOST_UNROLLED = 5
# LAPACK's blocks beat scalar loops above the first order, and full vectors above the second.
MOST_ALONE, MOST_BATCHED = 12, 40
# Jacobi's method does several times the arithmetic of LAPACK's.
MOST_ROTATED = 8
# OpenBLAS starts no threads for a matrix of fewer elements.
_THREADED_SIZE = 1024
# LAPACK counts its work space, up to eight times the matrix, in 32 bits.
_MOST_ELEMENTS = 2**31 // 8


@functools.singledispatch
def _steps(op: Primitive, work: Any, *arrays: Stored) -> None:
    """Emit the routine, given its operands and then its results."""
    raise TypeError(f"{op.name} has no routine")


@_steps.register
def _cholesky(op: Cholesky, work: Workspace, a: Stored, result: Stored) -> None:
    work.give_triangle(result, work.cholesky(a), lower=True)


@_steps.register
def _solve(op: Solve, work: Workspace, a: Stored, b: Stored, result: Stored) -> None:
    pivots = work.lu(factors := work.copy(a))
    work.fail_if(work.is_singular(factors, exactly=op.gives_nan))
    work.substitute(factors, pivots, x := work.copy(b))
    work.give(result, x)


@_steps.register
def _lu(op: Lu, work: Workspace, a: Stored, *results: Stored) -> None:
    factors = work.copy(a)
    work.give(results[1], work.lu(factors))
    work.give(results[0].T, factors)
    results[2][0, 0] = Number(work.is_singular(factors, op.exactly))


@_steps.register
def _factored_solve(op: FactoredSolve, work: Workspace, *arrays: Stored) -> None:
    _, b, factors, pivots, is_singular, result = arrays
    work.fail_if(is_singular[0, 0].real.differs(0))
    work.substitute(factors.T, pivots, x := work.copy(b), op.transposed)
    work.give(result, x)


@_steps.register
def _triangular(op: TriangularSolve, work: Workspace, a: Stored, b: Stored, result: Stored) -> None:
    if not op.unit:
        work.fail_if(work.has_zero_diagonal(a))
    work.triangular(a, x := work.copy(b), op.lower, op.unit)
    work.give(result, x)


def _signed_logarithm(work: Workspace, factors: Any, pivots: Any) -> tuple[Number, Register]:
    """The determinant as NumPy takes it, which overflows only if it must."""
    sign, total = work.matrix(1), work.variable(work.constant(0))
    sign[0, 0] = work.number(1)
    for k in work.span(0, factors.shape[0]):
        pivot = factors[k, k]
        size = abs(pivot)
        total.set(total.get() + exponentials.log(size))
        turn = (
            pivot / size if pivot.is_complex else Number((pivot.real < 0).select(size.like(-1), 1))
        )
        turn = turn.unless(pivots[k, 0].real.differs(work.constant(k + 1)), -turn)
        sign[0, 0] = sign[0, 0] * turn
    is_zero = work.has_zero_diagonal(factors)
    return sign[0, 0].unless(is_zero, 0), is_zero.select(-math.inf, total.get())


@_steps.register
def _determinant(op: Determinant, work: Workspace, a: Stored, *results: Stored) -> None:
    factors = work.copy(a)
    sign, logarithm = _signed_logarithm(work, factors, work.lu(factors))
    if op.logarithm:
        results[0][0, 0], results[1][0, 0] = sign, Number(logarithm)
    else:
        results[0][0, 0] = sign * exponentials.exp(logarithm)


@_steps.register
def _adjugate(op: Adjugate, work: Workspace, a: Stored, result: Stored) -> None:
    factors = work.copy(a)
    pivots = work.lu(factors)
    sign, logarithm = _signed_logarithm(work, factors, pivots)
    size = exponentials.exp(logarithm)
    # The product is accurate even if the inverse is not (Stewart, "On the adjugate matrix", 1998).
    work.fail_if(~((size > 2.0**-1000) & (size < math.inf)))
    work.substitute(factors, pivots, inverse := work.identity(*a.shape))
    work.give(result, lambda i, j: inverse[i, j] * (sign * size), inverse)


@_steps.register
def _qr(op: Qr, work: Workspace, a: Stored, q: Stored, r: Stored) -> None:
    work.qr(a, q, r)


@_steps.register
def _eigen(op: Eigen, work: Lapack, a: Stored, *results: Stored) -> None:
    found = work.eigh(a, op.vectors, op.triangle) if op.hermitian else work.eig(a, op.vectors)
    for result, own in zip(results, found, strict=False):
        work.give(result, own)


@_steps.register
def _svd(op: Svd, work: Lapack, a: Stored, *results: Stored) -> None:
    found = work.svd(a, op.mode)
    for result, own in zip(results, found[1:2] if op.mode == "values" else found, strict=True):
        work.give(result, own)


@_steps.register
def _pseudo_inverse(op: PseudoInverse, work: Lapack, a: Stored, limit: Stored, p: Stored) -> None:
    left, values, right = work.svd(a, "reduced")
    least = values[0, 0].real * limit[0, 0].real
    for j in work.span(0, left.shape[1]):
        scale = (values[j, 0].real > least).select(1 / values[j, 0].real, 0)
        for i in work.span(0, left.shape[0]):
            left[i, j] = left[i, j] * scale
    work.give(p, work.adjoint_product(right, left))


@_steps.register
def _least_squares(op: LeastSquares, work: Lapack, *arrays: Stored) -> None:
    for result, own in zip(arrays[3:], work.least_squares(*arrays[:3]), strict=True):
        work.give(result, own)


@dataclass(frozen=True)
class Factorisation(Recipe):
    """`arrays` are the operands, the results and the marks of failure, without the batch's axes."""

    op: Library
    workspace: type[Workspace]
    batch: Batch
    arrays: tuple[Strided, ...]

    @property
    def tasks(self) -> int:
        return self.batch.tasks

    @property
    def work(self) -> int:
        order = min(self.arrays[0].shape)
        each = sum(math.prod(x.shape) for x in self.arrays) * (order // 3 + 2 * self.batch.lanes)
        is_direct = self.workspace in (Generated, Unrolled)
        return self.tasks * (each if is_direct else each * 8 + 2000)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        code = Function(Module(), POINTER)
        return self._write(code, code.constant(0), *code.parameters * (1 + len(self.arrays))).nbytes

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        self._write(code, task, scratch, *arrays)

    def _write(
        self, code: Function, task: Register, scratch: Register, *pointers: Register
    ) -> Workspace:
        batch, gives_nan = self.batch, isinstance(self.op, Fallible) and self.op.gives_nan
        places = zip(self.arrays, pointers, batch.offsets(task), batch.steps, strict=True)
        *arrays, marks = (
            Stored(pointer.at(offset, x.dtype), *x, batch.lanes, step)
            for x, pointer, offset, step in places
        )
        work = self.workspace(code, scratch, doubled(arrays[0].dtype), batch.lanes, gives_nan)
        _steps(self.op, work, *arrays)
        marks[0, 0] = Number(work.failed)
        return work


def _workspace(op: Library, count: int, arrays: Sequence[Strided]) -> type[Workspace]:
    """This goes by shapes alone, so that replicas get the same bits."""
    a, longest = arrays[0], max(length for x in arrays for length in x.shape)
    size = math.prod(a.shape)
    if isinstance(op, Eigen | Svd):
        if op.is_generated and longest <= (MOST_ROTATED if count >= 4 else MOST_ROTATED // 2):
            return Jacobi
    elif op.is_generated and longest <= MOST_UNROLLED - 2 * (a.dtype.kind == "c"):
        return Unrolled
    elif op.is_generated and longest <= (MOST_BATCHED if count >= 4 else MOST_ALONE):
        return Generated
    return BatchedLapack if count > 1 and size >= _THREADED_SIZE else Lapack


def _by_columns(x: View, ndim: int, count: int, has_columns: bool) -> View:
    """An array of a solve, with each column of the right-hand sides as a member of the batch."""
    shape, strides = list(x.shape), list(x.strides)
    stride = strides.pop() if has_columns else 0
    shape[ndim:] = [count, *shape[ndim : len(strides)]]
    strides.insert(ndim, stride)
    return View(x.type.with_shape(tuple(shape)), x.buffer, tuple(strides), x.offset)


def _core(x: View, ndim: int) -> Strided:
    return Strided((*x.shape[ndim:], 1, 1)[:2], (*x.strides[ndim:], 0, 0)[:2], x.dtype)


@rules.lower_equation.register
def _lower(
    op: Library, frame: Frame, equation: Equation, given: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    batch = given[0].shape[:-2]
    sizes = [x.type.size for x in (*equation.operands, *equation.results)]
    if not 0 < min(sizes) <= max(sizes) <= _MOST_ELEMENTS * math.prod(batch):
        return None
    operands = list(map(frame.view, given))
    results = list(map(frame.place_for, equation.results))
    arrays = [*operands, *results]
    if isinstance(op, TriangularSolve | FactoredSolve):
        order, columns = results[0].shape[-2:]
        if order <= MOST_BATCHED and columns > (1 if math.prod(batch) < 4 else MOST_BATCHED):
            sides = (1, len(operands))
            arrays = [_by_columns(x, len(batch), columns, n in sides) for n, x in enumerate(arrays)]
            batch = (*batch, columns)
    arrays.append(marks := frame.allocate(ArrayType(batch, BOOL), row_major(batch)))
    cores = tuple(_core(x, len(batch)) for x in arrays)
    workspace = _workspace(op, math.prod(batch), cores)
    lanes = current_target().lanes(FLOAT64) if issubclass(workspace, Generated) else 1
    plan = Batch.of(list(map(Strided.of, arrays)), len(batch), lanes)
    shared = replace(op, origin=()) if isinstance(op, Fallible) else op
    recipe = Factorisation(shared, workspace, plan, cores)
    add_routine(frame, recipe, arrays[: len(operands)], arrays[len(operands) :])
    if not (isinstance(op, Lu | Determinant) or (isinstance(op, Fallible) and op.gives_nan)):
        if batch:
            anywhere = frame.allocate(ArrayType((), BOOL))
            marks = rules.reduce_into(frame, "maximum", marks, range(len(batch)), anywhere)
        frame.call_host(op, operands, results, condition=marks)
    return results
