"""A `for` over a generator, as the generator's own loops with the body in place of each `yield`.

def steps(x):                      def steps(emit, x):
    while x > 1:          ->           while x > 1:
        yield x                            if emit(x): return
"""

import ast
import copy
import inspect
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from gradmesh.api.control.outlines import Exit, Jump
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


class _Emit:
    is_traced_inline = True

    def __init__(self, session: Session, body: Callable[[Any], Ending], variables: Variables):
        self._session, self._body, self._variables = session, body, variables
        self.ending = Result(NEXT)
        for place in (self.ending, *variables.places):
            session.born(place.holder)

    def __call__(self, item: Any) -> Truth:
        # To the generator's loops and branches, these are another frame's.
        for place in self._variables.places:
            self._session.will_store(place)
        ending = renamed(self._body(item), Jump.CONTINUE, Jump.NEXT)
        self._variables.forget(ending)
        self._session.store(self.ending, ending or NEXT)
        return not_(goes_on(ending))


def run(
    session: Session,
    feed: Callable[[Any], Any],
    body: Callable[[Any], Ending],
    variables: Variables,
) -> Ending:
    feed(emit := _Emit(session, body, variables))
    ending: Exit = emit.ending.get()
    return settled(ending)
