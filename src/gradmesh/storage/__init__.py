"""Checkpoints: trees of arrays and JSON values, in folders of safetensors files."""

from gradmesh.storage.loading import load
from gradmesh.storage.saving import save
from gradmesh.storage.weights import save_safetensors

__all__ = ["load", "save", "save_safetensors"]
