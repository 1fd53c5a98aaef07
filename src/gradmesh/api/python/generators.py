"""A `for` over a generator, as the generator's own loops with the body in place of each `yield`.

def steps(x):                      def steps(emit, x):
    while x > 1:          ->           while x > 1:
        yield x                            if emit(x): return
"""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from gradmesh.api.control.outlines import Jump
from gradmesh.api.control.places import Result
from gradmesh.api.python import names
from gradmesh.api.python.branches import (
    NEXT,
    Ending,
    Truth,
    Variables,
    goes_on,
    not_,
    renamed,
    settled,
)
from gradmesh.api.python.session import Session
from gradmesh.api.python.source import Definition

_EMIT, _ITEM = ".emit", ".yielded"


class _Inverted(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return node
        is_many, value = isinstance(node.value, ast.YieldFrom), node.value.value
        item = ast.Name(_ITEM, ast.Load()) if is_many else value or ast.Constant(None)
        found: ast.stmt = ast.If(ast.Call(ast.Name(_EMIT, ast.Load()), [item]), [ast.Return()])
        if is_many and value:
            found = ast.For(ast.Name(_ITEM, ast.Store()), value, [found])
        return ast.fix_missing_locations(ast.copy_location(found, node))

    def _untouched(self, node: ast.stmt) -> ast.stmt:
        return node

    # A `yield` that stays in one of these rules the function out.
    visit_FunctionDef = visit_ClassDef = visit_Try = visit_TryStar = visit_With = _untouched


def inverted(definition: Definition) -> Definition | None:
    """The function that calls its first argument with each item, until that returns true."""
    if not isinstance(node := copy.deepcopy(definition), ast.FunctionDef):
        return None
    node.body = list(map(_Inverted().visit, node.body))
    node.args.posonlyargs.insert(0, ast.arg(_EMIT))
    yields = (isinstance(x, ast.Yield | ast.YieldFrom) for x in names.own_nodes(node.body))
    return None if any(yields) else node


def feed_of(session: Session, x: Any) -> Callable[[Any], Any] | None:
    """How to run a generator that has not started, if it can be inverted. It is then spent."""
    if type(x) is not GeneratorType or not session.lessons.may_use_tables:
        return None
    is_new = all(region.owns(x) for region in session.regions)
    if not is_new or inspect.getgeneratorstate(x) != inspect.GEN_CREATED:
        return None
    feed = session.generators.pop(id(x), lambda: None)()
    if feed is not None:
        x.close()
        session.spent.add(id(x))
        session.has_tables = True
    return feed  # type: ignore[no-any-return]


def numbered(session: Session, generator: Any, start: Any = 0) -> Any:
    """`enumerate` of a generator, as another that can be inverted."""

    def inverse() -> Callable[[Any], Any] | None:
        if (feed := feed_of(session, generator)) is None:
            return None
        count = Result(start)
        session.born(count.holder)

        def counted(emit: Any, item: Any) -> Any:
            session.store(count, (number := count.get()) + 1)
            return emit((number, item))

        return lambda emit: feed(_Inline(functools.partial(counted, emit)))

    pairs = session.born(pair for pair in enumerate(generator, start))
    session.generators[id(pairs)] = inverse
    return pairs


class _Inline:
    """A function that rewritten code calls as it is."""

    is_traced_inline = True

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self, item: Any) -> Any:
        return self._function(item)


def run(
    session: Session,
    feed: Callable[[Any], Any],
    body: Callable[[Any], Ending],
    variables: Variables,
) -> Ending:
    result = Result(NEXT)
    for place in (result, *variables.places):
        session.born(place.holder)

    def emit(item: Any) -> Truth:
        # To the generator's loops and branches, these are another frame's.
        for place in variables.places:
            session.will_store(place)
        ending = renamed(body(item), Jump.CONTINUE, Jump.NEXT)
        variables.forget(ending)
        session.store(result, ending or NEXT)
        return not_(goes_on(ending))

    feed(_Inline(emit))
    return settled(result.get())
