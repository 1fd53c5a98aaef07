"""The names that `gradmesh` exports from this package."""

from gradmesh.api.compiling.callback import callback
from gradmesh.api.compiling.compiled import compile

__all__ = ["callback", "compile"]
