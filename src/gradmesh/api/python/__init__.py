"""Plain Python under `compile`: its source is rewritten to call the functions in `hooks`."""
