"""Dtypes and data, between PyTorch and gradmesh."""

from typing import Any

import numpy as np
import torch

import gradmesh as gm
from gradmesh.api.dtypes import SUPPORTED
from gradmesh.ir import DType

TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in SUPPORTED}
_OWN_DTYPES = {theirs: own for own, theirs in TORCH_DTYPES.items()}


def own_dtype(dtype: Any) -> DType:
    if dtype not in _OWN_DTYPES:
        raise TypeError(f"gradmesh has no dtype for {dtype}; convert the module, as with .float()")
    return _OWN_DTYPES[dtype]


def to_array(tensor: Any) -> gm.Array:
    """A copy of a tensor's values."""
    dtype = own_dtype(tensor.dtype)
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    # NumPy knows no bfloat16, so its bits pass as integers.
    bits = dense.view(torch.int16) if dense.dtype == torch.bfloat16 else dense
    return gm.array(bits.numpy().view(dtype), order="C")


def to_tensor(x: Any) -> Any:
    """A copy of a whole array. In a job, every process calls this."""
    if isinstance(x, gm.Array):
        x = gm.relayout(x, gm.Layout([], x.layout.mesh))
    host = np.array(x, order="C")
    if host.dtype == gm.bfloat16:
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)
