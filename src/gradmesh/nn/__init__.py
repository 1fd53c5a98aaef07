"""The parts of neural networks, as plain functions. Arguments mean what they do in PyTorch."""

from gradmesh.nn.activations import dropout, gelu, log_softmax, relu, silu, softplus
from gradmesh.nn.convolutions import conv, conv_transpose
from gradmesh.nn.losses import cross_entropy, one_hot
from gradmesh.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from gradmesh.nn.parameters import layouts, shard
from gradmesh.nn.pooling import avg_pool, max_pool
from gradmesh.nn.products import attention, linear

__all__ = [
    "attention", "avg_pool", "batch_norm", "conv", "conv_transpose", "cross_entropy", "dropout",
    "gelu", "group_norm", "layer_norm", "layouts", "linear", "log_softmax", "max_pool", "one_hot",
    "relu", "rms_norm", "shard", "silu", "softplus",
]  # fmt: skip
