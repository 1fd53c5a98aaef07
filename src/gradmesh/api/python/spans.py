"""What a `for` can count through: ranges, rows, and `zip`, `enumerate` or `reversed` of those."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.places import are_same
from gradmesh.api.operands import as_array, cast
from gradmesh.api.python import integers
from gradmesh.api.python.functions import package_of
from gradmesh.api.python.session import SHORT, Session, current_session
from gradmesh.api.python.tables import refuse, table_of
from gradmesh.api.python.values import present
from gradmesh.api.standard import elementwise
from gradmesh.ir import INDEX
from gradmesh.primitives.control.calls import require
lazy from gradmesh.api.python import access

# A Python integer, which may be traced.
type Integer = Any
# Stands for the end of `itertools.count()`.
_NEVER = 2**62
# A table of this many positions takes a second to make.
_MOST_POSITIONS = 1 << 24


def as_integer(x: Any) -> Integer:
    if not isinstance(x := present(x), Array) or (session := current_session()) is None:
        return operator.index(x)
    if x.dtype.kind not in "iu" or x.ndim:
        raise TypeError(f"range needs an integer scalar, got {x._value.type}")
    known = session.known(x)
    return Array(cast(x, INDEX), weak=True) if known is None else int(known)


def _apply(name: str, x: Integer, y: Integer) -> Integer:
    return (
        integers.binary(name, x, y)
        if isinstance(x, Array) or isinstance(y, Array)
        else (getattr(operator, name)(x, y))
    )


def _extreme(function: Callable[..., Any], x: Integer, y: Integer) -> Integer:
    traced = elementwise.minimum if function is min else elementwise.maximum
    return traced(x, y) if isinstance(x, Array) or isinstance(y, Array) else function(x, y)


@dataclass(frozen=True, eq=False)
class Span:
    """`item(i) for i in range(start, stop, step)`. With no `item`, it stands for a `range`."""

    start: Integer
    stop: Integer
    step: Integer = 1
    item: Callable[[Integer], Any] | None = None

    @staticmethod
    def of_range(*arguments: Any) -> Span | range:
        bounds = list(map(as_integer, arguments))
        if not any(isinstance(x, Array) for x in bounds) or len(bounds) > 3:
            return range(*bounds)
        start, stop, step = (*[0] * (len(bounds) == 1), *bounds, 1)[:3]
        if isinstance(step, Array):
            message = "range() arg 3 must not be zero"
            step = Array(require((step != 0)._read(), step._read(), message), weak=True)
        elif not step:
            raise ValueError("range() arg 3 must not be zero")
        return Span(start, stop, step)

    @property
    def is_known(self) -> bool:
        return not any(isinstance(x, Array) for x in (self.start, self.stop, self.step))

    @property
    def count(self) -> Integer:
        if self.is_known:
            return len(self.positions())
        if type(self.start) is int and type(self.step) is int and (self.start, self.step) == (0, 1):
            return _extreme(max, self.stop, 0)
        steps = _apply("floordiv", _apply("sub", self.start, self.stop), self.step)
        return _extreme(max, _apply("sub", 0, steps), 0)

    def positions(self) -> range:
        """This needs the values of the bounds."""
        return range(self.start, self.stop, self.step)

    def at(self, position: Integer) -> Any:
        return position if self.item is None else self.item(position)

    def nth(self, number: Integer) -> Any:
        if not (type(self.step) is int and self.step == 1):
            number = _apply("mul", number, self.step)
        is_from_zero = type(self.start) is int and not self.start
        return self.at(number if is_from_zero else _apply("add", self.start, number))

    def rest(self) -> Span:
        return replace(self, start=_apply("add", self.start, self.step))

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, self.positions())

    def __len__(self) -> int:
        return len(self.positions())

    def __getitem__(self, key: Any) -> Any:
        return self.positions()[key]


def span_of(x: Any) -> Span | None:
    if isinstance(x, range):
        return Span(x.start, x.stop, x.step)
    if isinstance(x, Array) and x.ndim:
        return Span(0, x.shape[0], 1, x.__getitem__)
    if type(x) is list and (session := current_session()) and _needs_loop(session, x):
        session.spanned.append((x, count := _length(x)))
        return Span(0, count, 1, functools.partial(_item_of, x, count))
    return x if isinstance(x, Span) else None


def _needs_loop(session: Session, items: list[Any]) -> bool:
    """Whether it has a table, or is long and holds numbers or arrays of one kind."""
    if table_of(items):
        return True
    session.require_keys(items)
    if len(items) <= session.lessons.most_unrolled or not session.lessons.may_use_tables:
        return False
    kinds = {
        (x._value.type, x.weak) if isinstance(x, Array) else type(x)
        for x in session.fields(items).values()
    }
    return len(kinds) == 1 and isinstance(items[0], Array | np.ndarray | np.number | float | int)


def _length(items: list[Any]) -> Integer:
    return table.count if (table := table_of(items)) else len(items)


def require_length(items: list[Any], count: Integer) -> None:
    if not are_same(_length(items), count):
        refuse("changes its length while a for loop goes through it; write a while loop")


def _item_of(items: list[Any], count: Integer, position: Integer) -> Any:
    require_length(items, count)
    return access.item(items, position)


def _reversed(span: Span) -> Span:
    last = _apply("sub", span.count, 1)
    if type(span.step) is int and span.step == 1:
        return Span(_apply("sub", span.stop, 1), _apply("sub", span.start, 1), -1, span.item)
    return Span(last, -1, -1, span.nth)


def _zipped(spans: Sequence[Span]) -> Span:
    count = spans[0].count
    for span in spans[1:]:
        count = _extreme(min, count, span.count)
    return Span(0, count, 1, lambda number: tuple(span.nth(number) for span in spans))


def _product(spans: Sequence[Span]) -> Span | None:
    if not all(span.is_known for span in spans):
        return None
    counts = [span.count for span in spans]

    def item(number: Integer) -> tuple[Any, ...]:
        found = []
        for span, count in zip(spans[::-1], counts[::-1], strict=True):
            found.append(span.nth(_apply("mod", number, count)))
            number = _apply("floordiv", number, count)
        return tuple(found[::-1])

    return Span(0, math.prod(counts), 1, item)


def _selections(function: Any, items: Any, size: Any = None) -> Span | None:
    """`itertools.combinations` or `permutations`, by a table of the positions."""
    span = span_of(items.copy() if isinstance(items, Array) and items.ndim == 1 else items)
    if span is None or not span.is_known or type(size) is not int:
        return None
    count = (math.comb if function is itertools.combinations else math.perm)(span.count, size)
    if not SHORT < count * size <= _MOST_POSITIONS:
        return None
    flat = itertools.chain.from_iterable(function(range(span.count), size))
    table = np.fromiter(flat, INDEX).reshape(count, size)
    traced = as_array(table)

    def item(number: Integer) -> tuple[Any, ...]:
        if not isinstance(number, Array):
            return tuple(map(span.nth, table[number].tolist()))
        return tuple(span.nth(Array(x._read(), weak=True)) for x in traced[number])

    return Span(0, count, 1, item)


def is_combiner(function: Any) -> bool:
    is_bar = getattr(function, "__name__", "") in ("tqdm", "trange", "tqdm_asyncio")
    return (is_bar and package_of(function) == "tqdm") or any(function is x for x in _COMBINERS)


def combined(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Span | None:
    """The span for a call such as `zip(a, b)`, if there is one."""
    if function is itertools.count and not options and all(type(x) is int for x in args):
        start, step = args[0] if args else 0, args[1] if args[1:] else 1
        return Span(start, _NEVER if step > 0 else -_NEVER, step) if step else None
    if function is itertools.repeat and len(args) == 2:
        return Span(0, as_integer(args[1]), 1, lambda _: args[0])
    if function is np.ndindex and not options:
        shape = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
        return _product([Span(0, operator.index(length)) for length in shape])
    if function is np.ndenumerate and len(args) == 1 and isinstance(x := args[0], Array):
        keys = _product([Span(0, operator.index(length)) for length in x.shape])
        assert keys is not None
        return replace(keys, item=lambda number: ((key := keys.at(number)), x[key]))
    if function is enumerate and args and (span := span_of(args[0])) is not None:
        first = as_integer(args[1] if args[1:] else options.get("start", 0))
        numbers = Span(first, _NEVER)
        return Span(0, span.count, 1, lambda number: (numbers.nth(number), span.nth(number)))
    if getattr(function, "__module__", "").startswith("tqdm"):
        # No bar is drawn, since a call of Python on each trip would cost more than most trips.
        return span_of(Span.of_range(*args) if function.__name__ == "trange" else args[0])
    if function in (itertools.combinations, itertools.permutations) and not options:
        return _selections(function, *args)
    spans = [span for x in args if (span := span_of(x)) is not None]
    if not spans or len(spans) < len(args):
        return None
    if function is zip and options.get("strict"):
        counts = [span.count for span in spans]
        return _zipped(spans) if all(type(n) is int and n == counts[0] for n in counts) else None
    if function is itertools.product:
        # It would take its rows before the loop writes to them.
        are_ranges = all(span.item is None for span in spans)
        return _product(spans * options.get("repeat", 1)) if are_ranges else None
    return (
        _zipped(spans) if function is zip else _reversed(spans[0]) if function is reversed else None
    )


_COMBINERS = (
    itertools.combinations,
    itertools.permutations,
    zip,
    enumerate,
    reversed,
    itertools.count,
    itertools.repeat,
    itertools.product,
    np.ndindex,
    np.ndenumerate,
)
