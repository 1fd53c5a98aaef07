"""NumPy-style programs on a mesh of devices, compiled, with gradients through any loop."""

from gradmesh import data as data
from gradmesh.api import tree as tree
from gradmesh.api.array import Array as Array
from gradmesh.api.collectives.namespace import *
from gradmesh.api.compiling.namespace import *
from gradmesh.api.differentiation.namespace import *
from gradmesh.api.sharding.namespace import *
from gradmesh.api.standard.namespace import *
from gradmesh.errors import CheckpointError as CheckpointError
from gradmesh.errors import CollectiveMismatch as CollectiveMismatch
from gradmesh.errors import CollectiveTimeout as CollectiveTimeout
from gradmesh.errors import Error as Error
from gradmesh.errors import LayoutError as LayoutError
from gradmesh.errors import PeerFailure as PeerFailure
from gradmesh.errors import TraceError as TraceError
from gradmesh.layout import Layout as Layout
from gradmesh.layout import Mesh as Mesh
