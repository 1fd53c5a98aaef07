"""Random nests of plain Python loops over elements, rows, columns and slices of changing length."""

import random

MATRICES, VECTORS, SCALARS = "abc", "xy", "st"
DTYPES = ("int64", "int64", "int32", "int8", "float64", "float64", "float32")


class Nest:
    """Counters stay within `1 <= i < n - 1`, so each has a neighbour on both sides.

    Floats are only added, and scaled by the small weights `w`, so rounding stays rounding.
    """

    def __init__(self, rng, n, is_exact):
        self.rng, self.n, self.is_exact = rng, n, is_exact
        self.counters, self.lines = [], []
        # Few arrays make dependences likely, and many leave trips independent.
        self.targets = rng.sample(MATRICES + VECTORS, rng.randint(1, 4))
        self.is_tangled = rng.random() < 0.4

    def line(self, text):
        self.lines.append("    " * (len(self.counters) + 1) + text)

    def index(self, is_plain=False):
        rng, n = self.rng, self.n
        if not self.counters or rng.random() < 0.08:
            return str(rng.randrange(-n, n))
        i = rng.choice([*self.counters, self.counters[-1]])
        usual = [i] * 6 + [f"{i} - 1", f"{i} + 1", f"{n - 1} - {i}"]
        odd = [f"-{i}", f"{i} - 2", f"order[{i}]", f"{i} // 2", f"({i} * 3) % {n}", "k"]
        return rng.choice(odd if rng.random() < 0.12 and not is_plain else usual)

    def extent(self):
        """Some slices that all have the same length."""
        rng, n = self.rng, self.n
        fixed = [[":", "::-1"], ["1:-1", ":-2", "2:"], [":3", "-3:"]]
        if not self.counters or rng.random() < 0.35:
            return rng.choice(fixed)
        i, j = rng.choice(self.counters), rng.choice(self.counters)
        return rng.choice(
            [
                [f":{i}", f":{i}", f"1:{i} + 1", f"{n} - {i}:"],
                [f":{i} + 1"],
                [f"{i}:", f"{i}:", f":{n} - {i}", f"{i} - 1:-1"],
                [f"{i} + 1:", f"{i}:-1"],
                [f"{j}:{i}", f"{j} + 1:{i} + 1"],
                [f"{i}:{i} + 2", f"{i} - 1:{i} + 1", ":2"],
                [f":order[{i}]"],
            ]
        )

    def part(self, names, extents):
        """Elements of one of some arrays, with an axis for each extent."""
        names = [x for x in names if len(extents) < 2 or x not in VECTORS] or MATRICES
        name, keys = self.rng.choice(names), [self.rng.choice(x) for x in extents]
        if name not in VECTORS and len(keys) < 2:
            keys.insert(self.rng.randint(0, len(keys)), self.index())
        while len(keys) < (1 if name in VECTORS else 2):
            keys.append(self.index())
        return f"{name}[{', '.join(keys)}]"

    def read(self, extents):
        others = [x for x in MATRICES + VECTORS if self.is_tangled or x not in self.targets]
        part = self.part(others or "w", extents)
        return f"np.flip({part})" if extents and self.rng.random() < 0.1 else part

    def value(self, extents, depth=0):
        rng, roll = self.rng, self.rng.random()
        if depth > 1 or roll < 0.3:
            plain = [self.read(extents)] * 6 + [self.read(extents[1:]), rng.choice(SCALARS)]
            return rng.choice(plain)
        if roll < 0.55 and len(extents) < 2:
            inner = [self.extent()]
            weights = self.part("w", inner)
            terms = f"{weights} * {self.value(extents + inner, 2)}"
            forms = [f"({weights} @ {self.read(inner + extents)})"]
            forms += [f"np.sum({terms}, axis=-1, dtype=w.dtype)"] * (not extents)
            forms += [f"np.sum({weights} * {self.read(extents + inner)}, axis=-1, dtype=w.dtype)"]
            return rng.choice(forms)
        x, y = (self.value(extents, depth + 1) for _ in "xy")
        forms = [f"({x} + {y})", f"({x} - {y})", f"np.maximum({x}, {y})"]
        return rng.choice([*forms, f"{self.part('w', extents)} * {x}"])

    def assign(self):
        rng = self.rng
        extents = [self.extent() for _ in range(rng.choice([0, 0, 1, 1, 1, 2]))]
        is_scalar = not extents and rng.random() < 0.3
        target = rng.choice(SCALARS) if is_scalar else self.part(self.targets, extents)
        value = self.value(extents)
        value = value if self.is_exact else f"{value} * 0.25"
        forms = ["{} = {}", "{} = {}", "{} += {}", "{} -= {}", "{0} = np.maximum({0}, {1})"]
        if self.counters and not is_scalar and rng.random() < 0.25:
            # A recurrence along the innermost loop.
            name, i, cut = rng.choice(MATRICES), self.counters[-1], rng.choice([":", "1:-1"])
            key = rng.choice(["{}, {}", "{1}, {0}"]).format
            target, before = (f"{name}[{key(x, cut)}]" for x in (i, f"{i} {rng.choice('+-')} 1"))
            forms, value = ["{} = {}"], f"{before} * w[{key(i, cut)}] + {self.value([[cut]], 2)}"
        self.line(rng.choice(forms).format(target, value))

    def loop(self):
        rng, n = self.rng, self.n
        i = "ijl"[len(self.counters)]
        ranges = [f"1, {n - 1}"] * 4 + [f"{n - 2}, 0, -1", f"1, {n - 1}, 2", "1, k"]
        for outer in self.counters:
            ranges += [
                f"1, {outer}",
                f"{outer}, {n - 1}",
                f"{outer} + 1, {n - 1}",
                f"{outer}, 0, -1",
            ]
        if searches := rng.random() < 0.1:
            self.line(f"{i} = {self.counters[-1] if self.counters else n - 2}")
            self.line(f"while {i} >= 1 and order[{i}] != k:")
        else:
            self.line(f"for {i} in range({rng.choice(ranges)}):")
        self.counters.append(i)
        self.statements(rng.choice([1, 1, 2, 3]))
        if searches:
            self.line(f"{i} -= 1")
        elif rng.random() < 0.06:
            self.line(f"if {self.test()}:")
            self.line("    break")
        self.counters.pop()

    def test(self):
        i, j = self.index(is_plain=True), self.index(is_plain=True)
        return self.rng.choice([f"{i} < {j}", f"{i} != {j}", f"w[{i}, {j}] > 0", f"({i}) % 3 == 0"])

    def branch(self):
        for header in [f"if {self.test()}:", "else:"][: self.rng.randint(1, 2)]:
            self.line(header)
            self.assign()
            self.lines[-1] = "    " + self.lines[-1]

    def product(self):
        """Rows of a matrix product, or of a triangle of one."""
        i, (out, x) = self.counters[-1], self.rng.sample(MATRICES, 2)
        cut = self.rng.choice([":", f"{i}:", f":{i} + 1", f"{i} + 1:"])
        left = self.rng.choice([f"w[{i}, :]", f"w[:, {i} - 1]"])
        right = self.rng.choice([f"{x}[:, {cut}]", f"{x}[{cut}, :].T"])
        self.line(f"{out}[{i}, {cut}] {self.rng.choice(['=', '+='])} {left} @ {right}")

    def statements(self, count):
        for _ in range(count):
            deepest = 3 if self.n < 20 else 2
            loops = [self.loop] * [12, 4, 2, 0][len(self.counters)] * (len(self.counters) < deepest)
            self.rng.choice(
                [*loops, *[self.assign] * 6, self.branch, *[self.product] * bool(self.counters)]
            )()


def loop_nest(seed, dtypes=DTYPES):
    """Lines that make `arguments` and define `f`, which writes to them."""
    rng = random.Random(seed)
    n = rng.choice([5, 8, 11, 18, 19, 37, 50])
    dtype = rng.choice(dtypes)
    nest = Nest(rng, n, is_exact="int" in dtype)
    nest.statements(rng.randint(1, 2))
    scale, weight = (40, 3) if nest.is_exact else (1, 0.5 / n)
    return [
        "rng = np.random.default_rng(0)",
        f"draw = lambda scale, *shape: (rng.normal(size=shape) * scale).astype('{dtype}')",
        f"arguments = [*draw({scale}, 3, {n}, {n}), *draw({scale}, 2, {n})]",
        f"arguments += [draw({weight}, {n}, {n})]",
        f"arguments += [rng.permutation({n}), np.array({rng.randint(1, n - 1)})]",
        "def f(a, b, c, x, y, w, order, k):",
        "    s, t = x[0], y[1]",
        *nest.lines,
        "    return s, t",
    ]
