"""Types, programs, the primitive record, and the builder that rules emit into."""

from gradmesh.ir.builder import Builder, bind, current_builder, evaluate, trace
from gradmesh.ir.primitive import Factors, Primitive, Site, Split, Tangent
from gradmesh.ir.program import Constant, Equation, Program, Value, Var, literal
from gradmesh.ir.types import BOOL, INDEX, ArrayType, DType, NDArray, Shape

__all__ = [
    "BOOL",
    "INDEX",
    "ArrayType",
    "Builder",
    "Constant",
    "DType",
    "Equation",
    "Factors",
    "NDArray",
    "Primitive",
    "Program",
    "Shape",
    "Site",
    "Split",
    "Tangent",
    "Value",
    "Var",
    "bind",
    "current_builder",
    "evaluate",
    "literal",
    "trace",
]
