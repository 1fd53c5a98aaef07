"""Which values are better left as formulas, to be computed inside the kernels that read them."""

from collections import Counter

from gradmesh.backends.native.tensors import Formula, Tensor
from gradmesh.ir import Program, Value
from gradmesh.primitives.base import Linear
from gradmesh.primitives.elementwise import Pointwise
from gradmesh.primitives.indexing import Gather
from gradmesh.primitives.movement import Broadcast
from gradmesh.primitives.window import Concatenate

# Formulas are expanded recursively.
DEEPEST = 32


def count_reads(program: Program) -> Counter[Value]:
    """How many element reads each value gets, if every formula read at most once is inlined."""
    reads = Counter[Value]()
    for output in program.outputs:
        reads[output] += output.type.size
    for equation in reversed(program.equations):
        op, size = equation.op, max(1, sum(result.type.size for result in equation.results))
        wanted = sum(reads[result] for result in equation.results)
        for operand in set(equation.operands):
            own = operand.type.size
            if isinstance(op, Pointwise | Gather):
                reads[operand] += size
            elif isinstance(op, Concatenate):
                reads[operand] += own * equation.operands.count(operand) * wanted // size
            elif isinstance(op, Linear):
                reads[operand] += (
                    wanted if isinstance(op, Broadcast) else wanted * min(own, size) // size
                )
            else:
                reads[operand] += own
    return reads


def should_store(tensor: Tensor, reads: int) -> bool:
    if not isinstance(tensor, Formula) or tensor.depth > DEEPEST:
        return isinstance(tensor, Formula)
    if reads <= tensor.size or not tensor.cost:
        return False
    # A little arithmetic on much smaller arrays, or on one array, is cheaper than its memory.
    enlarges = tensor.cost <= 6 and 8 * tensor.footprint <= tensor.size
    follows_one = tensor.cost <= 3 and len(tensor.sources) == 1 and reads <= 4 * tensor.size
    return not (enlarges or follows_one)
