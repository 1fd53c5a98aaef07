"""Derivatives, and the control flow that they pass through."""
