"""Rows from `.npy`, `.npz`, Parquet, Arrow, JSON Lines and CSV files."""

from gradmesh.data.files.finding import open_files
from gradmesh.data.files.stages import Files

__all__ = ["Files", "open_files"]
