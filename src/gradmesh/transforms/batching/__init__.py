"""The pass behind `vmap`."""
