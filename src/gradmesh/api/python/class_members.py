"""What an object gets from its classes, checked so that a change to any of them traces again."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from gradmesh.api.control.places import UNBOUND, Attribute
from gradmesh.api.python.functions import is_users
from gradmesh.api.python.session import Session
from gradmesh.api.python.values import usable


def member_of(classes: Sequence[type], name: str) -> tuple[type, Any]:
    """The first of the classes that has a name, and what it has there, or else UNBOUND."""
    found = ((own, vars(own)[name]) for own in classes if name in vars(own))
    return next(found, (classes[0], UNBOUND))


def class_variable(session: Session, classes: Sequence[type], name: str) -> Any:
    """The variable of the first class that has it, or UNBOUND if it is a method or the like."""
    owner, member = member_of(classes, name)
    if hasattr(type(member), "__get__") or not is_users(owner):
        return UNBOUND
    # A class before its owner may come to hide it.
    for own in filter(is_users, classes):
        if session.outside is not None:
            session.outside.holder(own, own.__name__)
        if (found := session.load(Attribute(own, name))) is not UNBOUND:
            return usable(found)
    return UNBOUND


def of_super(session: Session, proxy: Any, name: str) -> Any:
    """An attribute of `super()`."""
    order = proxy.__self_class__.__mro__
    classes = order[order.index(proxy.__thisclass__) + 1 :]
    owner, member = member_of(classes, name)
    if is_users(owner):
        session.require_member(owner, name)
    if isinstance(member, property) and isinstance(member.fget, FunctionType):
        return session.callee(member.fget)(proxy.__self__)
    found = class_variable(session, classes, name)
    return getattr(proxy, name) if found is UNBOUND else found


def descriptor_method(session: Session, member: Any, name: str) -> Any:
    """`__get__` or `__set__` of a class's member, if that is a user's own descriptor."""
    is_own = isinstance(getattr(type(member), name, None), FunctionType) and is_users(type(member))
    return session.method(session.rooted(member), name) if is_own else None
