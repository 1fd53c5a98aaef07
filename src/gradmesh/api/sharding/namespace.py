"""The names that `gradmesh` exports from this package."""

from gradmesh.api.sharding import random
from gradmesh.api.sharding.components import pack, unpack
from gradmesh.api.sharding.defaults import default_layout, default_mesh
from gradmesh.api.sharding.placement import relayout
from gradmesh.api.sharding.sparse import SparseArray

__all__ = ["SparseArray", "default_layout", "default_mesh", "pack", "random", "relayout", "unpack"]
