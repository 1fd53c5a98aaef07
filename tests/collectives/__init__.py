"""A package, so that benchmarks/collectives.py does not hide it on the import path."""
