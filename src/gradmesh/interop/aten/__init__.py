"""The table from ATen's operations to gradmesh's public functions, a chapter in each file."""

from gradmesh.interop.aten import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    layers,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
from gradmesh.interop.aten.table import Rule, rule_for

__all__ = ["Rule", "rule_for"]
