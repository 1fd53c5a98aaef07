"""From one device's program to fused statements. Importing a module registers its rules."""

from gradmesh.backends.native.lower import control_flow, dot, transfers  # noqa: F401
