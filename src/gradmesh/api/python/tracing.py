"""Running a function as plain Python under `compile`."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.python.calls import callee
from gradmesh.api.python.outside import Outside, is_number, is_plain_object
from gradmesh.api.python.session import LONG, Lessons, Retry, Session, current_session
from gradmesh.api.python.tables import Unlisted
from gradmesh.api.python.values import COLLECTIONS
from gradmesh.api.scope import Scope, current_scope
from gradmesh.api.sharding.sparse import is_sparse
from gradmesh.errors import TraceError

# Rewritten code takes several frames for each call or branch, as do the passes for nested bodies.
_RECURSION_LIMIT = 20_000
# The limit is the whole process's, so the last thread to leave restores it.
_counting, _users = threading.Lock(), list[int]()


@contextmanager
def deep_recursion() -> Iterator[None]:
    with _counting:
        _users.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_users[0], _RECURSION_LIMIT))
    try:
        yield
    finally:
        with _counting:
            first = _users.pop()
            if not _users:
                sys.setrecursionlimit(first)


def _has_learnt(session: Session, error: TraceError) -> bool:
    """Note another way to trace the function, if one is left."""
    lessons = session.lessons
    if not session.in_slices <= lessons.static:
        lessons.static |= session.in_slices
    elif session.has_tables and lessons.most_unrolled < LONG:
        lessons.most_unrolled = LONG
    elif not session.wanted <= lessons.frozen:
        lessons.frozen |= session.wanted
    elif isinstance(error, Unlisted) and lessons.may_use_tables:
        lessons.may_use_tables, lessons.refusal = False, error
    else:
        return False
    return True


@contextmanager
def observing(scope: Scope, session: Session) -> Iterator[Session]:
    outer, scope.observer, session.root = scope.observer, session, scope
    try:
        yield session
    except TraceError as error:
        if session.outside is not None and _has_learnt(session, error):
            raise Retry from None
        raise session.lessons.refusal or error from None
    except RecursionError as error:
        raise TraceError(
            "a function calls itself until a traced condition holds, which has no end while it "
            "is traced; write the recursion as a while loop"
        ).with_traceback(error.__traceback__) from None
    finally:
        scope.observer = outer
        session.close()


def new_session(lessons: Lessons, pins_arrays: bool) -> Session:
    return Session(lessons, callee, Outside(lessons.inputs, pins_arrays))


def inlined(run: Callable[[], Any]) -> Any:
    """Run a compiled function's Python inside another trace, such as that of an eager `vmap`."""
    scope = current_scope()
    if scope is None or current_session() is not None:
        return run()
    with deep_recursion(), observing(scope, Session(Lessons(), callee)):
        return run()


def _may_become_static(leaf: Any) -> bool:
    if isinstance(leaf, Array):
        return leaf._is_immutable and (leaf.weak or leaf.dtype.kind in "iu")
    return is_number(leaf)


def argument(session: Session, position: int, leaf: Any, box: Array) -> Any:
    """What the function gets for an array or number: its stand-in, unless it must be static."""
    assert session.outside is not None
    if position in session.lessons.static:
        return session.outside.fixed_number(leaf, f"leaves[{position}]")
    if _may_become_static(leaf):
        session.numbers[box._value] = position, leaf
    elif isinstance(leaf, np.ndarray) and session.outside.pins_arrays:
        session.outside.stands_for(leaf, f"leaves[{position}]", box)
    if box.ndim and box.dtype.kind in "iu" and not isinstance(leaf, Array):
        session.labels[box._cell._value] = position, leaf
    return box


def static_argument(session: Session, x: Any, expression: str) -> Any:
    """An object's attributes and a container's items are read anew at each call."""
    assert session.outside is not None
    is_followed = is_plain_object(x) or isinstance(x, COLLECTIONS) or is_sparse(x)
    return session.outside.adopt(x, expression, expression) if is_followed else x
