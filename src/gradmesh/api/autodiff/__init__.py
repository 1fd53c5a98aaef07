"""Derivatives, and `vmap`."""
