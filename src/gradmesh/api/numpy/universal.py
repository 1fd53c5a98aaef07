"""NumPy's universal functions, under each of their names."""

from gradmesh.api.numpy import arithmetic
from gradmesh.api.numpy.ufuncs import universal
from gradmesh.api.standard import elementary, elementwise

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "cbrt", "ceil", "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad",
    "degrees", "divide", "divmod", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "frexp", "gcd", "greater", "greater_equal", "heaviside",
    "hypot", "invert", "isfinite", "isinf", "isnan", "lcm", "ldexp", "left_shift", "less",
    "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "modf", "multiply",
    "negative", "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians",
    "reciprocal", "remainder", "right_shift", "rint", "sign", "signbit", "sin", "sinh", "spacing",
    "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip

abs = absolute = universal(elementwise.abs, 1)
bitwise_invert = invert = bitwise_not = universal(elementwise.bitwise_invert, 1)
ceil = universal(elementwise.ceil, 1)
conj = conjugate = universal(elementwise.conj, 1)
floor = universal(elementwise.floor, 1)
isnan = universal(elementwise.isnan, 1)
logical_not = universal(elementwise.logical_not, 1)
negative = universal(elementwise.negative, 1)
positive = universal(elementwise.positive, 1)
sign = universal(elementwise.sign, 1)
square = universal(elementwise.square, 1)
trunc = universal(elementwise.trunc, 1)

add = universal(elementwise.add, 2)
bitwise_and = universal(elementwise.bitwise_and, 2)
bitwise_left_shift = left_shift = universal(elementwise.bitwise_left_shift, 2)
bitwise_or = universal(elementwise.bitwise_or, 2)
bitwise_right_shift = right_shift = universal(elementwise.bitwise_right_shift, 2)
bitwise_xor = universal(elementwise.bitwise_xor, 2)
divide = true_divide = universal(elementwise.divide, 2)
equal = universal(elementwise.equal, 2)
floor_divide = universal(elementwise.floor_divide, 2)
greater = universal(elementwise.greater, 2)
greater_equal = universal(elementwise.greater_equal, 2)
less = universal(elementwise.less, 2)
less_equal = universal(elementwise.less_equal, 2)
logical_and = universal(elementwise.logical_and, 2)
logical_or = universal(elementwise.logical_or, 2)
logical_xor = universal(elementwise.logical_xor, 2)
maximum = universal(elementwise.maximum, 2)
minimum = universal(elementwise.minimum, 2)
multiply = universal(elementwise.multiply, 2)
nextafter = universal(elementwise.nextafter, 2)
not_equal = universal(elementwise.not_equal, 2)
pow = power = universal(elementwise.pow, 2)
remainder = mod = universal(elementwise.remainder, 2)
subtract = universal(elementwise.subtract, 2)

acos = arccos = universal(elementary.acos, 1)
acosh = arccosh = universal(elementary.acosh, 1)
asin = arcsin = universal(elementary.asin, 1)
asinh = arcsinh = universal(elementary.asinh, 1)
atan = arctan = universal(elementary.atan, 1)
atanh = arctanh = universal(elementary.atanh, 1)
cos = universal(elementary.cos, 1)
cosh = universal(elementary.cosh, 1)
exp = universal(elementary.exp, 1)
expm1 = universal(elementary.expm1, 1)
isfinite = universal(elementary.isfinite, 1)
isinf = universal(elementary.isinf, 1)
log = universal(elementary.log, 1)
log10 = universal(elementary.log10, 1)
log1p = universal(elementary.log1p, 1)
log2 = universal(elementary.log2, 1)
signbit = universal(elementary.signbit, 1)
sin = universal(elementary.sin, 1)
sinh = universal(elementary.sinh, 1)
sqrt = universal(elementary.sqrt, 1)
tan = universal(elementary.tan, 1)
tanh = universal(elementary.tanh, 1)

atan2 = arctan2 = universal(elementary.atan2, 2)
copysign = universal(elementary.copysign, 2)
hypot = universal(elementary.hypot, 2)
logaddexp = universal(elementary.logaddexp, 2)

bitwise_count = universal(arithmetic.bitwise_count, 1)
cbrt = universal(arithmetic.cbrt, 1)
deg2rad = radians = universal(arithmetic.deg2rad, 1)
exp2 = universal(arithmetic.exp2, 1)
fabs = universal(arithmetic.fabs, 1)
rad2deg = degrees = universal(arithmetic.rad2deg, 1)
reciprocal = universal(arithmetic.reciprocal, 1)
rint = universal(arithmetic.rint, 1)
spacing = universal(arithmetic.spacing, 1)

float_power = universal(arithmetic.float_power, 2)
fmax = universal(arithmetic.fmax, 2)
fmin = universal(arithmetic.fmin, 2)
fmod = universal(arithmetic.fmod, 2)
gcd = universal(arithmetic.gcd, 2)
heaviside = universal(arithmetic.heaviside, 2)
lcm = universal(arithmetic.lcm, 2)
ldexp = universal(arithmetic.ldexp, 2)
logaddexp2 = universal(arithmetic.logaddexp2, 2)

divmod = universal(arithmetic.divmod, 2, nout=2)
frexp = universal(arithmetic.frexp, 1, nout=2)
modf = universal(arithmetic.modf, 1, nout=2)
