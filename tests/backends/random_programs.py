"""Random programs with views, writes and loops, as Python source."""

import math
import random

import numpy as np

import gradmesh as gm

# Tiny shapes, short last axes, lengths around a vector's, and arrays too large for a mailbox.
SHAPES = [
    [(1,), (2,), (4,), (7,), (1, 3), (2, 2), (3, 1), (4, 5), (2, 3, 4)],
    [(40, 2), (67, 3), (9, 2, 2), (1100, 10), (1030, 3, 4), (3100, 2)],
    [(17,), (130,), (1031,), (16, 16), (33, 17), (5, 70), (6, 9, 19)],
    [(9001,), (96, 96), (101, 75), (7, 1500), (12, 20, 33)],
]
# Large enough to be divided among eight cores, and for their sums to be long.
LARGE = [(100_008,), (250_001,), (35, 34, 33), (301, 333), (2051, 49), (3, 41_000), (41_001, 3)]
HALVES = ["float16", "bfloat16"]
DTYPES = [*["float64", "float32"] * 2, "int64", "int32", "int16", "int8", "uint8", *HALVES]
INDICES = np.array([0, 5, -1, 2, 5, 11, 3])


class Writer:
    """Writes one function's statements. Only the `own` variables may be written to.

    Floats pass only through continuous functions that keep them small, so rounding stays rounding.
    Halves pass only through operations that round in one way, so that their bits must agree.
    """

    def __init__(self, rng, shapes, own, dtype, names, depth=0):
        self.rng, self.shapes, self.own = rng, dict(shapes), list(own)
        self.dtype, self.names, self.depth = dtype, names, depth
        self.exact, self.is_half = "int" in dtype, dtype in HALVES
        self.lines = []

    def pick(self, among=None):
        """A variable with at least one axis, more often a recent one."""
        names = [name for name in among or self.shapes if self.shapes[name]]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.5 else names)

    def shape_of(self, expression):
        values = {name: gm.zeros(shape, dtype=self.dtype) for name, shape in self.shapes.items()}
        return eval(expression, {**namespace(1), **values, "i": gm.asarray(0)}).shape

    def fitting(self, shape):
        """An expression that broadcasts to a shape, out of the variables."""
        options = []
        for name, own in self.shapes.items():
            if own == shape:
                options += [name] * 3
                if shape:
                    axis, shift = self.rng.randrange(len(shape)), self.rng.choice([1, -1, 5])
                    options += [f"gm.roll({name}, {shift}, axis={axis})", f"{name}[::-1]"]
            elif math.prod(own) == math.prod(shape):
                options.append(f"gm.reshape({name}, {shape})")
            elif len(own) >= len(shape) and all(map(int.__ge__, own[::-1], shape[::-1])):
                lead = len(own) - len(shape)
                starts = [self.rng.randint(0, n - m) for n, m in zip(own[lead:], shape)]  # noqa: B905
                cuts = [f"{s}:{s + m}" for s, m in zip(starts, shape, strict=True)]
                key = [*(self.scalar_index(n) for n in own[:lead]), *cuts]
                options.append(f"{name}[{', '.join(key)}]")
            elif len(own) <= len(shape) and all(
                n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
            ):
                options.append(name)
            if len(own) == 2 and own[::-1] == shape:
                options += [f"{name}.T"] * 2
        return self.rng.choice([*options, *options, f"gm.max({self.pick()})", "2"])

    def scalar_index(self, length):
        return self.rng.choice([f"i % {length}", str(self.rng.randrange(-length, length))])

    def key(self, shape):
        entries = []
        for length in shape[: self.rng.randint(1, len(shape))]:
            start = self.rng.choice([0, 1, self.rng.randrange(length)]) % length
            stop = self.rng.choice([length, self.rng.randint(start + 1, length)])
            step = self.rng.choice([2, 3, -1, -2])
            options = [":", f"{start}:{stop}", f"{start}:{stop}", f"::{step}"]
            entries.append(self.rng.choice([*options, self.scalar_index(length)]))
        return ", ".join(entries)

    def combined(self, x, y):
        forms = ["({} + {})", "({} - {})", "gm.maximum({}, {})", "gm.where(i % 2 == 0, {}, {})"]
        if self.exact:
            narrowed = f"gm.astype(gm.astype({{}}, 'int64') * 77 + {{}} >> 2, '{self.dtype}')"
            forms += ["({} * {})", "gm.where({0} % 3 == 0, {0}, {1})", narrowed]
        elif self.is_half:
            forms += ["(gm.clip({}, -1, 1) * {})", "({} * 0.5 - {} * 0.25)"]
        else:
            forms += ["gm.sin({} * 0.5 + {})", "(gm.tanh({}) * {})", "({} * 0.5 - {} * 0.25)"]
        return self.rng.choice(forms).format(x, y)

    def arithmetic(self, x, shape):
        return self.combined(x, self.fitting(shape))

    def view(self, x, shape):
        axis, size = self.rng.randrange(len(shape)), math.prod(shape)
        order = tuple(self.rng.sample(range(len(shape)), len(shape)))
        rows = self.rng.choice([n for n in range(1, 13) if size % n == 0])
        other = f"gm.broadcast_to({self.combined(x, self.fitting(shape))}, {shape})"
        options = [
            f"{x}[{self.key(shape)}]",
            f"{x}[{self.key(shape)}]",
            f"{x}.copy()",
            f"gm.permute_dims({x}, {order})",
            f"gm.reshape({x}, {self.rng.choice([(rows, -1), (-1, rows), (-1,)])})",
            f"gm.take({x}, (indices + i) % {shape[axis]}, axis={axis})",
            f"place({x}, {self.rng.choice([None, axis, axis])})",
        ]
        growing = [
            f"gm.pad({x}, {self.rng.choice([1, (0, 2)])})",
            f"gm.concat([{x}, {other}], axis={axis})",
            f"gm.stack([{x}, {other}], axis={self.rng.choice([0, -1])})",
        ]
        return self.rng.choice(options + growing * (size < 15_000 and len(shape) < 4))

    def reduction(self, x, shape):
        axis = self.rng.randrange(len(shape))
        total = f"gm.sum({{}}, dtype='{self.dtype}', " if self.exact else "gm.mean({}, "
        call = self.rng.choice(
            [*[total] * 2 * (not self.is_half), "gm.max({}, ", "gm.min({}, "]
        ).format(x)
        reduced = f"{call}axis={self.rng.choice([axis, axis, None])}, keepdims="
        running = f"gm.cumulative_sum({x}, axis={axis}, dtype='{self.dtype}')"
        if self.is_half:
            running = f"gm.astype(gm.cumulative_sum({x} > 0, axis={axis}) % 7, '{self.dtype}')"
        elif self.rng.random() < 0.3:
            running = f"np.maximum.accumulate({x}, axis={axis})"
        return self.rng.choice(
            [
                f"{reduced}False)",
                f"{reduced}True)",
                f"{x} - {reduced}True)",
                f"{x} - {reduced}True)",
                running if self.exact or self.is_half else f"{running} / {shape[axis]}",
            ]
        )

    def stencil(self, x, shape):
        cuts = [[self.rng.choice([":-2", "1:-1", "2:"]) for _ in shape] for _ in range(3)]
        terms = " + ".join(f"gm.pad({x}, 1)[{', '.join(cut)}]" for cut in cuts)
        return f"({terms} - {x})" + " / 4" * (not self.exact)

    def product(self, x, shape):
        options = [f"{x}.mT @ {x}"] * (len(shape) > 1 and shape[-1] < 200)
        inner = [shape[-2]] if options else []
        for name, own in self.shapes.items():
            for text, sides in ((name, own), (f"{name}.T", own[::-1])):
                small = math.prod(shape[:-1]) * math.prod(sides[1:]) < 40_000
                if len(own) in (1, 2) and sides[0] == shape[-1] and small:
                    options.append(f"{x} @ {text}")
                    inner.append(shape[-1])
        if not options or self.is_half:
            return self.arithmetic(x, shape)
        chosen = self.rng.randrange(len(options))
        return options[chosen] if self.exact else f"gm.tanh({options[chosen]} / {inner[chosen]})"

    def assign(self):
        x = self.pick()
        makers = [self.arithmetic, self.view] * 2 + [self.reduction, self.stencil, self.product]
        expression, name = self.rng.choice(makers)(x, self.shapes[x]), next(self.names)
        self.lines.append(f"{name} = {expression}")
        self.shapes[name] = self.shape_of(expression)
        self.own.append(name)

    def write(self):
        x, roll = self.pick(self.own), self.rng.random()
        shape = self.shapes[x]
        if roll < 0.2:
            self.lines.append(f"{x} {self.rng.choice(['+=', '-='])} {self.fitting(shape)}")
        elif roll < 0.3 and not self.is_half:
            update = self.fitting((len(INDICES), *shape[1:]))
            self.lines.append(f"{x}[...] = gm.add_at({x}, (indices + i) % {shape[0]}, {update})")
        else:
            distinct = f"(gm.arange({min(3, shape[0])}) + i) % {shape[0]}"
            target = f"{x}[{distinct if roll < 0.4 else self.key(shape)}]"
            update = self.fitting(self.shape_of(target))
            self.lines.append(f"{target} {self.rng.choice(['=', '=', '+='])} {update}")

    def fan_out(self):
        """One value that several updates and reductions read, which fuse into one kernel."""
        x, shared = self.pick(), next(self.names)
        shape = self.shapes[x]
        self.lines.append(f"{shared} = {self.arithmetic(x, shape)}")
        self.shapes[shared] = shape
        for _ in range(self.rng.randint(2, 5)):
            term = self.arithmetic(shared, shape) if self.rng.random() < 0.5 else f"({shared} + 1)"
            targets = [name for name in self.own if self.shapes[name] == shape]
            if targets and self.rng.random() < 0.6:
                self.lines.append(f"{self.rng.choice(targets)} += {term}")
            else:
                expression, name = self.reduction(term, shape), next(self.names)
                self.lines.append(f"{name} = {expression}")
                self.shapes[name] = self.shape_of(expression)

    def function(self, header, state, extra=""):
        """Define a function that takes some variables, and returns others of the same shapes."""
        inner = Writer(self.rng, self.shapes, state, self.dtype, self.names, self.depth + 1)
        inner.statements(self.rng.randint(1, 4))
        results = []
        for x in state:
            alike = [name for name, shape in inner.shapes.items() if shape == self.shapes[x]]
            computed = inner.arithmetic(x, self.shapes[x])
            results.append(self.rng.choice([x, self.rng.choice(alike), computed, computed]))
        body = [*inner.lines, f"return {extra}({', '.join(results)},)"]
        self.lines += [*header, *(f"    {line}" for line in body)]
        return inner

    def control(self):
        state = list(dict.fromkeys(self.pick() for _ in range(self.rng.randint(1, 3))))
        name, listed = next(self.names), f"{', '.join(state)},"
        results = [next(self.names) for _ in state]
        targets, roll = f"{', '.join(results)},", self.rng.random()
        if roll < 0.35:
            header = [f"def {name}(state):", f"    i, ({listed}) = state"]
            self.function(header, state, "i + 1, ")
            test = f"lambda state: state[0] < i + {self.rng.randint(0, 3)}"
            self.lines.append(f"{targets} = gm.while_loop({test}, {name}, (i, ({listed})))[1]")
        elif roll < 0.7:
            inner = self.function([f"def {name}(state, i):", f"    {listed} = state"], state)
            y, stacked, trips = inner.pick(), next(self.names), self.rng.randint(1, 4)
            self.lines[-1] += f", {y}"
            call = f"gm.scan({name}, ({listed}), gm.arange({trips}), reverse={roll < 0.45})"
            self.lines.append(f"({targets}), {stacked} = {call}")
            if math.prod(inner.shapes[y]) < 15_000 and len(inner.shapes[y]) < 4:
                self.shapes[stacked] = (trips, *inner.shapes[y])
        else:
            for side in "ab":
                self.function([f"def {name}{side}({listed}):"], state)
            self.lines.append(f"{targets} = gm.cond(i % 2 == 0, {name}a, {name}b, {listed})")
        self.shapes.update({new: self.shapes[old] for new, old in zip(results, state, strict=True)})
        self.own += results

    def statements(self, count):
        for _ in range(count):
            kinds = [self.assign] * 5 + [self.write] * 3 + [self.control] * (2 - self.depth)
            kinds += [self.fan_out]
            self.rng.choice(kinds)()


