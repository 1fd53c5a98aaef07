"""Python's own errors in compiled code, and the `try` statements that catch them."""

import enum
import math

import numpy as np
import pytest
from api.python.agree import agrees, compilations

import gradmesh as gm

NUMBERS = [0.0, -1.0, 0.5, 2.0, -2.5, 800.0, math.inf, -math.inf, math.nan]
FUNCTIONS = "sqrt log log1p acos acosh atanh sin exp cosh gamma lgamma"


def outcome(function, *args):
    try:
        return float(function(*args))
    except (ArithmeticError, ValueError) as error:
        return type(error)


def assert_same_outcomes(function, calls):
    compiled = gm.compile(function)
    for call in calls:
        expected = outcome(function, *call)
        assert outcome(compiled, *call) == (
            expected if isinstance(expected, type) else pytest.approx(expected, nan_ok=True)
        ), call


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_math_raises_where_pythons_does(name):
    function = getattr(math, name)
    assert_same_outcomes(lambda x: function(x), [(x,) for x in NUMBERS])


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x / y, lambda x, y: x % y, lambda x, y: math.pow(x, y), lambda x, y: x**-y],
)
def test_python_numbers_do_not_divide_by_zero(function):
    assert_same_outcomes(function, [(0.0, 2.0), (1.5, 0.0), (0.0, -1.0), (-2.0, 3.0)])


def test_a_float_meets_a_large_integer():
    agrees(lambda x: x / math.factorial(25) * 10**25, (0.5,))


def test_numpys_numbers_do():
    assert gm.compile(lambda x: 1 / x[0])(np.zeros(1)) == math.inf
    with pytest.raises(ZeroDivisionError):
        gm.compile(lambda n: 7 // n)(0)
    with pytest.raises(ValueError, match=r"complex\(\)"):
        gm.compile(lambda x: x**0.5)(-1.0)


@pytest.mark.parametrize("bad", [None, (0, 0), (3, 17), (6, 36)])
def test_a_loop_that_fills_vectors_still_raises(bad):
    def roots(x):
        found = np.zeros(x.shape)
        for i in range(7):
            for j in range(37):
                found[i, j] = math.sqrt(x[i, j])
        return found

    x = np.arange(7 * 37.0).reshape(7, 37)
    if bad is None:
        agrees(roots, (x,))
    else:
        x[bad] = -1
        with pytest.raises(ValueError, match="math domain error"):
            gm.compile(roots)(x)


class Status(enum.Enum):
    FINE, FAILED = range(2)


def root(x):
    if x < -1:
        raise KeyError(x)
    return math.sqrt(x)


def catches(x):
    total, status, reason = 0.0, Status.FINE, "none"
    for i in range(5):
        try:
            x[i] += 0.5
            total += root(x[i])
            total += 1 / int(x[i]) + x[2 * i]
        except ValueError:
            continue
        except KeyError, ZeroDivisionError:
            status, reason = Status.FAILED, "key"
        except IndexError:
            reason = "index"
        else:
            total *= 2
        finally:
            x[0] *= 0.9
    return total, status is Status.FINE, reason


def solves(a):
    try:
        np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return "indefinite", a[0]
    return "definite", np.linalg.solve(a, a[0])


def first_negative(x):
    try:
        return np.where(x < 0)[0][0]
    except IndexError:
        return -1


def test_a_handler_runs_when_pythons_would():
    calls = [(np.array(x),) for x in ([3.0, -1, 2, 4, 5], [-3.0, 0, 2, -1, -1], [1.0] * 5)]
    assert compilations(agrees(catches, *calls)) == 1
    agrees(first_negative, *calls)
    agrees(solves, (np.eye(2),), (-np.eye(2),))


def test_a_handler_outside_a_traced_loop_is_named():
    def function(x):
        try:
            while x > 0.1:
                x = math.log(x - 1)
        except ValueError:
            return 0.0
        return x

    compiled = agrees(function, (2.0,))
    with pytest.raises(gm.TraceError, match="into the loop"):
        compiled(0.5)
