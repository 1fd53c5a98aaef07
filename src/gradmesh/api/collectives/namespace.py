"""The names that `gradmesh` exports from this package."""

from gradmesh.api.collectives.communicator import Communicator
from gradmesh.api.collectives.mapping import per_device
from gradmesh.api.collectives.running import run
from gradmesh.layout.job import process_count, process_index

__all__ = ["Communicator", "per_device", "process_count", "process_index", "run"]
