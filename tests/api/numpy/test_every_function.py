"""The table of calls against NumPy: eager, compiled on random layouts, and differentiated.

Eager calls are spelled both ways. Compiled ones use NumPy's name, which leads to gradmesh's.
"""

import inspect
import zlib

import numpy as np
import pytest
import scipy.stats
from calls import CALLS, DRAWS, EAGER_ONLY, NUMPY, call, host_inputs, used_inputs
from helpers import LEFT_TO_NUMPY, assert_same, layouts

import gradmesh as gm
from gradmesh.api import dispatch
from gradmesh.api.numpy import queries, scalar_types

MESH = gm.Mesh({"a": 2, "b": 3})
HOSTS = host_inputs(1000, "float64", order=5)
OWN = dispatch.registered("numpy")
# Their values are not defined, or only up to signs and order.
UNDEFINED = ("empty", "empty_like", "linalg.eig", "linalg.eigvals")
RANDOM = {f"random.{name}" for name in DRAWS}
# They are constant but for steps, which are too close together for differences.
STEPPED = {"nextafter", "spacing", "isin", "searchsorted", "digitize"}
# Their derivatives hold a quantile fixed, and not the key. `test_distributions` checks them.
STEPPED |= {f"random.{x}" for x in ("beta", "chisquare", "dirichlet", "gamma", "loggamma", "t")}
# gradmesh sorts these, and NumPy leaves the order open.
SORTED = {"unique_values"}


def placed_at_random(name, hosts):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return {k: gm.relayout(x, rng.choice(list(layouts(x.ndim, MESH)))) for k, x in hosts.items()}


def expected(name, hosts):
    found = call(name, gm if name in UNDEFINED or name in RANDOM else NUMPY, hosts)
    return np.sort(found) if name in SORTED else found


def spelling(name):
    """NumPy's namespace, if a call there comes to gradmesh."""
    chapter, _, short = name.rpartition(".")
    theirs = getattr(getattr(np, chapter, None) if chapter else np, short, None)
    dispatches = isinstance(theirs, np.ufunc | type(np.sum)) and dispatch.lookup(theirs)
    return np if dispatches else gm


def test_the_table_has_every_function():
    covered = {id(OWN[name]) for name in CALLS if name in OWN}
    missing = {name for name, own in OWN.items() if id(own) not in covered}
    from_host = {"frombuffer", "fromiter", "broadcast_shapes", "fix"}
    assert missing == {*queries.__all__, *scalar_types.__all__, *from_host}
    functions = [name for name in OWN if not isinstance(getattr(np, name, type), type)]
    assert len(functions) >= 300
    for module in (gm.linalg, gm.fft):
        chapter = module.__name__.rpartition(".")[2]
        names = [x for x in module.__all__ if x.islower()]
        covered = {x for x in names if f"{chapter}.{x}" in CALLS or hasattr(gm, x)}
        assert covered == set(names)
    assert set(DRAWS) == set(gm.random.__all__) - {"fold_in", "key", "split"}
    special = {x for x in gm.special.__all__ if f"special.{x}" not in CALLS and x not in CALLS}
    assert special == {"gammaln", "jn", "psi"}, "only other names of functions are left out"


@pytest.mark.parametrize("name", sorted(RANDOM))
def test_draws_are_distributed_as_numpys(name):
    hosts = used_inputs(name, host_inputs(16_000, "float64", order=5))
    ours, theirs = np.asarray(call(name, gm, hosts)), call(name, NUMPY, hosts)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    # Neighbours may depend on each other.
    assert scipy.stats.ks_2samp(ours.flat[::5] * 1.0, theirs.flat[::5] * 1.0).pvalue > 1e-3


def test_signatures_are_numpys():
    wrong = []
    for name, own in OWN.items():
        theirs = getattr(np, name, None)
        if (
            not inspect.isfunction(own)
            or hasattr(own, "nin")
            or isinstance(theirs, np.ufunc | type)
        ):
            continue
        ours = inspect.signature(own).parameters
        for place, given in enumerate(inspect.signature(theirs).parameters.values()):
            by_name = given.kind in (given.POSITIONAL_OR_KEYWORD, given.KEYWORD_ONLY)
            if by_name and (
                given.name not in ours or ours[given.name].kind == given.POSITIONAL_ONLY
            ):
                wrong.append(f"{name} lacks {given.name}=")
            elif given.kind == given.POSITIONAL_OR_KEYWORD and (
                list(ours).index(given.name) != place or ours[given.name].kind != given.kind
            ):
                wrong.append(f"{name} has {given.name} in another place")
    # The array API names the bounds in those places min and max, and NumPy takes those too.
    assert wrong == [f"clip has {name} in another place" for name in ("a_min", "a_max")]


@pytest.mark.parametrize("name", sorted(CALLS))
def test_eager(name):
    hosts = used_inputs(name, HOSTS)
    wanted = expected(name, hosts)
    assert_same(call(name, spelling(name), placed_at_random(name, hosts)), wanted, 1e-9)
    whole = {key: gm.asarray(x) for key, x in hosts.items()}
    found = call(name, gm, whole)
    assert_same(found, wanted, 1e-9)
    for ours, theirs in zip(gm.tree.leaves(found), gm.tree.leaves(wanted), strict=True):
        for key, x in hosts.items():
            is_view = np.shares_memory(theirs, x) and name != "dynamic_slice"
            assert gm.may_share_memory(ours, whole[key]) == is_view
        if np.ndim(theirs) and name != "broadcast_arrays":
            assert ours.flags.writeable == theirs.flags.writeable


@pytest.mark.parametrize("order", "CF")
def test_results_have_numpys_order(order):
    """That decides whether `ravel` and `reshape` give views."""
    wrong = set()
    for name in (name for name in CALLS if name in OWN or name.startswith("fft.")):
        hosts = {key: x.copy(order) for key, x in used_inputs(name, HOSTS).items()}
        found = call(name, gm, gm.tree.map(gm.asarray, hosts))
        pairs = zip(gm.tree.leaves(found), gm.tree.leaves(expected(name, hosts)), strict=True)
        if any(np.ndim(y) > 1 and x.flags["C"] != y.flags["C"] for x, y in pairs):
            wrong.add(name)
    # NumPy's are parts of larger arrays.
    assert wrong == {"histogram2d", "histogramdd", "unravel_index"}


@pytest.mark.parametrize("name", sorted(set(CALLS) - EAGER_ONLY))
def test_compiled_on_a_random_layout(name, run_by_numpy):
    hosts = used_inputs(name, HOSTS)
    found = gm.compile(lambda own: call(name, spelling(name), own))(placed_at_random(name, hosts))
    assert_same(found, expected(name, hosts), tolerance=1e-9)
    assert run_by_numpy <= LEFT_TO_NUMPY


@pytest.mark.parametrize("name", sorted(set(CALLS) - {*STEPPED, *UNDEFINED}))
def test_derivatives(name):
    fixed = {key: gm.asarray(x) for key, x in used_inputs(name, HOSTS).items()}
    if "s" in fixed:
        fixed["s"] = fixed["s"] + gm.linspace(-0.3, 0.3, len(fixed["s"]))
    varied = {key: x for key, x in fixed.items() if x.dtype.kind in "fc"}
    gm.testing.check_gradients(
        lambda own: call(name, spelling(name), fixed | own), varied, step=1e-7, tolerance=1e-4
    )
