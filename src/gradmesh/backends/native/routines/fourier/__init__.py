"""Fourier transforms, generated for each length."""
