"""Functions from places other than a file, and those with no source at all."""

import subprocess
import sys
import types

import numpy as np
import pytest
from api.python.agree import assert_close, compilations

import gradmesh as gm

X = np.arange(3.0)
SCRIPT = """
import gradmesh as gm
RATE = 2
def grow(x):
    while x < 100:
        x = x * RATE
    return x

compiled = gm.compile(grow)
first = compiled(1.0)
RATE = 3
print(first, compiled(1.0))
"""


def run(text):
    namespace = {"np": np, "__name__": "typed"}
    exec(text, namespace)
    return namespace


@pytest.mark.parametrize("options", [["-c", SCRIPT], ["-"], ["-i"]], ids=["-c", "stdin", "REPL"])
def test_scripts_without_a_file_name(options, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    with path.open() as stdin:
        done = subprocess.run([sys.executable, *options], stdin=stdin, capture_output=True)
    assert done.stdout.split() == [b"128.0", b"243.0"], done.stderr


@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_what_it_reads_is_current():
    own = run(
        "RATE, w, table = 2.0, np.ones(3), {'a': [1.0]}\n"
        "class Model:\n"
        "    shift = 1\n"
        "    def __neg__(self): return self.shift + OFFSET\n"
        "OFFSET, model = 0, Model()\n"
        "def helper(x, extra=np.zeros(3)): return x * RATE + extra\n"
        "def f(x): return helper(x) * w + table['a'][0] + -model\n"
    )
    compiled = gm.compile(own["f"])
    changes = "RATE = 3; w[1] = 5; w = w * 2; table['a'][0] = 7; Model.shift = 4; OFFSET = 9"
    for change in ["pass", "pass", *changes.split("; "), "helper.__defaults__[0][0] = 8"]:
        exec(change, own)
        assert_close(compiled(X), own["f"](X))
    assert compilations(compiled) == 8


def test_what_it_assigns_reaches_the_caller():
    own = run("def step(model, x):\n    model.w = model.w + x\n    model.count += 1")
    model, compiled = types.SimpleNamespace(w=np.zeros(3), count=0), gm.compile(own["step"])
    for _ in range(3):
        compiled(model, X)
    assert_close([model.w, model.count], [3 * X, 3])


@pytest.mark.parametrize("call", ["np.random.rand()", "rng.random()", "time.time()"])
def test_it_cannot_freeze_a_draw_or_a_clock(call):
    own = run(f"import time\nrng = np.random.default_rng()\ndef f(x): return x + {call}")
    with pytest.raises(gm.TraceError, match="no source"):
        gm.compile(own["f"])(X)
