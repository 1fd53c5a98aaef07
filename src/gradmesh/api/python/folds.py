"""`sum`, `min`, `max`, `any`, `all` and `sorted`, of items that may be traced."""

import functools
import math
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.array import Array
from gradmesh.api.control.outlines import Exit, Jump, PerhapsBound
from gradmesh.api.control.places import UNBOUND, Result
from gradmesh.api.operands import cast
from gradmesh.api.python import access, deferred, operators
from gradmesh.api.python.branches import Ending, Truth, choose, goes_on, if_, not_, truth
from gradmesh.api.python.comprehensions import Feed, as_list, listed
from gradmesh.api.python.loops import for_
from gradmesh.api.python.session import current_session, running_session
from gradmesh.api.python.spans import Span
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import Exposure, opened, usable
from gradmesh.api.standard import elementwise
from gradmesh.api.standard.manipulation import stack
from gradmesh.ir import FLOAT64

type Function = Callable[..., Any]


def _feeding(items: Any) -> Feed:
    return lambda add: for_(items, lambda x: add(x), None)


def _folded(feed: Feed, combine: Function, start: Any) -> Any:
    session, total = running_session(), Result(start)
    session.born(total.holder)
    feed(lambda x: session.store(total, combine(total.get(), x)))
    return total.get()


def _accumulated(name: str, feed: Feed, start: Any) -> Any:
    return usable(_folded(feed, lambda total, x: operators.binary(name, usable(total), x), start))


def _unless_empty(best: Any, use: Function, otherwise: Function) -> Any:
    if isinstance(best, PerhapsBound):
        return choose(truth(best.is_bound), lambda: use(best.value), otherwise)
    return otherwise() if best is UNBOUND else use(usable(best))


def _extreme(plain: Function, feed: Feed, key: Function | None, **default: Any) -> Any:
    """As in Python, the first stays unless a later one beats it."""
    rank: Function = running_session().callee(key) if key else lambda x: x

    def better(x: Any, best: Any) -> Any:
        wins = truth(operators.compared("lt" if plain is min else "gt", rank(x), rank(best)))
        return choose(wins, lambda: x, lambda: best)

    def combine(best: Any, x: Any) -> Any:
        return _unless_empty(best, functools.partial(better, x), lambda: x)

    def empty() -> Any:
        try:
            return plain((), **default)
        except ValueError as error:
            raise deferred.raising(error) from None

    return _unless_empty(_folded(feed, combine, UNBOUND), lambda best: best, empty)


def _logical(plain: Function, feed: Feed) -> Truth:
    def add(x: Any) -> Ending:
        decides = truth(x) if plain is any else not_(truth(x))
        return if_(decides, lambda: Exit.by(Jump.RETURN, None), None)

    has_run_out = goes_on(feed(add))
    return not_(has_run_out) if plain is any else has_run_out


def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, Array) and items.ndim:
        total = items.sum(axis=0, dtype=np.int64 if items.dtype == np.bool_ else items.dtype)
        return total if type(start) is int and not start else start + total
    if not isinstance(items, Span | GeneratorType) and not table_of(items):
        items = list(opened(items))
        if all(type(x) in (int, float, bool) for x in (*items, start)):
            return sum(items, start)
    return _accumulated("add", _feeding(items), start)


def _fsum(items: Any) -> Any:
    items = items if isinstance(items, Array) else list(opened(items))
    if not deferred.holds_traced(items):
        return math.fsum(items)
    return Array(cast(_sum(items), FLOAT64), weak=True)


def _min_or_max(plain: Function, *args: Any, key: Function | None = None, **default: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if isinstance(items, Array) and items.ndim == 1 and key is None and not default:
        # No NaN beats anything, and nothing beats one that comes first.
        return getattr(elementwise.where(items == items, items, items[0]), plain.__name__)()
    return _extreme(plain, _feeding(items), key, **default)


def _any_or_all(plain: Function, items: Any) -> Truth:
    if isinstance(items, Array) and items.ndim == 1:
        return truth(getattr(items, plain.__name__)())
    return _logical(plain, _feeding(items))


def _sorted(items: Any, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
    if table_of(items):
        items = as_list(items)
        running_session().callee(items.sort)(key=key, reverse=reverse)
        return items  # type: ignore[no-any-return]
    session, items = running_session(), list(opened(items))
    ranks = items if key is None else list(map(session.callee(key), items))
    if not any(isinstance(x, Array) and not session.can_demand(x._read()) for x in ranks):
        shown = deferred.concretized(Exposure(session, sees_objects=True)(ranks))
        order = sorted(range(len(items)), key=shown.__getitem__, reverse=reverse)
        return session.born([items[position] for position in order])
    order = dispatch.lookup(np.argsort)(stack(ranks), stable=True, descending=reverse)
    return session.born([access.item(items, position) for position in order])


def fold(function: Any, feed: Feed) -> Any:
    """`function(generator)`, where `feed` runs the generator's loops."""
    if (session := current_session()) is None:
        items: list[Any] = []
        feed(items.append)
        return function(items)
    if function is sum:
        return _accumulated("add", feed, 0)
    if function is min or function is max:
        return _extreme(function, feed, None)
    if function is any or function is all:
        return _logical(function, feed)
    return listed(feed) if function is list else session.callee(function)(listed(feed))


FUNCTIONS: dict[Any, Function] = {
    sum: _sum,
    sorted: _sorted,
    math.fsum: _fsum,
    math.prod: lambda items, start=1: _accumulated("mul", _feeding(items), start),
    **{plain: functools.partial(_min_or_max, plain) for plain in (min, max)},
    **{plain: functools.partial(_any_or_all, plain) for plain in (any, all)},
}
