"""NumPy-style programs on a mesh of devices, compiled, with gradients through any loop."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from gradmesh.api import testing as testing
from gradmesh.api import tree as tree
from gradmesh.api.array import Array as Array
from gradmesh.api.collectives.namespace import *
from gradmesh.api.compiling.namespace import *
from gradmesh.api.differentiation.namespace import *
from gradmesh.api.sharding.namespace import *
from gradmesh.api.standard import fft as fft
from gradmesh.api.standard import linalg as linalg
from gradmesh.api.standard.datatypes import __array_api_version__ as __array_api_version__
from gradmesh.api.standard.datatypes import __array_namespace_info__ as __array_namespace_info__
from gradmesh.api.standard.namespace import *
from gradmesh.errors import CheckpointError as CheckpointError
from gradmesh.errors import CollectiveMismatch as CollectiveMismatch
from gradmesh.errors import CollectiveTimeout as CollectiveTimeout
from gradmesh.errors import Error as Error
from gradmesh.errors import LayoutError as LayoutError
from gradmesh.errors import PeerFailure as PeerFailure
from gradmesh.errors import SpoiledArray as SpoiledArray
from gradmesh.errors import TraceError as TraceError
from gradmesh.layout import Layout as Layout
from gradmesh.layout import Mesh as Mesh
from gradmesh.runtime import processes as _processes

if _typing.TYPE_CHECKING:
    from gradmesh import data as data
    from gradmesh.storage import load as load
    from gradmesh.storage import save as save
else:
    # Files and datasets would add a sixth to the time of the import.
    _ON_FIRST_USE = {"data": "data", "load": "storage", "save": "storage"}

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'gradmesh' has no attribute {name!r}")
        module = _importlib.import_module(f"gradmesh.{_ON_FIRST_USE[name]}")
        return module if name == "data" else getattr(module, name)

    def __dir__():
        return sorted({*globals(), *_ON_FIRST_USE})


__version__ = "0.1.0"

# So that `import gradmesh.linalg` works, as it does for NumPy.
for _module in (fft, linalg, random, testing, tree):  # noqa: F405
    _sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

# At import, so that a process that ends early is missed by the others at once.
_processes.join()
