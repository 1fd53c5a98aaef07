"""NumPy's universal functions, called on gradmesh's arrays."""

from gradmesh.api.numpy.ufuncs import array_ufunc as apply_ufunc

__all__ = ["apply_ufunc"]
