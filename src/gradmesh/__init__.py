"""NumPy-style programs on a mesh of devices, compiled, with gradients through any loop."""

from gradmesh import data as data
from gradmesh.api import tree as tree
from gradmesh.api.array import Array as Array
from gradmesh.api.compiled import compile as compile
from gradmesh.api.constants import *
from gradmesh.api.control import cond as cond
from gradmesh.api.control import scan as scan
from gradmesh.api.control import switch as switch
from gradmesh.api.control import while_loop as while_loop
from gradmesh.api.creation import *
from gradmesh.api.elementwise import *
from gradmesh.api.gradients import grad as grad
from gradmesh.api.gradients import jvp as jvp
from gradmesh.api.gradients import stop_gradient as stop_gradient
from gradmesh.api.gradients import value_and_grad as value_and_grad
from gradmesh.api.gradients import vjp as vjp
from gradmesh.api.indexing import take_along_axis as take_along_axis
from gradmesh.api.manipulation import *
from gradmesh.api.placement import relayout as relayout
from gradmesh.api.products import matmul as matmul
from gradmesh.api.products import matrix_transpose as matrix_transpose
from gradmesh.api.statistics import *
from gradmesh.errors import CheckpointError as CheckpointError
from gradmesh.errors import CollectiveMismatch as CollectiveMismatch
from gradmesh.errors import CollectiveTimeout as CollectiveTimeout
from gradmesh.errors import Error as Error
from gradmesh.errors import LayoutError as LayoutError
from gradmesh.errors import PeerFailure as PeerFailure
from gradmesh.errors import TraceError as TraceError
from gradmesh.layout import Layout as Layout
from gradmesh.layout import Mesh as Mesh
from gradmesh.layout.job import process_count as process_count
from gradmesh.layout.job import process_index as process_index
