"""A scope that finds where NaN or an infinity first appears."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gradmesh.api.scope import concrete
from gradmesh.backends.eager.execute import execute
from gradmesh.ir import Primitive, Values
from gradmesh.ir.builder import set_executor
from gradmesh.ir.source_lines import current_source, watching
from gradmesh.transforms.finite_checks import complaint, is_spoiled

_open_scopes: list[None] = []
_switching = threading.Lock()


def _execute_checked(op: Primitive, operands: Values) -> Values:
    if not watching.get():
        return execute(op, operands)
    source = current_source()
    with watching.set(False):
        results = execute(op, operands)
        for result in results:
            failed = is_spoiled(op, operands, result)
            if failed is not None and concrete(failed).whole():
                raise FloatingPointError(complaint(op, source))
    return results


@contextmanager
def check_finite() -> Iterator[None]:
    """A scope in which the first NaN or infinity raises `FloatingPointError`, naming its line.

    It covers eager code, compiled calls and backward passes, at the cost of a pass over every
    result. An infinity that an operation was given, such as a mask's, passes until it makes NaN.
    """
    # Eager code pays for the test only while some thread is in such a scope.
    with _switching:
        _open_scopes.append(None)
        set_executor(_execute_checked)
    try:
        with watching.set(True):
            yield
    finally:
        with _switching:
            _open_scopes.pop()
            set_executor(_execute_checked if _open_scopes else execute)
