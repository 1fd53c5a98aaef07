"""Python's built-in functions and `math`, for arguments that may be traced."""

import cmath
import functools
import math
import operator
from collections.abc import Callable
from types import UnionType
from typing import Any, get_args

import numpy as np
lazy import scipy.special

from gradmesh.api import dispatch
from gradmesh.api.array import Array
from gradmesh.api.control.outlines import OneOf, PerhapsNone
from gradmesh.api.control.places import UNBOUND
from gradmesh.api.dtypes import COMPLEX128
from gradmesh.api.operands import cast
from gradmesh.api.python import (
    access,
    comprehensions,
    deferred,
    domains,
    folds,
    integers,
    operators,
)
from gradmesh.api.python.branches import choose, truth
from gradmesh.api.python.session import current_session, running_session
from gradmesh.api.python.spans import Span
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import COLLECTIONS, Exposure, among, present
from gradmesh.api.standard import elementwise
from gradmesh.ir import FLOAT64, DType
from gradmesh.primitives.arrays.elementwise import StopGradient
from gradmesh.primitives.arrays.movement import reshape

type Function = Callable[..., Any]
# `tolist()` of a traced array makes an operation for each element.
_MOST_LISTED = 1024
# Higher powers of ten are no floats.
_MOST_EXACT_DIGITS = 22
_SCIPYS = {"lgamma": "gammaln"}


def _scalar(x: Array) -> Array:
    if x._value.type.size != 1:
        raise TypeError(f"a Python number needs an array of one element, got shape {x.shape}")
    return Array(reshape(x._read(), ()), x.weak)


def _weak(x: Any, dtype: DType) -> Array:
    return Array(cast(_scalar(x) if isinstance(x, Array) else x, dtype), weak=True)


def _on_numbers(plain: Function, traced: Function, special: str = "") -> Function:
    """A function that is Python's own, unless an argument is traced and not known."""

    def function(*args: Any, **options: Any) -> Any:
        session, args = running_session(), tuple(map(present, args))
        if special and args and (method := session.method(args[0], special)) is not None:
            return method(*args[1:])
        known = [session.known(x) if isinstance(x, Array) else x for x in args]
        if any(own is None and x is not None for own, x in zip(known, args, strict=True)):
            return traced(*args, **options)
        shown = Exposure(session, sees_objects=True)
        pairs = zip(args, known, strict=True)
        given = [
            deferred.as_python(x, own) if isinstance(x, Array) else shown(x) for x, own in pairs
        ]
        return plain(*given, **options)

    return function


def _item(x: Array, *at: Any) -> Array:
    x = x[at] if len(at) > 1 else x.reshape(-1)[at] if at else x
    wide = {"f": FLOAT64, "V": FLOAT64, "c": COMPLEX128, "b": x.dtype}.get(x.dtype.kind)
    if wide is None:
        return integers.truncated(_scalar(x))
    return Array(StopGradient()(_weak(x, wide)._read()), weak=True)


def _tolist(x: Array) -> Any:
    if x.size > _MOST_LISTED or running_session().can_demand(x._read()):
        return x.tolist()
    return [_tolist(row) for row in x] if x.ndim else _item(x)


def _round(x: Array, ndigits: Any = None) -> Array:
    if x.dtype.kind in "biu" and ndigits is None:
        return integers.truncated(x)
    if ndigits is None:
        return integers.truncated(elementwise.round(x))
    digits = operator.index(ndigits)
    if x.weak and x.dtype == FLOAT64 and 0 < digits <= _MOST_EXACT_DIGITS:
        return Array(_round_exactly(x, 10.0**digits)._read(), weak=True)
    return Array(dispatch.lookup(np.round)(x, digits)._read(), x.weak)


