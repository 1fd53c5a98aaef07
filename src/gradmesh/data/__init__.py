"""Datasets, and feeding their batches to a mesh."""

from gradmesh.data.dataset import Dataset
from gradmesh.data.distributed import distribute

__all__ = ["Dataset", "distribute"]
