"""Factorisations and solves: generated for small matrices, and otherwise by LAPACK."""
