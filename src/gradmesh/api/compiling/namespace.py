"""The names that `gradmesh` exports from this package."""

from gradmesh.api.compiling.background import asynchronous, wait
from gradmesh.api.compiling.callback import callback
from gradmesh.api.compiling.compiled import compile
from gradmesh.backends.cache import stats

__all__ = ["asynchronous", "callback", "compile", "stats", "wait"]