def _halves(x: Any) -> tuple[Any, Any]:
    """Two floats of 26 bits that add up to `x`, so that their products are exact (Dekker, 1971)."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _round_exactly(x: Array, scale: float) -> Array:
    """Python rounds 2.675 down, since it lies below the tie that its product with 100 lands on."""
    scaled, (a, b), (c, d) = x * scale, _halves(x), _halves(scale)
    lost = a * c - scaled + a * d + b * c + b * d
    nudge = elementwise.where(scaled % 1 == 0.5, elementwise.sign(lost) / 2, 0)
    return elementwise.where(abs(scaled) < 2.0**52, elementwise.round(scaled + nudge) / scale, x)


def _complex(real: Any, imag: Any = 0) -> Array:
    return _weak(real, COMPLEX128) + _weak(imag, COMPLEX128) * 1j


def _len(x: Any) -> Any:
    session, x = running_session(), present(x)
    if (method := session.method(x, "__len__")) is not None:
        return method()
    if isinstance(x, Span) or (isinstance(x, Array) and x.ndim):
        return x.shape[0] if isinstance(x, Array) else x.count
    if table := table_of(x):
        session.check(x)
        return table.count
    if isinstance(x, COLLECTIONS):
        session.check(x)
        session.require_keys(x)
    return len(str(x) if isinstance(x, deferred.Text) else x)


def _abs(x: Any) -> Any:
    method = running_session().method(x := present(x), "__abs__")
    return abs(x) if method is None else method()


def _pow(base: Any, exponent: Any, modulus: Any = None) -> Any:
    if modulus is None:
        return operators.binary("pow", base, exponent)
    return pow(*deferred.concretized((base, exponent, modulus)))


def _divmod(x: Any, y: Any) -> Any:
    if not deferred.holds_traced((x, y)):
        return divmod(x, y)
    return operators.binary("floordiv", x, y), operators.binary("mod", x, y)


def _example(x: Any) -> Any:
    """What NumPy code would have in place of a traced value."""
    if isinstance(x, Array):
        return deferred.as_python(x, np.zeros((), x.dtype))
    return "" if isinstance(x, deferred.Text) else range(0) if isinstance(x, Span) else x


def _isinstance(x: Any, kinds: Any) -> Any:
    if isinstance(x, PerhapsNone):
        cases = (functools.partial(_isinstance, own, kinds) for own in (x.value, None))
        return choose(truth(x.is_bound), *cases)
    if isinstance(x, OneOf):
        return truth(among(x, lambda own: isinstance(own, kinds)))
    if isinstance(_example(x), kinds):
        return True
    # A traced number has the methods of an array, and would pass for a collection.
    is_number = isinstance(x, Array) and x._is_immutable
    return isinstance(x, _without_protocols(kinds) if is_number else kinds)


def _without_protocols(kinds: Any) -> Any:
    if isinstance(kinds, tuple | UnionType):
        parts = kinds if isinstance(kinds, tuple) else get_args(kinds)
        return tuple(map(_without_protocols, parts))
    return () if kinds.__module__ in ("collections.abc", "typing") else kinds


def _type(x: Any, *rest: Any) -> Any:
    return type(x, *rest) if rest else type(_example(present(x)))


def _getattr(x: Any, name: str, default: Any = UNBOUND) -> Any:
    try:
        return access.attribute(x, str(name))
    except AttributeError:
        if default is UNBOUND:
            raise
        return default


def _hasattr(x: Any, name: str) -> bool:
    if isinstance(x, Array):
        return hasattr(_example(x), name) or (not x._is_immutable and hasattr(x, name))
    return _getattr(x, name, missing := object()) is not missing


def _setattr(x: Any, name: str, value: Any = UNBOUND) -> None:
    access.Attributes(x)[str(name)] = value


def _shown(x: Any) -> Any:
    return (
        x
        if isinstance(x, deferred.Text | PerhapsNone | OneOf) or table_of(x)
        else Exposure(running_session(), sees_objects=True)(x)
    )


def _as_text(function: Function, *args: Any, **options: Any) -> Any:
    return deferred.text(functools.partial(function, **options), *map(_shown, args))


def _by_numpy(name: str, dtype: DType) -> Function:
    def function(*args: Any) -> Any:
        ufunc = getattr(np, name, None) or getattr(scipy.special, _SCIPYS.get(name, name))
        given = [_weak(x, dtype) for x in args]
        result = Array(dispatch.call(ufunc, dispatch.lookup(ufunc), (*given,), {})._read(), True)
        return domains.of_function(name, given, result) if dtype == FLOAT64 else result

    return function


def _rounding(function: Function) -> Function:
    return lambda x: integers.truncated(function(_scalar(x)))


def _log(dtype: DType) -> Function:
    log = _by_numpy("log", dtype)
    return lambda x, base=None: (
        log(x) if base is None else operators.binary("truediv", log(x), log(base))
    )


def _hypot(*sides: Any) -> Any:
    return functools.reduce(_by_numpy("hypot", FLOAT64), sides, 0.0)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Array:
    x, y = _weak(a, FLOAT64), _weak(b, FLOAT64)
    bound = elementwise.maximum(rel_tol * elementwise.maximum(abs(x), abs(y)), abs_tol)
    return (x == y) | ((abs(x - y) <= bound) & (abs(x - y) < math.inf))


def _gcd(*numbers: Any) -> Array:
    return integers.truncated(functools.reduce(dispatch.lookup(np.gcd), numbers))


_SHARED = "sqrt exp sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh log10"
_TESTS = "isnan isinf isfinite"
_REAL = "expm1 exp2 log1p log2 cbrt atan2 copysign fabs fmod pow degrees radians nextafter"
_MATH: dict[Any, Function] = {
    **{getattr(math, x): _by_numpy(x, FLOAT64) for x in f"{_SHARED} {_TESTS} {_REAL}".split()},
    **{getattr(cmath, x): _by_numpy(x, COMPLEX128) for x in f"{_SHARED} {_TESTS}".split()},
    **{getattr(math, x): _rounding(getattr(elementwise, x)) for x in ("floor", "ceil", "trunc")},
    **{getattr(math, x): _by_numpy(x, FLOAT64) for x in ("erf", "erfc", "gamma", "lgamma")},
    math.log: _log(FLOAT64),
    cmath.log: _log(COMPLEX128),
    cmath.phase: lambda z: _by_numpy("atan2", FLOAT64)(z.imag, z.real),
    math.hypot: _hypot,
    math.isclose: _isclose,
    math.gcd: _gcd,
}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul lshift rshift xor"

FUNCTIONS: dict[Any, Function] = {
    **{plain: _on_numbers(plain, traced) for plain, traced in _MATH.items()},
    **{getattr(operator, x): functools.partial(operators.binary, x) for x in _OPERATORS.split()},
    int: _on_numbers(int, lambda x: integers.truncated(_scalar(x)), "__int__"),
    float: _on_numbers(float, lambda x: _weak(x, FLOAT64), "__float__"),
    complex: _on_numbers(complex, _complex),
    round: _on_numbers(round, _round, "__round__"),
    Array.item: _on_numbers(lambda x, *at: np.asarray(x).item(*at), _item),
    Array.tolist: _tolist,
    bool: lambda x=False: truth(x),
    range: Span.of_range,
    list: comprehensions.as_list,
    len: _len,
    abs: _abs,
    pow: _pow,
    divmod: _divmod,
    **folds.FUNCTIONS,
    isinstance: _isinstance,
    np.isscalar: lambda x: np.isscalar(_example(x)),
    type: _type,
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: _setattr,
    delattr: _setattr,
    vars: lambda x: access.attribute(x, "__dict__"),
    operator.getitem: access.item,
    print: lambda *args, **options: deferred.print(*map(_shown, args), **options),
    **{own: functools.partial(_as_text, own) for own in (str, repr, format)},
}


def _formatted(x: Any, conversion: int, spec: str | None) -> str:
    convert = {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(conversion)
    return format(convert(x) if convert else x, spec or "")


def field(x: Any, conversion: int, spec: Any) -> Any:
    """A part of an f-string."""
    return deferred.text(_formatted, _shown(x) if current_session() else x, conversion, spec)


def joined(*parts: Any) -> Any:
    return deferred.text(lambda *own: "".join(own), *parts)
