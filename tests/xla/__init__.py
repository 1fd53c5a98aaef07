"""A package, so that benchmarks/xla.py does not hide it on the import path."""
