"""Who may write to an array while a function is being traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, cast

from gradmesh.api.views.steps import Order
from gradmesh.api.views.view import View
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Constant, Value, Var, building, is_eager as is_eager
from gradmesh.ir.builder import escaped_error

_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current_scope = _current.get


class Cell:
    """What an array holds: its value, and the scope that made it.

    A view holds a `View` of another cell instead. Scopes see only that other cell.
    """

    __slots__ = ("_order", "_scope", "_value")
    # How NumPy would store its axes, unless in their own order. See `standard.result_order`.
    _order: Order | None
    _scope: Scope | None
    _value: Value

    @property
    def _cell(self) -> Cell:
        """The cell that a write to this array changes."""
        return cast(Cell, self._value.cell) if type(self._value) is View else self

    def _is_own(self) -> bool:
        """Whether the running code uses this cell directly, and not through its scope."""
        scope = current_scope()
        return scope is None or scope is self._scope

    def _read(self) -> Value:
        value = self._value
        if type(value) is View:
            return value.read()
        scope = current_scope()
        return value if scope is None else scope.value_of(self)

    def _write(self, value: Value) -> None:
        scope = current_scope()
        if type(self._value) is View:
            self._value.write(value)
        elif scope is None:
            self._value = value
        else:
            scope.assign(self, value)
            if scope.observer is not None:
                scope.observer.wrote(self)


class Observer:
    """What the scopes of one trace report to. The layers above add what Python's meaning needs."""

    has_stale = False

    def check(self, x: Any) -> None:
        """Raise if an array or object can no longer be used."""

    def wrote(self, cell: Cell) -> None:
        pass

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def demanded(self, value: Value) -> Constant | None:
        return None


class Scope:
    """A traced function. It owns the arrays made inside it, and may only read the others."""

    # These and the fields that follow `observer` serve `control.sharing`.
    holds_marks = False
    spreads_writes = True

    def __init__(self, what: str) -> None:
        self.what = what
        self.parent = current_scope()
        # The ids of its arrays with no axes, for which it mattered whether they are scalars.
        self.asked_if_scalar: set[int] = set()
        self.observer: Observer | None = None if self.parent is None else self.parent.observer
        self.links: dict[int, list[Any]] = {}
        self.stale: dict[int, tuple[Any, Any]] = {}

    def entered(self) -> AbstractContextManager[None]:
        return entering(self)

    def value_of(self, cell: Cell) -> Value:
        if self.observer is not None and self.observer.has_stale:
            self.observer.check(cell)
        return cell._value if cell._scope is self else self.read(cell)

    def assign(self, cell: Cell, value: Value) -> None:
        if cell._scope is self:
            cell._value = value
        else:
            self.write(cell, value)

    def read(self, array: Cell) -> Value:
        """The value of an array made outside."""
        if self.parent is None or array._scope is self.parent:
            return array._value
        return self.parent.read(array)

    def write(self, array: Cell, value: Value) -> None:
        raise TraceError(
            f"{self.what} cannot write to an array from outside it; pass the array in and "
            "return it, or write to a copy()"
        )


class CompileScope(Scope):
    """Cells from outside become inputs, and writes to them become outputs."""

    def __init__(self, builder: Builder) -> None:
        super().__init__("a compiled function")
        self._builder = builder
        self.captured: list[Cell] = []
        self.latest: dict[int, Value] = {}
        # The cell for which each of those inputs stands.
        self.cells: dict[Value, Cell] = {}

    def read(self, array: Cell) -> Value:
        if id(array) not in self.latest:
            value = concrete(array._value)
            self.captured.append(array)
            self.latest[id(array)] = self._builder.input(value.type, like=value.layout)
            self.cells[self.latest[id(array)]] = array
        return self.latest[id(array)]

    def write(self, array: Cell, value: Value) -> None:
        self.read(array)
        self.latest[id(array)] = value


@contextmanager
def entering(scope: Scope | None) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def untraced() -> Iterator[None]:
    """Leave every trace: operations run at once, on the arrays' own values."""
    with entering(None), building(None):
        yield


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function. Under `compile`, its plain branches and loops are traced too."""
    scope = current_scope()
    if scope is None or scope.observer is None:
        return function(*args, **kwargs)
    return scope.observer.invoke(function, args, kwargs)


def demanded(value: Value) -> Constant | None:
    """The data behind a value that Python needs, if `compile` can work it out while it traces."""
    scope = current_scope()
    observer = None if scope is None else scope.observer
    return known(value) or (None if observer is None else observer.demanded(value))


def keep_derivative(value: Value, use: str) -> None:
    """Refuse to hand a value to code that would drop its derivative."""
    if isinstance(value, Var) and value.builder.carries_derivative(value):
        raise TraceError(
            f"{use} would drop the derivative of an array that is being differentiated; use "
            "gradmesh's functions and arrays, or .item() or gm.stop_gradient to drop it on purpose"
        )


def known(value: Value) -> Constant | None:
    """The data behind a value, unless it exists only when compiled code runs."""
    if type(value) is View:
        value = value.read()
    while isinstance(value, Var) and value.known is not None:
        value = value.known
    return value if isinstance(value, Constant) else None


def concrete(value: Any) -> Constant:
    """The data behind a value that is not part of any trace, or of an eager derivative only."""
    found = value if type(value) is Constant else known(value)
    if found is None:
        raise escaped_error(value)
    return found
