"""Small linear systems as straight-line code, which a batch runs through in vectors."""

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Node, constant, operation
from gradmesh.backends.native.ir.statements import Kernel, Store
from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame, loops_over
from gradmesh.ir import BOOL, FLOAT64, ArrayType, Var
from gradmesh.primitives.linalg.solving import Solve

# Beyond this many unknowns or right-hand sides, a call to LAPACK is worth its cost.
MOST_UNKNOWNS = 6


def _eliminate(rows: list[list[Node]]) -> tuple[list[list[Node]], Node]:
    """Gaussian elimination with partial pivoting. Returns the solution and whether it failed."""
    count, zeros = len(rows), []

    def less_multiple(row: list[Node], factor: Node, other: list[Node]) -> list[Node]:
        pairs = zip(row, other, strict=True)
        return [operation("subtract", x, operation("multiply", factor, y)) for x, y in pairs]

    for k in range(count):
        for i in range(k + 1, count):
            swaps = operation("less", operation("abs", rows[k][k]), operation("abs", rows[i][k]))
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k] = [operation("where", swaps, y, x) for x, y in pairs]
            rows[i] = [operation("where", swaps, x, y) for x, y in pairs]
        zeros.append(operation("equal", rows[k][k], constant(0, FLOAT64)))
        for i in range(k + 1, count):
            rows[i] = less_multiple(rows[i], operation("divide", rows[i][k], rows[k][k]), rows[k])
    solution = [row[count:] for row in rows]
    for k in reversed(range(count)):
        for j in range(k + 1, count):
            solution[k] = less_multiple(solution[k], rows[k][j], solution[j])
        solution[k] = [operation("divide", x, rows[k][k]) for x in solution[k]]
    return solution, tensors.combined("bitwise_or", zeros)


@rules.lower.register
def _solve(op: Solve, frame: Frame, result: Var, a: Tensor, b: Tensor) -> Tensor | None:
    *batch, count, width = b.shape
    if a.dtype.kind != "f" or max(count, width) > MOST_UNKNOWNS:
        return None
    a, b = frame.view(a), frame.view(b)
    axes, (index,) = loops_over(tuple(batch), unroll=False)

    def row(x: Tensor, i: int) -> list[Node]:
        # NumPy solves in double precision whatever it is given.
        return [
            Node("convert", FLOAT64, [x.at((*index, Affine(i), Affine(j)))])
            for j in range(x.shape[-1])
        ]

    solution, is_singular = _eliminate([row(a, i) + row(b, i) for i in range(count)])
    target, singular = frame.allocate(result.type), frame.allocate(ArrayType(tuple(batch), BOOL))
    stores = [
        Store(
            target.buffer,
            target.position((*index, Affine(i), Affine(j))),
            Node("convert", result.dtype, [x]),
        )
        for i, own in enumerate(solution)
        for j, x in enumerate(own)
    ]
    frame.add(
        Kernel(axes, [*stores, Store(singular.buffer, singular.position(index), is_singular)])
    )
    return rules.checked(frame, op, [a, b], target, singular)
