"""Whose code a function is, and its rewritten twin."""

import functools
import sys
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

lazy from gradmesh.api.python.generators import inverted
lazy from gradmesh.api.python.rewrite import CannotRewrite, rewritten
lazy from gradmesh.api.python.rewrite_expressions import HOOKS
lazy from gradmesh.api.python.source import definition_of

_ASYNCHRONOUS = 0x80 | 0x200
# Their functions only compute, and are traced as they are.
NUMERIC = frozenset(
    [
        "gradmesh",
        "numpy",
        "scipy",
        "ml_dtypes",
        "optree",
        "einops",
        "opt_einsum",
        "array_api_compat",
        "array_api_extra",
    ]
)
# These are too large to rewrite, and keep state of their own.
_FRAMEWORKS = frozenset(
    [
        "torch",
        "jax",
        "jaxlib",
        "numba",
        "pandas",
        "pyarrow",
        "sklearn",
        "matplotlib",
        "tqdm",
        "rich",
        "sympy",
        "transformers",
        "pytest",
        "_pytest",
        "IPython",
        "mpi4py",
    ]
)


def package_of(x: Any) -> str:
    """The top package that defines a function or class. The demo counts as a user's."""
    module = x.__globals__.get("__name__") if type(x) is FunctionType else None
    module = module or getattr(x, "__module__", None) or ""
    return "" if module.startswith("gradmesh.cli") else str(module).partition(".")[0]


@functools.cache
def is_library(package: str) -> bool:
    if package in sys.stdlib_module_names:
        # A user's `code.py` or `queue.py` may shadow the standard one.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(sys.base_prefix)
    return package in NUMERIC or package in _FRAMEWORKS


def is_users(x: Any) -> bool:
    """Whether a function or class is outside the libraries."""
    return not is_library(package_of(x))


def is_rewritten(function: FunctionType) -> bool:
    return HOOKS in function.__code__.co_freevars


# By identity, since code objects of different files can be equal.
_codes: dict[tuple[int, bool], tuple[CodeType, CodeType | None]] = {}
_MOST_CODES = 4096


def _code_for(function: FunctionType, inverts: bool) -> CodeType | None:
    code = function.__code__
    if (known := _codes.get((id(code), inverts))) is not None:
        return known[1]
    found = None
    if not code.co_flags & _ASYNCHRONOUS and (node := definition_of(code, function.__globals__)):
        with suppress(CannotRewrite):
            node = inverted(node) if inverts else node
            found = None if node is None else rewritten(node, code)
    if len(_codes) >= _MOST_CODES:
        _codes.clear()
    _codes[id(code), inverts] = code, found
    return found


def twin_of(function: FunctionType, hooks: object, inverts: bool = False) -> FunctionType | None:
    """A function with the same globals and closure that calls the hooks, if it has source."""
    if (code := _code_for(function, inverts)) is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[HOOKS] = CellType(hooks)
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, function.__name__, None, closure)
    twin.__qualname__, twin.__dict__ = function.__qualname__, function.__dict__
    return twin
