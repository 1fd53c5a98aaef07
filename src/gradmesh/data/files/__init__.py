"""Rows from `.npy`, `.npz`, Parquet and CSV files."""

from gradmesh.data.files.stages import Files, open_files

__all__ = ["Files", "open_files"]
