"""The names that `gradmesh` exports from this package."""

from gradmesh.api.sharding.placement import relayout

__all__ = ["relayout"]
