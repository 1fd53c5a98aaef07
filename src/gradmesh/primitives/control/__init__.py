"""Loops, branches, calls and tapes."""
