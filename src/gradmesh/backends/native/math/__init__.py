"""Scalar operations as vector instructions."""
