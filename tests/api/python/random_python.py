"""Random functions in plain Python, as text. They take `(m, u, v, n, t)`: a 4 x 5 matrix, two
vectors of 5, an integer and a float."""

import random

PRELUDE = """
import math
import numpy as np

RATE = 0.75


class Box:
    scale = 0.5

    def __init__(self, level, row):
        self.level, self.row = level, row

    @property
    def half(self):
        return self.level * self.scale

    def bump(self, x):
        if x > self.level:
            self.level = np.sin(x)
        else:
            self.row[1] += 0.25


def first_above(row, limit):
    for position, x in enumerate(row):
        if x > limit:
            return position
    return -1


def clamp(x, low, high):
    if x < low:
        return low
    elif x > high:
        return high
    return x


def rising(row, limit):
    for position, x in enumerate(row):
        if x > limit:
            limit = x
            yield position


def inverse(k):
    try:
        return 1 / k
    except ZeroDivisionError:
        return 0.5


def smooth(row):
    row[1:-1] = 0.5 * (row[:-2] + row[2:])
"""
FLOATS, INTEGERS, VECTORS = ["x", "y", "t"], ["k", "n"], ["u", "v", "w"]


class Writer:
    def __init__(self, seed, renames):
        self.random = random.Random(seed)
        # Whether names may come to refer to other arrays, which tracing may refuse.
        self.renames = renames
        self.counters, self.loops, self.names = [], 0, 0
        self.left = 14

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def integer(self, depth=2):
        simple = [*INTEGERS, *self.counters * 2, str(self.random.randrange(5))]
        if not depth:
            return self.pick(*simple)
        inner = lambda: self.integer(depth - 1)  # noqa: E731
        return self.pick(
            *simple,
            lambda: f"({inner()} {self.pick('+', '-', '*')} {inner()})",
            lambda: f"{self.pick('min', 'max')}({inner()}, {inner()})",
            lambda: f"({inner()} // 2)",
            lambda: f"first_above({self.vector(0)}, {self.number(0)})",
            lambda: f"({inner()} if {self.test(0)} else {inner()})",
        )

    def index(self, length):
        return f"{self.integer(1)} % {length}"

    def number(self, depth=2):
        simple = [*FLOATS, "box.level", "box.half", "RATE", "table['a']", "pair[0]", "cells[1]"]
        simple.append(f"{self.random.uniform(-1, 1):.3f}")
        if not depth:
            return self.pick(*simple)
        inner = lambda: self.number(depth - 1)  # noqa: E731
        return self.pick(
            lambda: self.pick(*simple),
            lambda: f"{self.pick(*VECTORS)}[{self.index(5)}]",
            lambda: f"m[{self.index(4)}, {self.index(5)}]",
            lambda: f"np.sin({inner()} {self.pick('+', '-', '*')} {inner()})",
            lambda: f"np.cos({inner()} + {self.integer(1)})",
            lambda: f"np.tanh({self.vector(1)}.sum())",
            lambda: f"np.tanh({self.pick(*VECTORS)}[: {self.index(6)}].sum())",
            lambda: f"clamp({inner()}, -0.4321, 0.5678)",
            lambda: f"inverse({self.index(3)})",
            lambda: self.pick("log[-1]", f"log[{self.integer(1)} % len(log)]", "rows[-1][1][2]"),
            lambda: f"np.tanh(sum([0.5] + [z for z in {self.vector(0)} if z > 0.123]))",
            lambda: f"({inner()} if {self.test(1)} else {inner()})",
            lambda: f"np.sin(sum(u[j] * j for j in range({self.index(6)}) if j != 2))",
        )

    def vector(self, depth=2):
        simple = [*VECTORS, "box.row", "top"]
        if not depth:
            return self.pick(*simple)
        return self.pick(
            lambda: self.pick(*simple),
            lambda: f"m[{self.index(4)}]",
            lambda: f"{self.pick(*simple)}[::-1]",
            lambda: self.fresh(depth),
        )

    def fresh(self, depth=2):
        other = self.pick(lambda: self.vector(depth - 1), lambda: self.number(depth - 1))
        return f"np.sin({self.vector(depth - 1)} {self.pick('+', '*')} {other} + 0.3)"

    def test(self, depth=2):
        # No two numbers are compared that rounding alone could tell apart.
        simple = [
            lambda: f"{self.number(min(depth, 1))} > {self.random.uniform(-0.6, 0.6):.5f}",
            lambda: f"{self.integer(min(depth, 1))} % 3 == 1",
            lambda: f"0 < {self.integer(0)} <= 3",
            lambda: self.pick("len(log) % 2", "mode == 'slow'", "mode in ('fast', 'idle')"),
        ]
        if not depth:
            return self.pick(*simple)
        inner = lambda: self.test(depth - 1)  # noqa: E731
        return self.pick(
            *simple,
            lambda: f"({inner()} {self.pick('and', 'or')} {inner()})",
            lambda: f"(not {inner()})",
        )

    def simple(self):
        a, b = self.random.sample(VECTORS, 2)
        choices = [
            lambda: f"{self.pick(*FLOATS)} = {self.number()}",
            lambda: f"{self.pick(*FLOATS)} += 0.1 * {self.number()}",
            lambda: f"k = ({self.integer()} + 1) % 7",
            "x, y = y, x",
            lambda: f"{a}[{self.index(5)}] {self.pick('=', '-=')} {self.number()}",
            lambda: f"m[{self.index(4)}][{self.index(5)}] = {self.number()}",
            lambda: f"m[{self.index(4)}] = {self.fresh()}",
            lambda: f"{a} *= {self.fresh()}",
            lambda: f"top[: {self.index(5)}] += 0.125",
            lambda: f"smooth({self.vector(1)})",
            lambda: f"box.level = {self.number()}",
            lambda: f"box.bump({self.number()} + 0.01)",
            lambda: f"table['a'] = {self.number()}",
            lambda: f"cells[{self.pick(0, 1)}] = {self.number()}",
            lambda: f"pair = ({self.number()}, pair[0])",
            lambda: f"count({self.number()})",
            lambda: f"cells[{self.index(2)}] += 0.1 * {self.number()}",
            lambda: f"log.append({self.number()})",
            lambda: f"log += [{self.number(1)}, 0.5]",
            lambda: f"log[-1] = {self.number(1)}",
            lambda: f"y = log.pop({self.pick('', 0)}) if len(log) > 1 else x",
            lambda: f"rows.append(({self.integer(1)}, {self.fresh(1)}))",
            lambda: f"mode = {self.pick('slow', 'fast', 'idle')!r}",
            lambda: f"maybe = {self.pick('None', self.number, self.number)}",
            lambda: f"x = {self.number(1)} if maybe is None else maybe",
            lambda: f"assert {self.number(1)} < 1e6, f'{{x}} is large'",
        ]
        if self.renames:
            choices += [
                f"{a}, {b} = {b}, {a}",
                f"{a}, {b} = {b}, {a}",
                f"{a} = {b}",
                lambda: f"{a} = {self.fresh()}",
                lambda: f"{a} = {self.fresh()}",
                lambda: f"{a} = {self.pick(*VECTORS)} if {self.test(0)} else {b}",
                lambda: f"{a} = {self.vector(1)}",
                f"box.row, {a} = {a}, box.row",
            ]
        return [self.pick(*choices)]

    def block(self, depth):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            self.left -= 1
            is_compound = depth and self.left > 0 and self.random.random() < 0.55
            kinds = [self.branch, self.branch, self.counted, self.counted, self.conditional]
            lines += self.random.choice(kinds)(depth - 1) if is_compound else self.simple()
        return [f"    {line}" for line in lines]

    def jump(self):
        jumps = ["break", "continue"] * (2 if self.loops else 0)
        return self.pick(*jumps, lambda: f"return {self.result()}")

    def arm(self, depth):
        return self.block(depth) + ([f"    {self.jump()}"] if self.random.random() < 0.3 else [])

    def branch(self, depth):
        lines = [f"if {self.test()}:", *self.arm(depth)]
        if self.random.random() < 0.2:
            lines += [f"elif {self.test()}:", *self.arm(depth)]
        return lines + (["else:", *self.arm(depth)] if self.random.random() < 0.5 else [])

    def body(self, counter, depth):
        self.counters.append(counter)
        self.loops += 1
        lines = self.block(depth)
        self.loops -= 1
        self.counters.pop()
        return lines + (["else:", *self.arm(0)] if self.random.random() < 0.25 else [])

    def counted(self, depth):
        self.names += 1
        i = f"i{self.names}"
        head, *start = self.pick(
            lambda: [f"for {i} in range({self.pick(0, 2, 4, 5)}):"],
            lambda: [f"for {i} in range({self.index(6)}):"],
            lambda: [f"for {i} in range({self.index(6)}, -1, -2):"],
            lambda: [f"for {i} in reversed(range(1, {self.index(6)})):"],
            lambda: [f"for {i}, row in enumerate(m):", "    row[0] = np.sin(row[1] + x)"],
            lambda: [f"for {i}, y in zip(range(9), {self.pick(*VECTORS)}):"],
            lambda: [f"for {i} in (3, 1):"],
            lambda: [f"for {i} in rising({self.fresh(1)}, -0.87654):"],
        )
        return [head, *start, *self.body(i, depth)]

    def conditional(self, depth):
        self.names += 1
        i = f"i{self.names}"
        head, *start = self.pick(
            lambda: [f"while {i} < 4 and {self.test(1)}:"],
            lambda: [f"while {i} < {self.index(5)}:"],
            lambda: ["while True:", f"    if {i} > {self.index(4)}:", "        break"],
        )
        return [f"{i} = 0", head, *start, f"    {i} += 1", *self.body(i, depth)]

    def result(self):
        number = f"{self.number(1)} + x + 2 * y + w[1] + total + sum(log)"
        return f"{number}, (k, mode, log, rows), {self.fresh(1)}"

    def function(self):
        start = [
            "def function(m, u, v, n, t):",
            "    x, y, k, total = 0.25, u[0], 1, 0.0",
            "    w, top = np.zeros_like(u), m[0]",
            "    box, table = Box(0.1, v * 2), {'a': t}",
            "    cells, pair = [0.5, v[1]], (0.0, 1.0)",
            "    maybe, mode, log, rows = None, 'idle', [0.5], [(0, u + 1)]",
            "    def count(step):",
            "        nonlocal total",
            "        total += step",
        ]
        body = [line for _ in range(3) for line in self.block(3)]
        return "\n".join([PRELUDE, *start, *body, f"    return {self.result()}", ""])
