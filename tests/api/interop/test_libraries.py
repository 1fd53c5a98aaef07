"""SciPy and scikit-learn give for sharded arrays what they give for NumPy's."""

import json
import os
import subprocess
import sys

import pytest
from api.interop import libraries
from helpers import TESTS


@pytest.fixture(scope="module")
def outcomes():
    paths = os.pathsep.join([str(TESTS), *sys.path])
    environment = os.environ | {"SCIPY_ARRAY_API": "1", "PYTHONPATH": paths}
    return json.loads(
        subprocess.check_output([sys.executable, libraries.__file__], env=environment)
    )


@pytest.mark.parametrize("name", libraries.CALLS)
def test_agrees_with_numpy_input(name, outcomes):
    assert outcomes[name] == "same", outcomes[name]
