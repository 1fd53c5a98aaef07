"""The names that `gradmesh` exports from this package."""

from gradmesh.layout.job import process_count, process_index

__all__ = ["process_count", "process_index"]
