"""Datasets, and feeding their batches to a mesh."""

from gradmesh.data.dataset import Dataset
from gradmesh.data.distributed import distribute
from gradmesh.data.iterator import DataIterator
from gradmesh.data.pipelines import InputContext, distribute_from_function
from gradmesh.data.spec import Spec

__all__ = [
    "DataIterator", "Dataset", "InputContext", "Spec", "distribute", "distribute_from_function",
]  # fmt: skip
