"""Classes, libraries' containers and Python's numbers behave under `compile` as they do outside."""

import collections
import collections.abc
import dataclasses
import pathlib

import numpy as np
import pytest
from api.python.agree import agrees, assert_close

import gradmesh as gm

X = np.array([1.0, -2, 3])


def stays_current(function, *changes):
    compiled = gm.compile(function)
    for change in (lambda: None, *changes):
        change()
        assert_close(compiled(X), function(X))


def test_what_classes_give_is_current_also_through_super():
    class Base:
        scale = 2

        @property
        def shift(self):
            return self.scale + 1

    class Derived(Base):
        def __call__(self, x):
            return x * self.scale + 10 * super().shift + 100 * super().scale

    model = Derived()
    holders = Base, Derived, model
    stays_current(
        model, *(lambda x=x, n=n: setattr(x, "scale", n) for n, x in enumerate(holders, 5))
    )


def test_a_descriptor_of_the_users_own_is_traced():
    class Positive:
        def __get__(self, holder, cls):
            return holder.stored

        def __set__(self, holder, value):
            holder.stored = value if value > 0 else -value

    class Model:
        gain, stored = Positive(), 1.0

    def step(model, x):
        model.gain -= x.sum()
        return x * model.gain

    compiled, first, second = gm.compile(step), Model(), Model()
    for scale in (3, 1, -2):
        assert_close(compiled(first, scale * X), step(second, scale * X))
    assert first.stored == second.stored == 7


def test_libraries_containers_and_polynomials_are_current():
    own, chain = collections.UserDict(k=2.0), collections.ChainMap({"k": 1.0})
    line, zeros = np.polynomial.Polynomial([1.0, 2]), [0.0] * 40
    stays_current(
        lambda x: np.copysign(x, np.array(zeros)[0]) * own["k"] + chain["k"] + line(2.0),
        lambda: own.update(k=3.0),
        lambda: chain.update(k=9.0),
        lambda: line.coef.fill(5),
        lambda: zeros.__setitem__(0, -0.0),
    )


def test_traced_values_have_the_types_that_they_stand_for():
    def kinds(*values):
        sized = collections.abc.Sized | str
        return [(type(x).__name__, hasattr(x, "shape"), isinstance(x, sized)) for x in values]

    agrees(kinds, (X, X[0], 2.5, 3))


def test_powers_of_integers_may_be_fractions():
    def series(x):
        total = 0
        for i in range(9):
            total += x * 2 ** (i - 3) + i * (-1) ** (i - 4)
        return total

    agrees(series, (X,))
    agrees(lambda x: [(-1) ** int(own) for own in x], (X,))
    with pytest.raises(ValueError, match="a float as its base"):
        gm.compile(lambda x: 10 ** int(x[1]))(X)


def test_integers_beyond_64_bits_work_or_name_the_way_out():
    assert gm.compile(lambda n: (n + 2**70) % 11)(5) == (5 + 2**70) % 11
    left = gm.compile(lambda seed: seed % 7)
    assert [left(seed) for seed in (2**70, 2**63, 3)] == [2, 1, 3]
    with pytest.raises(gm.TraceError, match=r"np\.uint64"):
        gm.compile(lambda x: int(x[0]) & (2**64 - 1))(X)


def test_python_floats_round_by_their_exact_values():
    rounded = gm.compile(lambda x: round(x, 2))
    for x in (*(np.arange(-995, 3000, 10) / 1000).tolist(), 0.125, 0.375, 1e300, -np.inf):
        assert rounded(x) == round(x, 2)


def test_methods_of_python_numbers():
    agrees(
        lambda n, x: (n.bit_length(), n.bit_count(), x.is_integer()),
        *[(0, 2.0), (-5, 2.5), (2**62 - 1, np.inf), (-(2**63), -3.0)],
    )


def test_tuples_compare_by_their_first_difference():
    def best(x):
        found = (np.inf, 0)
        for i in range(len(x)):
            found = min(found, (x[i], -i))
        return found, (x[0], x[1]) <= (x[0], x[1]), (x[0],) > (x[0], 1)

    agrees(best, (np.array([2.0, 1, 5, 1, 3]),))


def test_a_product_with_a_matrix_object_is_refused():
    with pytest.warns(PendingDeprecationWarning):
        matrix = np.asmatrix(np.eye(3))
    with pytest.raises(gm.TraceError, match=r"np\.matrix"):
        gm.compile(lambda x: x * matrix)(X)


def test_slices_and_paths_are_static_arguments():
    pick = gm.compile(lambda x, key: x[key])
    for key in (slice(1, None), slice(2), ...):
        assert_close(pick(X, key), X[key])
    assert gm.compile(lambda x, path: x * len(path.name))(1.0, pathlib.Path("a/bc")) == 2


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    later: np.ndarray = dataclasses.field(init=False)
    gain = 1.0

    def __post_init__(self):
        self.width, self.doubled = len(self.weight), 2 * self.weight


def test_a_derivative_keeps_a_dataclass_settings_and_drops_what_may_be_stale():
    layer = Layer(X)
    layer.gain = 5.0
    slope = gm.grad(lambda own: own.weight.sum() * own.gain * own.width)(layer)
    assert slope.weight.tolist() == [15] * 3 and not hasattr(slope, "doubled")
    slope.width = 0
    assert gm.tree.map(np.add, layer, slope).width == 3


def test_a_dataclass_argument_brings_the_attributes_that_are_no_fields():
    def step(layer):
        layer.later = getattr(layer, "later", 0) + layer.doubled * layer.gain
        return (layer.weight**2).sum() * layer.width

    compiled, first, second = gm.compile(step), Layer(X), Layer(X)
    for gain in (1.0, 4.0):
        first.gain = second.gain = gain
        assert_close([compiled(first), first.later], [step(second), second.later])
    assert_close(gm.grad(lambda x: compiled(Layer(x)))(X), 6 * X)
