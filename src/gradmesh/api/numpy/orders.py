"""NumPy's `order=`. It follows the strides that NumPy would have, never the real storage."""

from gradmesh.api.array import Array
from gradmesh.api.numpy.arguments import one_of


def is_row_major(x: Array) -> bool:
    return 0 in x._value.shape or x._as_view().is_row_major


def is_column_major(x: Array) -> bool:
    return is_row_major(x.T)


def resolved(x: Array, order: str | None) -> str:
    """`"C"` or `"F"`; where `order` leaves it to the array, the one that it has."""
    order = (order or "C").upper()
    one_of("order=", order, "C", "F", "A", "K")
    if order in "CF":
        return order
    return "F" if not is_row_major(x) and is_column_major(x) else "C"


def in_order(x: Array, order: str | None) -> Array:
    """`x`, or if it lacks this order a copy, whose `reshape` gives views where NumPy's would."""
    if order is None or order in ("K", "A"):
        return x
    if resolved(x, order) == "C":
        return x if is_row_major(x) else x.copy()
    return x if is_column_major(x) else x.T.copy().T
