"""Types, programs, the primitive record, and the builder that rules emit into."""

from gradmesh.ir.builder import Builder, bind, building, current_builder, is_eager, trace
from gradmesh.ir.primitive import (
    Batched,
    Contribution,
    Example,
    Factors,
    Lane,
    Primitive,
    Site,
    Split,
    Tangent,
    Tangents,
)
from gradmesh.ir.program import Equation, Program
from gradmesh.ir.replay import Environment, evaluate, rewrite, unchanged
from gradmesh.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    ArrayType,
    DType,
    NDArray,
    Shape,
    is_inexact,
)
from gradmesh.ir.values import Constant, Literal, Value, Values, Var, literal
