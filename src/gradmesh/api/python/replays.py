"""What branches need to know of the `try` statements around them. See `handlers`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradmesh.api.control import sharing
from gradmesh.api.control.regions import Region, Uncarried
from gradmesh.api.python.session import Retry, Session
from gradmesh.api.scope import Scope, current_scope
from gradmesh.ir import Value

# What earlier traces have found of a statement.
REPLAYED, GIVEN_UP = 1, 2


class Handler(NamedTuple):
    kinds: Callable[[], Any]
    site: int | None
    scope: Scope | None


class Undecided(Retry):
    """An arm of this branch raises what a handler catches."""

    number: int
    holds: Value


def _has_only_branches_since(outer: Scope | None) -> bool:
    for scope in sharing.scopes():
        if scope is outer or type(scope) is not Region or not scope.is_strict:
            return scope is outer
    return False


class Replay:
    """One trace of a statement, in which some of its outermost branches have known outcomes."""

    def __init__(self, scope: Scope | None, outcomes: dict[int, bool]) -> None:
        self._scope, self._outcomes, self._count = scope, outcomes, 0

    def is_within_reach(self) -> bool:
        return _has_only_branches_since(self._scope)

    def branch(self, holds: Value, arms: list[Callable[[], Any]], fork: Callable[[], Any]) -> Any:
        if current_scope() is not self._scope:
            return fork()
        number = self._count = self._count + 1
        if number in self._outcomes:
            return arms[self._outcomes[number]]()
        try:
            return fork()
        except Undecided as undecided:
            undecided.number, undecided.holds = number, holds
            raise


def handler_of(session: Session, error: Exception) -> Handler | None:
    return next((own for own in session.handlers[::-1] if isinstance(error, own.kinds())), None)


def can_decide(session: Session, handler: Handler) -> bool:
    if session.outside is None or handler.site is None:
        return False
    is_open = session.lessons.tries.get(handler.site) != GIVEN_UP
    return is_open and _has_only_branches_since(handler.scope)


def check_uncaught(session: Session, error: Exception) -> None:
    """For an error in an arm of a traced branch."""
    if (handler := handler_of(session, error)) is None:
        return
    if handler.site is not None and can_decide(session, handler):
        if session.replay is not None and session.replay.is_within_reach():
            raise Undecided
        is_new = handler.site not in session.lessons.tries
        session.lessons.tries[handler.site] = REPLAYED if is_new else GIVEN_UP
        raise Retry
    raise Uncarried(
        f"only the compiled code knows whether this {type(error).__name__} is raised, and there "
        "a try statement cannot catch it from outside a traced loop; return a flag instead"
    ).with_traceback(error.__traceback__) from None
