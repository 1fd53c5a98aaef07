"""Random programs of views and writes, which run on NumPy's arrays and on gradmesh's.

A program is a list of statements, each a line of Python over the list `x` of all arrays so far.
`k` is a pair of integers that compiled code knows only when it runs.
"""

import math

import numpy as np

import gradmesh as gm

K = (1, -1)


def run(statements, x, k=K):
    x = list(x)
    xp = gm if isinstance(x[0], gm.Array) else np
    for statement in statements:
        exec(statement, {"x": x, "k": k, "xp": xp, "np": np})
    return x


def _entry(rng, length):
    roll = rng.random()
    if roll < 0.3 and length > 1:
        return str(rng.choice([*range(-length, length), "k[0]", "k[1]", "k[0]", "k[1]"]))
    if roll < 0.5:
        return ":"
    start, stop = sorted(rng.integers(0, length + 1, 2))
    step = rng.choice([1, 1, 1, 2, 3, -1, -2])
    stop += stop == start and rng.random() < 0.9
    return f"{start}:{stop}:{step}" if step > 0 else f"{stop}:{start or ''}:{step}"


def _key(rng, shape):
    entries = [_entry(rng, length) for length in shape]
    count = rng.integers(len(shape) + 1)
    roll = rng.random()
    entries = (
        entries[:count] if roll < 0.3 else ["...", *entries[count:]] if roll < 0.5 else entries
    )
    if rng.random() < 0.15 and len(shape) < 4:
        entries.insert(rng.integers(len(entries) + 1), "None")
    return ", ".join(entries) or "..."


def _other_shape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0] or [1])))
        size //= shape[-1]
    return (*shape, size)


def _view(rng, x):
    n = rng.integers(len(x))
    a, name = x[n], f"x[{n}]"
    choices = [
        *[f"{name}[{_key(rng, a.shape)}]"] * 6,
        *[f"{name}.reshape({_other_shape(rng, a.size)})"] * 3,
        f"{name}.T",
        f"{name}.ravel()",
        f"{name}.flatten()",
        f"{name}.copy()",
        f"{name}.real",
        f"{name} * 0.5",
        f"{name}.T + xp.sin({name}).T",
        f"xp.where({name}.real > 0, {name}, x[{rng.integers(len(x))}])",
        f"xp.array({name})",
        f"xp.ones_like({name})",
        f"{name}.copy('F')",
        f"xp.squeeze({name})",
        f"xp.asarray({name})",
    ]
    if a.dtype.kind == "c":
        choices += [f"{name}.imag", f"{name}.real"]
    if a.ndim:
        axis = rng.integers(a.ndim)
        choices += [
            f"xp.flip({name}, axis={axis})",
            f"xp.moveaxis({name}, {axis}, 0)",
            f"xp.expand_dims({name}, axis={axis})",
            f"list({name})[-1]",
            f"xp.broadcast_to({name}, {(2, *a.shape)})[1]",
            f"{name}[np.array([0, -1])]",
            f"{name}[..., [0, -1]]",
            f"{name}[xp.asarray(k[0])]",
            f"{name}.sum({axis})",
            f"xp.concat([{name}, {name}], axis={axis})",
        ]
    if a.ndim > 1:
        choices += [f"{name}.mT", f"xp.linalg.diagonal({name})"]
    return f"x.append({rng.choice(choices)})"


def _write(rng, x):
    n, m = rng.integers(len(x), size=2)
    a, name, other = x[n], f"x[{n}]", f"xp.sin(x[{m}].real.sum() + {rng.random():.2f})"
    target = f"{name}[{_key(rng, a.shape)}]"
    choices = [
        f"{target} = {other}",
        f"{target} += {other}",
        f"{target} *= xp.cos({target}.real)",
        f"{name} += {other}",
        f"{name} *= xp.cos({name}.real + 1)",
        f"{name}[{name}.real > 0.3] = {other}",
    ]
    if a.ndim:
        choices += [
            f"{name}[1:] = {name}[:-1]",
            f"{name}[:] += xp.flip({name})",
            f"{name}[np.array([-1, 0])] = {other}",
            f"for row in {name}: row *= {other}",
            f"{name}[k[0]][...] = {other}",
        ]
    return str(rng.choice(choices))


def start(rng, dtype=float):
    shape = [(6,), (4, 6), (5, 3), (2, 3, 4), (7, 2, 2)][rng.integers(5)]
    values = rng.normal(size=(math.prod(shape), 2)) @ [1, 1j]
    return (values if dtype is complex else values.real).reshape(shape).copy()


def generate(rng, first, length):
    """Statements that NumPy runs without an error, from one array."""
    statements = []
    while len(statements) < length:
        x = run(statements, [first.copy()])
        statement = (_view if rng.random() < 0.6 else _write)(rng, x)
        try:
            run([statement], x)
        except IndexError, ValueError, TypeError:
            continue
        statements.append(statement)
    return statements


def probes(x):
    """Writes whose effects show which of these NumPy arrays share which elements."""
    return [f"x[{n}] += {2.0**-n}" for n, a in enumerate(x) if np.isscalar(a) or a.flags.writeable]
