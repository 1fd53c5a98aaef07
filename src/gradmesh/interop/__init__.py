"""Models from other libraries. This package needs the extra `torch`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("gm.from_torch needs PyTorch: pip install 'gradmesh[torch]'")
    raise

from gradmesh.interop.model import Model, from_torch

__all__ = ["Model", "from_torch"]
