"""`if`, `and`, `or` and jumps, on values that may be traced.

A block returns None if it ran to its end, and otherwise an `Exit`.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control.forks import Fork
from gradmesh.api.control.outlines import Exit, Jump, Jumps, OneOf, PerhapsNone
from gradmesh.api.control.places import UNUSED, Place, Result, Variable
from gradmesh.api.control.regions import Uncarried
from gradmesh.api.operands import cast
from gradmesh.api.python.deferred import Text, can_wait, raise_at_run_time
from gradmesh.api.python.growth import Attempts, pass_on_keepers
from gradmesh.api.python.replays import check_uncaught
from gradmesh.api.python.session import Retry, Session, current_session
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import COLLECTIONS, among, usable
from gradmesh.errors import TraceError
from gradmesh.ir import BOOL, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import reshape

type Ending = Exit | None
type Block = Callable[[], Ending] | None
type Truth = bool | Array
# Branches nest this deeply only in a recursion with no end.
_DEEPEST = 256
NEXT = Exit.by(Jump.NEXT)


def cells_of(function: FunctionType) -> list[Variable]:
    return list(map(Variable, function.__closure__ or (), function.__code__.co_freevars))


class Variables:
    """Those that a statement may assign, and which are read later, for each way that it ends."""

    def __init__(self, closure: Any, *live: tuple[str, ...]) -> None:
        self._closure, self._live = closure, live

    @property
    def places(self) -> list[Place]:
        return list(cells_of(self._closure))

    def forget(self, ending: Ending) -> None:
        """Keep out of a branch's results, or a loop's state, what nothing will read."""
        if not self._live:
            return
        after_next, after_continue, after_break, always = self._live
        by_jump = {Jump.CONTINUE: after_continue, Jump.BREAK: after_break, Jump.RETURN: ()}
        live = {x for jump in (ending or NEXT).jumps for x in by_jump.get(jump, after_next)}
        for place in self.places:
            if place.key not in live and place.key not in always:
                place.set(UNUSED)


NO_VARIABLES = Variables(lambda: ())


def truth(x: Any) -> Truth:
    """`bool(x)`, unless only the compiled code can tell."""
    if type(x) is bool or (session := current_session()) is None:
        return bool(x)
    if isinstance(x, Array):
        if x._value.type.size != 1:
            return bool(x)
        holds = Array(reshape(cast(x, BOOL), ()), weak=True)
        return holds if (known := session.known(holds)) is None else bool(known)
    if isinstance(x, PerhapsNone):
        return and_(truth(x.is_bound), lambda: truth(x.value))  # type: ignore[no-any-return]
    if isinstance(x, OneOf):
        return truth(among(x, bool))
    if table := table_of(x):
        return truth(table.count)
    if isinstance(x, COLLECTIONS):
        session.require_keys(x)
    elif method := session.method(x, "__bool__") or session.method(x, "__len__"):
        return truth(method())
    return bool(str(x) if type(x) is Text else x)


def decided(holds: Truth) -> bool:
    return bool(holds)


def not_(holds: Truth) -> Truth:
    if isinstance(holds, Array):
        return Array(scalar.bitwise_invert(holds._read()), weak=True)
    return not holds


def _forked(
    session: Session, holds: Value, arms: list[Callable[[], Any]], places: list[Place]
) -> Any:
    if len(session.regions) > _DEEPEST:
        raise RecursionError
    result, errors, attempts = Result(), list[Exception](), Attempts(session)

    def traced(fork: Fork, arm: Callable[[], Any]) -> None:
        try:
            result.set(arm())
        except Exception as error:
            if not can_wait(error):
                raise
            check_uncaught(session, error)
            raise_at_run_time(error)
            errors.append(error)
            fork.failing.append(fork.arms[-1])

    def attempt() -> Fork:
        fork = Fork("a traced branch", holds, [*places, result], is_strict=True)
        errors.clear()
        for arm in arms:
            fork.arm(functools.partial(traced, fork, arm))
        if len(errors) == len(arms):
            session.demanded(holds)
            raise errors[-1]
        attempts.make_room(fork.arms)
        return fork

    fork = attempts.run(attempt)
    fork.join()
    attempts.finish()
    pass_on_keepers(session, fork.arms)
    return result.get()


def chosen(
    holds: Truth, if_true: Callable[[], Any], if_false: Callable[[], Any], places: list[Place]
) -> Any:
    session = current_session()
    if isinstance(holds, Array) and session is not None:
        arms = [if_false, if_true]
        fork = functools.partial(_forked_unless_known, session, holds, arms, places)
        return session.replay.branch(holds._read(), arms, fork) if session.replay else fork()
    return if_true() if holds else if_false()


def _forked_unless_known(
    session: Session, holds: Array, arms: list[Callable[[], Any]], places: list[Place]
) -> Any:
    try:
        return _forked(session, holds._read(), arms, places)
    except Exception as error:
        # Python might not have come here. Numbers among the arguments may show whether.
        needs_value = isinstance(error, TraceError) and not isinstance(error, Uncarried)
        if needs_value or session.demanded(holds._read()) is None:
            raise
    return arms[bool(holds)]()


def choose(holds: Truth, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return usable(chosen(holds, if_true, if_false, []))


def and_(left: Any, right: Callable[[], Any]) -> Any:
    holds = truth(left)
    return choose(holds, right, lambda: False if _is_bool(left) else left)


def or_(left: Any, right: Callable[[], Any]) -> Any:
    holds = truth(left)
    own = left.value if isinstance(left, PerhapsNone) else left
    return choose(holds, lambda: True if _is_bool(own) else own, right)


def _is_bool(x: Any) -> bool:
    return isinstance(x, Array) and x.dtype == BOOL and not x.ndim


def if_(holds: Truth, body: Block, orelse: Block, variables: Variables = NO_VARIABLES) -> Ending:
    if not isinstance(holds, Array):
        block = body if holds else orelse
        return block() if block else None
    session = current_session()
    depth = len(session.regions) if session else 0

    def arm(block: Block) -> Exit:
        ending = block() if block else None
        if session and len(session.regions) > depth:
            variables.forget(ending)
        return ending or NEXT

    return settled(chosen(holds, lambda: arm(body), lambda: arm(orelse), variables.places))


def jumping(name: str, result: Any = UNUSED) -> Exit:
    return Exit.by(Jump[name], result)


def settled(ending: Exit) -> Ending:
    if len(ending.jumps) > 1:
        return ending
    (jump,) = ending.jumps
    return None if jump is Jump.NEXT else Exit.by(jump, ending.result)


def renamed(ending: Ending, old: Jump, new: Jump) -> Ending:
    if ending is None or old not in ending.jumps:
        return ending
    jumps = Jumps(ending.jumps - {old} | {new})
    if len(jumps) == 1:
        return settled(Exit(jumps, int(new), ending.result))
    jump = ending.jump._read()
    jump = scalar.where(scalar.equal(jump, int(old)), int(new), jump)
    return Exit(jumps, Array(jump, weak=True), ending.result)


def without_next(ending: Exit) -> Ending:
    return settled(Exit(Jumps(ending.jumps - {Jump.NEXT}), ending.jump, ending.result))


def goes_on(ending: Ending) -> Truth:
    if ending is None or Jump.NEXT not in ending.jumps:
        return ending is None
    return truth(Array(scalar.equal(ending.jump._read(), int(Jump.NEXT)), weak=True))


def then(ending: Ending, rest: Callable[[], Ending], variables: Variables) -> Ending:
    """Run the rest of a block, unless the statement before has jumped."""
    if ending is None:
        return rest()
    return if_(goes_on(ending), rest, lambda: without_next(ending), variables)


def returned(ending: Ending) -> Any:
    ending = then(ending, lambda: Exit.by(Jump.RETURN, None), NO_VARIABLES)
    return ending and usable(ending.result)


def handling() -> None:
    """A program's handler must not take a failure to trace it for an error of its own."""
    if current_session() is not None and isinstance(sys.exception(), TraceError | Retry):
        raise
