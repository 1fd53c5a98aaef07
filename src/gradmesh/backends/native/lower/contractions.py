"""Running a large kernel that is a matrix product, or a triangle of one, as products.

    Kernel(i, j <= i, k): c[i, j] add= a[i, k] * b[k, j]   ->   a product for each band of rows

Each band covers the columns that any of its rows needs.
"""

from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Inequalities, Moved, Node
from gradmesh.backends.native.ir.inequalities import greatest, is_possible
from gradmesh.backends.native.ir.statements import Kernel, Limits, Product, Store, roots
from gradmesh.backends.native.ir.tensors import View, cropped, transposed
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.ir import FLOAT32, FLOAT64, ArrayType, DType, Shape
from gradmesh.layout import Interval, cuts

# A smaller product stays in the cache, where a kernel's own tiles are nearly as fast.
LEAST_TERMS, LEAST_SIDE = 1 << 24, 64
# A longer single-precision sum needs the pieces that a `Dot` gets.
MOST_DEPTH = 1 << 14
# This many bands do 56% of the work of the square around a triangle, unless they get too low.
BANDS, LEAST_BAND = 8, 96


def add_product(frame: Frame, a: View, b: View, c: View, limits: Limits = (None,) * 3) -> None:
    product = Product(c, a, b, limits, reads=roots([a, b]), writes=roots([c]))
    product.reads.update(product.symbols)
    frame.add(product)


def _bands(rows: Interval) -> list[Interval]:
    start, length = rows[0], rows[1] - rows[0]
    return [
        (start + a, start + b) for a, b in cuts(length, (min(BANDS, length // LEAST_BAND or 1),))
    ]


def _part(x: View, rows: Interval, columns: Interval) -> View:
    part = cropped(x, (rows[0], columns[0]), (rows[1] - rows[0], columns[1] - columns[0]))
    assert isinstance(part, View)
    return part


def add_symmetric(frame: Frame, a: View, b: View, c: View) -> bool:
    """Compute half of a large matrix times its own transpose, and copy the rest."""
    if (
        len(c.shape) != 2
        or c.size * a.shape[1] < LEAST_TERMS
        or not b.same_as(transposed(a, (1, 0)))
    ):
        return False
    (side, depth), bands = a.shape, _bands((0, a.shape[0]))
    for rows in bands:
        columns = rows[0], side
        add_product(
            frame,
            _part(a, rows, (0, depth)),
            _part(b, (0, depth), columns),
            _part(c, rows, columns),
        )
    for rows in bands[:-1]:
        below = rows[1], side
        frame.store(transposed(_part(c, rows, below), (1, 0)), _part(c, below, rows))
    return True


def _range(x: Affine, domain: Inequalities) -> Interval:
    return -greatest(x.times(-1), domain), greatest(x, domain) + 1


def _matrix(buffer: Buffer, dtype: DType, origin: Affine, shape: Shape, strides: Shape) -> View:
    moved = Moved(buffer, Affine(0, (), origin.symbols), dtype) if origin.symbols else buffer
    return View(ArrayType(shape, dtype), moved, strides, origin.constant)


def add_as_products(frame: Frame, kernel: Kernel) -> bool:
    store, value = kernel.stores[0], kernel.stores[0].value
    is_sum = len(kernel.stores) == 1 and (store.reduction, value.op) == ("add", "multiply")
    if not is_sum or len(kernel.axes) != 3 or len(store.position.terms) != 2:
        return False
    if kernel.elements < LEAST_TERMS or min(axis.length for axis in kernel.axes) < LEAST_SIDE:
        return False
    if any(x.op != "load" or x.guards or x.operands for x in value.operands):
        return False
    (k,) = (axis for axis in kernel.axes if not store.position.step(axis))
    if value.dtype not in (FLOAT32, FLOAT64) or k.length > MOST_DEPTH:
        return False
    if any(x.symbols or x.step(k) or any(abs(n) > 1 for _, n in x.terms) for x in kernel.domain):
        return False
    if not is_possible((), kernel.domain):
        return False
    kept = [axis for axis in kernel.axes if axis != k]
    for (a, b), (i, j) in (
        (x, y) for x in (value.operands, value.operands[::-1]) for y in (kept, kept[::-1])
    ):
        down, across = b.position.step(i), b.position.step(j)
        is_packable = across == 1 or (across and b.position.step(k) == 1)
        if is_packable and not a.position.step(j) and down in (0, across) and a.position.step(i):
            _add_bands(frame, kernel, a, b, (i, j, k))
            return True
    return False


def _add_bands(
    frame: Frame, kernel: Kernel, a: Node, b: Node, axes: tuple[Axis, Axis, Axis]
) -> None:
    (i, j, k), store, dtype = axes, kernel.stores[0], a.dtype
    # The columns of a slice such as `b[:, i:]` start further right in each row.
    column = Affine.of(j).plus(Affine.of(i), bool(b.position.step(i)))
    shape = i.length, _range(column, kernel.domain)[1]
    left = _matrix(
        a.detail, dtype, a.position, (i.length, k.length), (a.position.step(i), a.position.step(k))
    )
    right = _matrix(
        b.detail, dtype, b.position, (k.length, shape[1]), (b.position.step(k), b.position.step(j))
    )
    whole = frame.allocate(ArrayType(shape, dtype), (shape[1], 1))
    rows = _range(Affine.of(i), kernel.domain)
    for band in _bands(rows) if kernel.domain else [rows]:
        inside = Affine.of(i).shifted(-band[0]), Affine(band[1] - 1).minus(Affine.of(i))
        columns, depth = _range(column, (*kernel.domain, *inside)), (0, k.length)
        add_product(
            frame,
            _part(left, band, depth),
            _part(right, depth, columns),
            _part(whole, band, columns),
        )
    element = Node("load", dtype, (), whole.buffer, column.plus(Affine.of(i), shape[1]))
    kept = [axis for axis in kernel.axes if axis != k]
    frame.add(Kernel(kept, [Store(store.buffer, store.position, element)], domain=kernel.domain))
