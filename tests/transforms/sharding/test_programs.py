"""Random programs on random layouts agree with NumPy. `GRADMESH_PROGRAMS` sets their number."""

import math
import os
import random

import numpy as np
import pytest
from helpers import assert_same, layouts, passes_in_job

import gradmesh as gm

COUNT = int(os.environ.get("GRADMESH_PROGRAMS", 25))
MESHES = [{"a": 2}, {"a": 3}, {"a": 2, "b": 3}]
LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 7, 8, 13]


class Draw(random.Random):
    """A program is its seed: NumPy and gradmesh make the same draws, since their shapes agree."""

    def __init__(self, seed, xp, mesh):
        super().__init__(seed)
        self.xp, self.mesh = xp, mesh

    def placed(self, x):
        layout = self.choice([*layouts(x.ndim, self.mesh)])
        specs = [s[:: self.choice([1, -1])] if isinstance(s, tuple) else s for s in layout.specs]
        return gm.relayout(x, gm.Layout(specs, self.mesh)) if self.xp is gm else x

    def array(self, shape, low=-4, high=5, dtype=float):
        """Small whole numbers, so that no order of summation changes a comparison."""
        values = np.random.default_rng(self.getrandbits(32)).integers(low, high, shape)
        return self.placed(values.astype(dtype))

    def axis(self, x):
        return self.randrange(x.ndim)

    def key(self, x):
        def span(n):
            low, high = self.randint(0, n // 2), self.randint(n - n // 2, n)
            step = self.choice([1, 1, 1, 2, 3])
            return self.choice([slice(None), slice(low, high, step), slice(high, None, -step)])

        return tuple(map(span, x.shape))


def resized(x, axis, length):
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


def elementwise(d, xp, x):
    shape = [d.choice([n, n, 1]) for n in x.shape[d.axis(x) :]]
    return d.choice([xp.add, xp.subtract, xp.multiply, xp.maximum])(x, d.array(shape))


def select(d, xp, x):
    return xp.where(d.array(x.shape) > 0, x, -x + 1)


def reduce(d, xp, x):
    axes = tuple(d.sample(range(x.ndim), d.randint(1, x.ndim)))
    function = d.choice([xp.sum, xp.sum, xp.max, xp.min]) if x.size else xp.sum
    total = function(x, axis=axes, keepdims=True)
    return d.choice([lambda: total, lambda: x - total, lambda: total + 10])()


def search(d, xp, x):
    function, axis = d.choice([xp.argmax, xp.argmin]), d.axis(x)
    return x + function(x, axis=axis, keepdims=True) if x.shape[axis] else x


def product(d, xp, x):
    return x @ d.array((x.shape[-1], d.choice(LENGTHS)))


def gram(d, xp, x):
    return xp.tensordot(x, x, axes=([0], [0])) % 11 if x.ndim == 2 else x


def transpose(d, xp, x):
    return xp.permute_dims(x, tuple(d.sample(range(x.ndim), x.ndim)))


def reshape(d, xp, x):
    shape = []
    for _ in range(d.randrange(3)):
        left = x.size // math.prod(shape)
        shape.append(d.choice([n for n in range(1, 14) if left % n == 0]))
    return xp.reshape(x, (*shape, x.size // math.prod(shape)))


def crop(d, xp, x):
    return x[d.key(x)]


def pad(d, xp, x):
    return xp.pad(x, [(d.randrange(3), d.randrange(3)) for _ in x.shape])


def roll(d, xp, x):
    return x + xp.roll(x, d.randint(-9, 9), axis=d.axis(x))


def join(d, xp, x):
    axis = d.axis(x)
    return xp.concat([d.array(resized(x, axis, d.choice(LENGTHS))), x], axis=axis)


def order(d, xp, x):
    return d.choice([xp.sort, xp.cumulative_sum, xp.flip])(x, axis=d.axis(x))


def take(d, xp, x):
    axis, count = d.axis(x), d.choice(LENGTHS)
    if not x.shape[axis]:
        return x
    if d.random() < 0.5:
        return xp.take(x, d.array([count], -x.shape[axis], x.shape[axis], int), axis=axis)
    return xp.take_along_axis(x, d.array(resized(x, axis, count), 0, x.shape[axis], int), axis=axis)


def assign(d, xp, x):
    x, key = x.copy(), d.key(x)
    x[key] = d.array(x[key].shape)
    return x


def add_at(d, xp, x):
    count = d.choice(LENGTHS) if len(x) else 0
    indices, updates = d.array([count], 0, max(1, len(x)), int), d.array(resized(x, 0, count))
    if xp is gm:
        return gm.add_at(x, indices, updates)
    np.add.at(x := x.copy(), indices, updates)
    return x


def loop(d, xp, x):
    axis, other = d.axis(x), d.array(x.shape)

    def body(y):
        return (xp.roll(y, 1, axis=axis) * other + xp.sum(y, axis=axis, keepdims=True)) % 7

    return gm.scan(lambda y, _: (body(y), None), x, length=2)[0] if xp is gm else body(body(x))


def relayout(d, xp, x):
    return d.placed(x)


STEPS = [
    *(elementwise, select, reduce, search, product, gram, transpose, reshape, crop),
    *(pad, roll, join, order, take, assign, add_at, loop, relayout),
]


def program(seed, xp, mesh, x):
    d, results = Draw(seed, xp, mesh), []
    for step in d.choices(STEPS, k=6):
        x = step(d, xp, x)
        # Only some are kept, since a value with one reader is planned differently.
        results += [x] * (d.random() < 0.3)
    return [*results, x]


def check_programs(dims, count):
    mesh = gm.Mesh(dims)
    for seed in range(1000 * mesh.size, 1000 * mesh.size + count):
        shape = random.Random(seed).choices(LENGTHS, k=1 + seed % 3)
        host, x = (Draw(-seed, xp, mesh).array(shape) for xp in (np, gm))
        expected = program(seed, np, mesh, host)
        try:
            assert_same(program(seed, gm, mesh, x), expected)
            assert_same(gm.compile(lambda x: program(seed, gm, mesh, x))(x), expected)
        except Exception as error:
            error.add_note(f"in program {seed} on {mesh}")
            raise


@pytest.mark.parametrize("dims", MESHES, ids=str)
def test_on_threads(dims):
    check_programs(dims, COUNT)


def check_across_processes():
    for dims in MESHES[::2]:
        check_programs(dims, COUNT // 2)


def test_on_two_processes():
    """Only here is eager code partitioned: within one process it runs on whole arrays."""
    passes_in_job(check_across_processes)
