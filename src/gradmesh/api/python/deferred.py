"""What has to wait until the compiled code runs: text with traced values, `print` and `raise`."""

import builtins
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NoReturn, Self

from gradmesh.api.array import Array
from gradmesh.api.control.outlines import OneOf, PerhapsNone
from gradmesh.api.python.session import current_session, running_session
from gradmesh.api.python.tables import Table, table_of
from gradmesh.api.scope import untraced
from gradmesh.errors import TraceError, raised_at
from gradmesh.ir import NDArray, Value, bind
from gradmesh.ir.source_lines import current_source
from gradmesh.primitives.control.callback import Callback

type Maker = Callable[[Iterator[NDArray]], Any]


def as_python(x: Array, values: NDArray) -> Any:
    """The values as what the array stands for: a Python number, a NumPy scalar or an array."""
    return values.item() if x.weak else values[()] if x._is_immutable else values


def concretized(x: Any, use: str = "Python") -> Any:
    """A value with no traced array or text in it, or else `TraceError`."""
    if isinstance(x, Array):
        return as_python(x, x._concrete(use, "print it, or use gm.callback").whole())
    if isinstance(x, OneOf):
        return x.options[concretized(x.number, "a string or enum that a traced branch chooses")]
    if isinstance(x, Text):
        return x.function(*concretized(x.arguments, "this string"))
    if table := table_of(x):
        return concretized(table.items(), use)
    if type(x) in (tuple, list):
        return type(x)(concretized(part, use) for part in x)
    if type(x) is slice:
        return slice(*concretized((x.start, x.stop, x.step), use))
    return {key: concretized(part, use) for key, part in x.items()} if type(x) is dict else x


def with_known_integers(x: Any) -> Any:
    """The same, with Python's own integers where tracing can find them. They may be sizes."""
    if type(x) in (tuple, list):
        return type(x)(map(with_known_integers, x))
    if type(x) is dict:
        return {key: with_known_integers(part) for key, part in x.items()}
    is_integer = isinstance(x, Array) and x._is_immutable and x.dtype.kind in "iub"
    return concretized(x) if is_integer and running_session().can_demand(x._read()) else x


def holds_traced(x: Any) -> bool:
    if isinstance(x, tuple | list | dict):
        return any(map(holds_traced, x.values() if isinstance(x, dict) else x))
    if isinstance(x, slice):
        return holds_traced((x.start, x.stop, x.step))
    return isinstance(x, Array | Text | PerhapsNone | Table | Held | OneOf)


def _frozen(x: Any) -> Any:
    if table := table_of(x):
        return table.sliced(slice(None))
    if type(x) in (tuple, list):
        return type(x)(map(_frozen, x))
    return x.copy() if isinstance(x, Array) else x


class Text:
    """A string that is `function(*arguments)`. Any use but `print` or `raise` needs its value."""

    def __init__(self, function: Callable[..., str], *arguments: Any) -> None:
        self.function, self.arguments = function, _frozen(arguments)

    def __str__(self) -> str:
        if current_session() is None:
            return "<text with a traced value>"
        return str(concretized(self))

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __add__(self, other: Any) -> Text:
        return Text(operator.add, self, other)

    def __radd__(self, other: Any) -> Text:
        return Text(operator.add, other, self)


class Held:
    """An object, such as a spline, that a library makes while the compiled code runs."""

    _in_trial = ContextVar("in_trial", default=False)

    # A class with a `__new__` of its own is never taken apart as a record.
    def __new__(cls, example: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, example: Any) -> None:
        self.example = self.value = example

    @classmethod
    def examples(cls) -> AbstractContextManager[Any]:
        return cls._in_trial.set(True)

    def get(self) -> Any:
        return self.example if self._in_trial.get() else self.value

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"this needs a {type(self.example).__name__} that exists only when the compiled code "
            "runs; use its attributes and methods, or gm.callback"
        )

    __len__ = __iter__ = __array__ = __bool__

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        self.__bool__()


def text(function: Callable[..., str], *arguments: Any) -> Any:
    is_traced = current_session() is not None and holds_traced(arguments)
    return Text(function, *arguments) if is_traced else function(*arguments)


def maker(x: Any, operands: list[Value]) -> Maker:
    """A function that makes `x` again, from the values of the operands that this adds."""
    if isinstance(x, Array):
        operands.append(x._read())
        is_weak, is_scalar = x.weak, x._is_immutable
        return lambda values: (
            next(values).item() if is_weak else next(values)[()] if is_scalar else next(values)
        )
    if isinstance(x, PerhapsNone):
        both = maker((x.is_bound, x.value), operands)
        return lambda values: own[1] if (own := both(values))[0] else None
    if isinstance(x, OneOf):
        number, options = maker(x.number, operands), x.options
        return lambda values: options[number(values)]
    if isinstance(x, Held):
        return lambda _: x.get()
    if isinstance(x, Text):
        function, arguments = x.function, maker(x.arguments, operands)
        return lambda values: function(*arguments(values))
    if table := table_of(x):
        listing = table.listing()
        rows = maker(([*table.columns], table.count), operands)
        return lambda values: listing(*rows(values), as_numbers=True)
    if type(x) in (tuple, list):
        kind, parts = type(x), [maker(part, operands) for part in x]
        return lambda values: kind([part(values) for part in parts])
    if type(x) is dict:
        fields = {key: maker(part, operands) for key, part in x.items()}
        return lambda values: {key: part(values) for key, part in fields.items()}
    return lambda _: x


def at_run_time(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call a function when, and each time, the compiled code gets here."""
    operands: list[Value] = []
    make = maker((args, kwargs), operands)

    def call(*values: NDArray) -> tuple[()]:
        own_args, own_kwargs = make(iter(values))
        with untraced():
            function(*own_args, **own_kwargs)
        return ()

    bind(Callback(call), *operands)


def print(*args: Any, **kwargs: Any) -> None:
    at_run_time(builtins.print, *args, **kwargs)


_RAISED_AT = "_gradmesh_raised_at"


def raising(error: Any) -> Any:
    """Mark an exception as the program's own, and not a failure to trace it."""
    if current_session() is None:
        return error
    error = error() if isinstance(error, type) else error
    if isinstance(error, Exception):
        vars(error)[_RAISED_AT] = current_source()
    return error


def can_wait(error: BaseException) -> bool:
    """Whether Python would raise it too, but only if it got there."""
    is_pythons = isinstance(error, ArithmeticError | LookupError | NameError)
    return not isinstance(error, TraceError) and (is_pythons or _RAISED_AT in vars(error))


def raise_at_run_time(error: BaseException) -> None:
    attributes = dict(vars(error))
    source = attributes.pop(_RAISED_AT, None) or current_source()
    kind = type(error)

    def fail(arguments: Any, own: dict[str, Any]) -> NoReturn:
        fresh = raised_at(source, kind.__new__(kind))
        fresh.args = arguments
        vars(fresh).update(own)
        raise fresh

    at_run_time(fail, error.args, attributes)
