"""Compiling functions, and calling them."""
