"""Numbers that exist only when compiled code runs, as PyTorch's `SymInt`, `SymFloat` and `SymBool`.

    y = x[x > 0]; y.sum() / y.shape[0]   ->   the length is a SymInt that holds a traced integer

PyTorch hands their arithmetic to a node, whose methods `c10::SymNodeImpl` lists.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental.sym_node  # It gives SymInt its operators.

import gradmesh as gm
from gradmesh.api.lengths.integers import settled
from gradmesh.api.operands import value_of
from gradmesh.api.scope import demanded
from gradmesh.interop import raising_branches

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_traced(*numbers: Any) -> bool:
    return any(isinstance(x, gm.Array) for x in numbers)


def _both(x: Any, y: Any) -> Any:
    return x & y if _is_traced(x) and _is_traced(y) else y and x if _is_traced(x) else x and y


def _either(x: Any, y: Any) -> Any:
    return x | y if _is_traced(x) and _is_traced(y) else y or x if _is_traced(x) else x or y


def _whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x).astype(int)


_PYTHONS = """add sub mul mod neg pos abs eq ne lt le gt ge lshift rshift int_floordiv floordiv
int_truediv float_truediv truediv float_pow"""
_OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name.removeprefix("int_").removeprefix("float_"))
    for name in _PYTHONS.split()
} | {
    "and_": _both,
    "sym_and": _both,
    "or_": _either,
    "sym_or": _either,
    "sym_not": lambda x: ~x if _is_traced(x) else not x,
    "sym_min": lambda x, y: gm.minimum(x, y) if _is_traced(x, y) else min(x, y),
    "sym_max": lambda x, y: gm.maximum(x, y) if _is_traced(x, y) else max(x, y),
    "sym_float": lambda x: x * 1.0,
    "pow_by_natural": operator.pow,
    "floor": _whole(gm.floor),
    "ceil": _whole(gm.ceil),
    "trunc": _whole(gm.trunc),
}


class _Node:
    """It holds a traced scalar, or a Python number that is about to meet one."""

    # PyTorch asks for an example of the value.
    hint = constant = None

    def __init__(self, value: Any, made_by: Any = None) -> None:
        if _is_traced(value) and value.dtype == bool and (sure := settled(value_of(value))):
            value = bool(sure.whole())
        self.value, self._is_equality = value, made_by is operator.eq

    def __getattr__(self, name: str) -> Callable[..., _Node]:
        if name not in _OPERATORS:
            raise AttributeError(name)
        function = _OPERATORS[name]
        return lambda *others: _Node(function(self.value, *(x.value for x in others)), function)

    @functools.cached_property
    def example(self) -> bool | int | float:
        """A Python number of its type."""
        return self.value.dtype.type(1).item() if _is_traced(self.value) else self.value  # type: ignore[no-any-return]

    def is_int(self) -> bool:
        return type(self.example) is int

    def is_float(self) -> bool:
        return type(self.example) is float

    def is_bool(self) -> bool:
        return type(self.example) is bool

    def is_constant(self) -> bool:
        return not _is_traced(self.value)

    def maybe_as_int(self) -> Any:
        return self.value if self.is_constant() else None

    def is_nested_int(self) -> bool:
        return False

    def clone(self) -> _Node:
        return self

    def wrap_int(self, value: Any) -> _Node:
        return _Node(value)

    def guard_int(self, *_: Any) -> Any:
        """The value, for code that cannot go on without."""
        return known_number(self.value) if _is_traced(self.value) else self.value

    def bool_(self) -> Any:
        return truth(self.value, self._is_equality) if _is_traced(self.value) else self.value

    def guard_or_false(self, *_: Any) -> bool:
        return self.value is True

    def guard_or_true(self, *_: Any) -> bool:
        return self.value is not False

    def expect_true(self, file: str, line: int) -> bool:
        if self.is_constant():
            return bool(self.value)
        raising_branches.require(self.value, file, line)
        return True

    @property
    def shape_env(self) -> _Node:
        """PyTorch's Python code asks this object what its C++ asks the node."""
        return self

    def evaluate_sym_node(self, _: Any, fallback_value: bool) -> bool:
        return self.guard_or_true() if fallback_value else self.guard_or_false()

    def _graph_repr(self) -> Any:
        return repr(self.value)

    wrap_float = wrap_bool = wrap_int
    guard_float = guard_bool = int_ = guard_int
    statically_known_true, has_hint, str = guard_or_false, is_constant, _graph_repr


def known_number(x: gm.Array) -> Any:
    """The only element, as a Python number."""
    try:
        return x.item()
    except gm.TraceError:
        raise gm.TraceError(
            "the module needs a Python value, as for `if` or `range`, from a traced tensor; "
            "use torch.where or torch.cond there, or call the model without compile"
        ) from None


def truth(x: gm.Array, is_equality: bool = False) -> bool:
    holds = x.reshape(()) != 0
    is_traced = demanded(value_of(holds)) is None
    assumed = raising_branches.passing(holds, is_equality) if is_traced else None
    return known_number(holds) if assumed is None else assumed


def number_of(x: gm.Array) -> Any:
    """What `tensor.item()` gives."""
    x = gm.stop_gradient(x.reshape(()))
    if x.dtype.kind == "c" or demanded(value_of(x)) is not None:
        return known_number(x)
    return symbol_of(x.astype({"b": bool, "i": int, "u": int}.get(x.dtype.kind, float)))


def symbol_of(x: Any) -> Any:
    """A number as PyTorch takes it."""
    if not _is_traced(x):
        return x
    return {"b": torch.SymBool, "f": torch.SymFloat}.get(x.dtype.kind, torch.SymInt)(_Node(x))


def unwrapped(x: Any) -> Any:
    """A number as gradmesh takes it."""
    return x.node.value if isinstance(x, SYMBOLS) else x
