"""NumPy's own objects, for `import gradmesh as np`: constants, abstract types, text and files."""

from types import SimpleNamespace

from numpy import (
    False_,
    True_,
    array2string,
    array_repr,
    array_str,
    base_repr,
    binary_repr,
    complexfloating,
    dtype,
    e,
    einsum_path,
    errstate,
    euler_gamma,
    exceptions,
    floating,
    format_float_positional,
    format_float_scientific,
    fromfile,
    fromstring,
    generic,
    genfromtxt,
    get_printoptions,
    geterr,
    index_exp,
    inexact,
    inf,
    integer,
    issubdtype,
    iterable,
    loadtxt,
    min_scalar_type,
    nan,
    ndenumerate,
    ndindex,
    newaxis,
    number,
    pi,
    printoptions,
    promote_types,
    s_,
    savetxt,
    savez,
    savez_compressed,
    set_printoptions,
    seterr,
    signedinteger,
    unsignedinteger,
)  # fmt: skip

from gradmesh.api.numpy.shapes import sliding_window_view

__all__ = [
    "False_", "True_", "array2string", "array_repr", "array_str", "base_repr", "binary_repr",
    "complexfloating", "dtype", "e", "einsum_path", "errstate", "euler_gamma", "exceptions",
    "floating", "format_float_positional", "format_float_scientific", "fromfile", "fromstring",
    "generic", "genfromtxt", "get_printoptions", "geterr", "index_exp", "inexact", "inf", "integer",
    "issubdtype", "iterable", "lib", "loadtxt", "min_scalar_type", "nan", "ndenumerate", "ndindex",
    "newaxis", "number", "pi", "printoptions", "promote_types", "s_", "savetxt", "savez",
    "savez_compressed", "set_printoptions", "seterr", "signedinteger", "unsignedinteger",
]  # fmt: skip

lib = SimpleNamespace(stride_tricks=SimpleNamespace(sliding_window_view=sliding_window_view))
