"""How the time to compile grows with a program: ten times the size may take 15 times as long.

python benchmarks/compile_time.py
"""

import os
import time

import numpy as np
from turns import show

import gradmesh as gm


def loop_state(count):
    def run(arrays):
        def body(state):
            return state[0] + 1, [y * 0.5 + 1 for y in state[1]]

        return gm.while_loop(lambda state: state[0] < 3, body, (0, arrays))

    return run, [np.ones(8 + k % 5) for k in range(count)]


def loop_state_gradient(count):
    def loss(arrays):
        def body(state, _):
            return [gm.sin(y) * y for y in state], None

        return sum(gm.sum(y) for y in gm.scan(body, arrays, length=3)[0])

    return gm.grad(loss), [np.ones(8 + k % 5) for k in range(count)]


def nested_branches(depth):
    def nest(x, level):
        if not level:
            return gm.sin(x)
        return gm.cond(x[0] > -level, lambda x: nest(gm.sin(x) * x, level - 1), lambda x: x * 2, x)

    return gm.grad(lambda x: gm.sum(nest(x, depth))), np.ones(8)


def nested_loops(depth):
    def nest(x, level):
        if not level:
            return gm.sin(x)
        return gm.scan(lambda x, _: (nest(gm.sin(x) * x, level - 1), None), x, length=1)[0]

    return gm.grad(lambda x: gm.sum(nest(x, depth))), np.ones(8)


PROGRAMS = {loop_state: 60, loop_state_gradient: 30, nested_branches: 5, nested_loops: 3}


def seconds(program, size):
    function, argument = program(size)
    start = time.process_time()
    gm.compile(function)(argument)
    return time.process_time() - start


def main():
    os.environ["GRADMESH_CACHE_DIR"] = ""
    columns = {"Small": {}, "Ten times": {}, "Ratio": {}}
    for program, size in PROGRAMS.items():
        rounds = [(seconds(program, size), seconds(program, 10 * size)) for _ in range(3)]
        small, large = map(min, zip(*rounds, strict=True))
        for column, figure in zip(columns.values(), (small, large, large / small), strict=True):
            column[f"{program.__name__.replace('_', ' ')}, {size}"] = figure
    show("First call, seconds", columns)


if __name__ == "__main__":
    main()
