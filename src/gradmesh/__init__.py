"""NumPy-style programs on a mesh of devices, compiled, with gradients through any loop."""

import sys as _sys

lazy from numpy import ma as ma, polynomial as polynomial, typing as typing

from gradmesh.api import (
    methods as _methods,  # noqa: F401
    random as random,
    testing as testing,
    tree as tree,
)
from gradmesh.api.array import Array as Array
from gradmesh.api.autodiff.custom_derivatives import (
    checkpoint as checkpoint,
    custom_jvp as custom_jvp,
    custom_vjp as custom_vjp,
)
from gradmesh.api.autodiff.fixed_point import fixed_point as fixed_point
from gradmesh.api.autodiff.gradients import (
    grad as grad,
    jvp as jvp,
    stop_gradient as stop_gradient,
    value_and_grad as value_and_grad,
    vjp as vjp,
)
from gradmesh.api.autodiff.jacobians import hessian as hessian, jacobian as jacobian
from gradmesh.api.autodiff.vmap import vmap as vmap
from gradmesh.api.check_finite import check_finite as check_finite
from gradmesh.api.collectives.communicator import Communicator as Communicator
from gradmesh.api.collectives.per_device import per_device as per_device
from gradmesh.api.collectives.run import run as run
from gradmesh.api.compile.asynchronous import asynchronous as asynchronous, wait as wait
from gradmesh.api.compile.callback import callback as callback
from gradmesh.api.compile.compiled import compile as compile
from gradmesh.api.control.branches import cond as cond, switch as switch
from gradmesh.api.control.loops import scan as scan, while_loop as while_loop
from gradmesh.api.numpy.bits import *
from gradmesh.api.numpy.calculus import *
from gradmesh.api.numpy.convolution import *
from gradmesh.api.numpy.creation import *
from gradmesh.api.numpy.diagonals import *
from gradmesh.api.numpy.grids import *
from gradmesh.api.numpy.histograms import *
from gradmesh.api.numpy.joining import *
from gradmesh.api.numpy.mapping import *
from gradmesh.api.numpy.moments import *
from gradmesh.api.numpy.nans import *
from gradmesh.api.numpy.numbers import *
from gradmesh.api.numpy.padding import *
from gradmesh.api.numpy.polynomials import *
from gradmesh.api.numpy.products import *
from gradmesh.api.numpy.quantiles import *
from gradmesh.api.numpy.queries import *
from gradmesh.api.numpy.ranges import *
from gradmesh.api.numpy.reductions import *
from gradmesh.api.numpy.scalar_types import *
from gradmesh.api.numpy.selection import *
from gradmesh.api.numpy.sets import *
from gradmesh.api.numpy.shapes import *
from gradmesh.api.numpy.sorting import *
from gradmesh.api.numpy.unchanged import *
from gradmesh.api.numpy.universal import *
from gradmesh.api.scientific import fft as fft, linalg as linalg, special as special
from gradmesh.api.scientific.implicit import linear_solve as linear_solve
from gradmesh.api.scientific.special import (
    digamma as digamma,
    erfc as erfc,
    erfcinv as erfcinv,
    erfcx as erfcx,
    erfinv as erfinv,
    gammaln as gammaln,
    i0 as i0,
    i0e as i0e,
    i1 as i1,
    i1e as i1e,
    j0 as j0,
    j1 as j1,
    k0 as k0,
    k1 as k1,
    lgamma as lgamma,
    polygamma as polygamma,
    y0 as y0,
    y1 as y1,
)
from gradmesh.api.sharding.defaults import (
    default_layout as default_layout,
    default_mesh as default_mesh,
)
from gradmesh.api.sharding.pack import pack as pack, unpack as unpack
from gradmesh.api.sharding.relayout import relayout as relayout
from gradmesh.api.sharding.sparse import SparseArray as SparseArray
from gradmesh.api.standard.datatypes import *
from gradmesh.api.standard.datatypes import (
    __array_api_version__ as __array_api_version__,
    __array_namespace_info__ as __array_namespace_info__,
)
from gradmesh.api.standard.dlpack import *
from gradmesh.api.standard.elementary import erf as erf, sigmoid as sigmoid
from gradmesh.api.standard.indexing import (
    add_at as add_at,
    dynamic_slice as dynamic_slice,
    dynamic_update_slice as dynamic_update_slice,
)
from gradmesh.api.standard.statistics import *
from gradmesh.backends.plan_cache import stats as stats
from gradmesh.errors import (
    CheckpointError as CheckpointError,
    CollectiveMismatch as CollectiveMismatch,
    CollectiveTimeout as CollectiveTimeout,
    Error as Error,
    LayoutError as LayoutError,
    PeerFailure as PeerFailure,
    SpoiledArray as SpoiledArray,
    TraceError as TraceError,
)
from gradmesh.layout import Layout as Layout, Mesh as Mesh
from gradmesh.layout.job import process_count as process_count, process_index as process_index
from gradmesh.runtime import processes as _processes

# Files and datasets would add a sixth to the time of the import.
lazy from gradmesh import data as data, nn as nn, optimizers as optimizers
lazy from gradmesh.interop import from_torch as from_torch
lazy from gradmesh.storage import load as load, save as save, save_safetensors as save_safetensors

__version__ = "0.1.0"

# So that `import gradmesh.linalg` works, as it does for NumPy.
for _module in (fft, linalg, random, special, testing, tree):
    _sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

_processes.prepare()