def namespace(devices):
    """What a program's text may refer to. On one device, arrays have no layout."""
    mesh = gm.Mesh({"d": devices})

    def place(x, axis):
        specs = [] if axis is None else [None] * axis + ["d"]
        return gm.relayout(x, gm.Layout(specs, mesh)) if devices > 1 else gm.asarray(x).copy()

    return {"gm": gm, "np": np, "place": place, "indices": INDICES}


def near_vectors(rng):
    """Shapes whose last length is within two of a multiple of a vector's."""
    lengths = [
        rng.choice([4, 8, 16, 32, 64]) * rng.randint(1, 5) + rng.randint(-2, 2) for _ in "ab"
    ]
    return [(*rng.choice([(), (2,), (3,), (11,), (5, 7)]), length) for length in lengths]


def random_program(seed):
    """Lines that make the arrays `a`, `b` and `c`, and define `f(a, b, i)`, which captures `c`."""
    rng = random.Random(seed)
    family = rng.choices([*SHAPES, near_vectors(rng), LARGE], [3, 2, 2, 2, 5, 1])[0]
    dtype = rng.choice(DTYPES)
    first = rng.choice(family)
    shapes = {"a": first, "b": rng.choice([first, first[::-1]]), "c": rng.choice([first, *family])}
    scale, through = (50, "int64") if "int" in dtype else (1, "float64")
    lines = ["rng = np.random.default_rng(0)"]
    for name, shape in shapes.items():
        axis = rng.choice([None, 0, 0, len(shape) - 1])
        values = f"(rng.normal(size={shape}) * {scale}).astype('{through}').astype('{dtype}')"
        lines.append(f"{name} = place({values}, {axis})")
    writer = Writer(rng, shapes, shapes, dtype, (f"v{number}" for number in range(10_000)))
    writer.statements(rng.randint(2, 6 if family is LARGE else 10))
    names = list(writer.shapes)
    results = dict.fromkeys([names[-1], *rng.sample(names, rng.randint(0, min(6, len(names))))])
    body = ["global c", *writer.lines, "return [", *(f"    {x}," for x in results), "]"]
    return [*lines, "def f(a, b, i):", *(f"    {line}" for line in body)]
