"""NumPy's functions of a selection whose length only the compiled code finds."""

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm

VALUES = np.cos(np.arange(23.0) ** 2)
FUNCTIONS = {
    "median": lambda x: (np.median(x), np.nanmedian(x), np.median((9 * x).astype(int))),
    "quantile": lambda x: (np.quantile(x, [0.1, 1]), np.nanpercentile(x, 40, method="nearest")),
    "spread": lambda x: (np.std(x), np.ptp(x), np.max(x, initial=0.5), np.nanmax(x)),
    "weighted": lambda x: (np.average(x, weights=x * x), np.vdot(x, x), np.trapezoid(x)),
    "histogram": lambda x: np.histogram(x, 4, weights=x),
    "bincount": lambda x: np.bincount((3 * abs(x)).astype(int), minlength=4),
    "sets": lambda x: (*np.unique(x.round(1), True, True, True), np.setxor1d(x, VALUES[:5])),
    "order": lambda x: (np.lexsort((x, x > 0.5)), np.interp(0.4, np.sort(x), x)),
    "edited": lambda x: (np.delete(x, -1), np.insert(x, 1, 5), np.polyder(x), np.hanning(x.size)),
    "filtered": lambda x: (
        np.convolve(x, [1, 2, 3]),
        np.correlate(np.append(x, 2), [1, 3], "same"),
    ),
    "slopes": lambda x: (np.gradient(y := np.append(x, 3)), np.gradient(y * y, np.cumsum(y + 2))),
    "diagonal": lambda x: (np.trace(np.outer(x, x + 1), 1), np.diag(np.outer(x, VALUES[:3]))),
    "fitted": lambda x: (
        np.polyfit(np.append(x, 3), np.append(x * x, 1), 1),
        np.linalg.lstsq(np.column_stack([x, x * x]), x + 1),
    ),
    "joined": lambda x: (np.append(x, 1), np.extract(x > 0.5, x), np.outer(x, x[::-1])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_of_a_selection(name):
    function = FUNCTIONS[name]
    compiled = gm.compile(lambda x, least: function(x[x > least]))
    for least in (-2.0, 0.0, 0.99):
        assert_same(compiled(split(VALUES, 2), least), function(VALUES[least < VALUES]))


def test_an_empty_selection():
    assert np.isnan(gm.compile(lambda x: np.median(x[x > 2]))(VALUES))
    with pytest.raises(ValueError, match="at least one"):
        gm.compile(lambda x: np.quantile(x[x > 2], 0.5))(VALUES)
