"""Optimisers that update parameters in place, clipping, and schedules for the learning rate."""

from gradmesh.optimizers.clipping import clip_by_global_norm, global_norm
from gradmesh.optimizers.rules import Optimizer, adamw, sgd
from gradmesh.optimizers.schedules import cosine, exponential, linear

__all__ = [
    "Optimizer", "adamw", "clip_by_global_norm", "cosine", "exponential", "global_norm", "linear",
    "sgd",
]  # fmt: skip
