"""Every primitive's examples give NumPy's results through XLA."""

import itertools

import numpy as np
import pytest
from backends.xla.meshes import mesh
from helpers import assert_same
from primitives.test_records import EXAMPLES, applying, expected, random_layouts

import gradmesh as gm

RECORDS = {
    record.__name__: list(examples)
    for record, examples in itertools.groupby(EXAMPLES, lambda example: type(example[0]))
}


def check(examples, grid, seed):
    """The examples share one program, since XLA takes long to start on one."""
    rng = np.random.default_rng(seed)
    operands = [list(map(gm.relayout, xs, random_layouts(xs, grid, rng))) for _, xs in examples]

    def run(operands, anchor):
        return [applying(op)(*own) for (op, _), own in zip(examples, operands, strict=True)], anchor

    results, _ = gm.compile(run)(operands, gm.relayout(0, gm.Layout([], grid)))
    for (op, arrays), got in zip(examples, results, strict=True):
        assert {x.layout.mesh for x in got} == {grid}
        try:
            assert_same(got, expected(op, arrays))
        except AssertionError as error:
            error.add_note(f"in {op.name} {op} of {[(x.dtype, x.shape) for x in arrays]}")
            raise


@pytest.mark.parametrize("record", RECORDS)
def test_on_one_device(record):
    check(RECORDS[record], mesh(a=1), 0)


@pytest.mark.parametrize("record", RECORDS)
def test_on_uneven_shards(record):
    examples = RECORDS[record]
    check(examples[::8] if record == "Elementwise" else examples, mesh(a=2, b=3), 1)
