"""Which values are better left as formulas, to be computed inside the kernels that read them."""

from collections import Counter

from gradmesh.backends.native.ir.tensors import Formula, Tensor
from gradmesh.ir import BOOL, INDEX, Program, Value

# Formulas are expanded recursively.
DEEPEST = 32
# Storing an element and loading it again costs about this many instructions.
STORE_COST = 6
# Arrays this many times smaller than a formula over them stay in a nearer cache than it would.
MUCH_SMALLER = 8
# A stencil reads each element about this often, from one cache line, so half a store's cost pays.
NEARBY_READS = 4
# An array of this size leaves a core's share of the last cache, and storing it costs this much.
UNCACHED_BYTES, FAR_STORE_COST = 1 << 23, 32
# An optimiser's update of one weight costs less than this.
MOST_WAITING_COST = 64
# A kernel with more guards than this is too large to be repeated for the borders of its loops.
MOST_CHOICES = 48


def count_reads(program: Program) -> Counter[Value]:
    """How many element reads each value gets, if every formula read at most once is inlined."""
    reads = Counter[Value]()
    for output in program.outputs:
        reads[output] += output.type.size
    for equation in reversed(program.equations):
        op, size = equation.op, max(1, sum(result.type.size for result in equation.results))
        wanted = sum(reads[result] for result in equation.results)
        # Elementwise work reads an operand once, however often it names it.
        for operand in set(equation.operands) if op.is_elementwise else equation.operands:
            reads[operand] += op.element_reads(operand.type, size, wanted)
    return reads


def last_steps(program: Program, outputs: set[Value]) -> set[Value]:
    """These outputs, and the arrays that only they need, element for element."""
    found, others = set(outputs), set(program.outputs) - outputs
    for equation in reversed(program.equations):
        result = equation.results[0] if equation.op.is_elementwise else None
        for operand in equation.operands:
            follows = result in found and result not in others and operand.shape == result.shape
            (found if follows and operand.shape else others).add(operand)
    return found - others


def has_pieces(tensor: Tensor) -> bool:
    """Whether it is a padded or joined array, which is free to read only at fixed positions."""
    return bool(tensor.choices and tensor.sources and tensor.shape and not tensor.is_ragged)


def should_store(tensor: Tensor, reads: int) -> bool:
    if not isinstance(tensor, Formula) or tensor.depth > DEEPEST:
        return isinstance(tensor, Formula)
    if has_pieces(tensor) and tensor.choices * (reads - tensor.size) > MOST_CHOICES * tensor.size:
        return True
    if reads <= tensor.size or not tensor.cost:
        return False
    if not tensor.shape and tensor.dtype in (INDEX, BOOL) and tensor.cost <= STORE_COST:
        # What is known of a position's range comes from its formula.
        return False
    # A little arithmetic on much smaller arrays, or on one array, is cheaper than its memory.
    enlarges = tensor.cost <= STORE_COST and MUCH_SMALLER * tensor.footprint <= tensor.size
    follows_one = (
        2 * tensor.cost <= STORE_COST
        and len(tensor.sources) == 1
        and reads <= NEARBY_READS * tensor.size
    )
    is_far = tensor.type.nbytes >= UNCACHED_BYTES and len(tensor.sources) == 1
    saves_memory = is_far and tensor.cost * (reads - tensor.size) <= FAR_STORE_COST * tensor.size
    return not (enlarges or follows_one or saves_memory)
