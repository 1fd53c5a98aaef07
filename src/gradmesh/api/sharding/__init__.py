"""Placing arrays on meshes, and seeing where they are."""
