"""How an axis is cut into pieces."""

from functools import lru_cache

Interval = tuple[int, int]
Box = tuple[Interval, ...]


def cut(length: int, parts: int, index: int) -> Interval:
    """The bounds of piece `index`, as `np.array_split` cuts."""
    base, longer = divmod(length, parts)
    start = index * base + min(index, longer)
    return start, start + base + (index < longer)


@lru_cache(maxsize=4096)
def cuts(length: int, parts: tuple[int, ...]) -> tuple[Interval, ...]:
    """Every piece in order, where each count in `parts` cuts the pieces of the one before."""
    pieces = [(0, length)]
    for count in parts:
        pieces = [
            (start + low, start + high)
            for start, stop in pieces
            for low, high in (cut(stop - start, count, index) for index in range(count))
        ]
    return tuple(pieces)


def overlap(first: Interval, second: Interval) -> Interval:
    """The part that two intervals share, which may be empty."""
    start = max(first[0], second[0])
    return start, max(start, min(first[1], second[1]))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def relative(box: Box, origin: Box) -> Box:
    """A box as seen from the corner of another that holds it."""
    return tuple(
        (start - base, stop - base) if start < stop else (0, 0)
        for (start, stop), (base, _) in zip(box, origin, strict=True)
    )
