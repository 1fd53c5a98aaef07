"""Choosing what a loop or branch puts on its tape, and what the backward pass computes again.

    the backward pass reads sin(x), cos(x) and x > 0   ->   tape x, and compute all three from it

The choice is a minimum cut, by bytes, between what cannot be recomputed and what the backward
pass reads. Of equal cuts, the one nearest the backward pass recomputes least.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence

from gradmesh.ir import Equation, Primitive, Value, Values, Var

Graph = dict[Hashable, dict[Hashable, float]]


def is_repeatable(op: Primitive) -> bool:
    return op.cheap or op.reads_table


def choose_residuals(
    equations: Sequence[Equation], needed: Values, available: Collection[Value]
) -> tuple[list[Value], list[Equation]]:
    """The values to save, and the equations that remake the needed ones from those."""
    producers: dict[Value, Equation] = {}
    free = set(available)
    for equation in equations:
        if is_repeatable(equation.op):
            producers.update(dict.fromkeys(equation.results, equation))
            if all(value in free or not isinstance(value, Var) for value in equation.operands):
                free.update(equation.results)

    # Edges run from the backward pass to the sources. Each value is an edge of its own size.
    graph: Graph = defaultdict(dict)
    values: list[Value] = []
    stack: list[tuple[Hashable, Value]] = [("backward", value) for value in needed]
    while stack:
        reader, value = stack.pop()
        if value in free or not isinstance(value, Var):
            continue
        graph[reader][value] = math.inf
        if value not in graph:
            values.append(value)
            graph[value][value, "made"] = value.type.nbytes + 1
            if value in producers:
                stack += [((value, "made"), operand) for operand in producers[value].operands]
            else:
                graph[value, "made"]["forward"] = math.inf
    reached = _saturate(graph, "backward", "forward")
    cut = {value for value in values if value in reached and (value, "made") not in reached}

    wanted, recomputed = set(needed), []
    for equation in reversed(equations):
        if any(r in wanted and r not in cut and r not in available for r in equation.results):
            recomputed.append(equation)
            wanted.update(equation.operands)
    return [value for value in values if value in cut and value in wanted], recomputed[::-1]


def _saturate(graph: Graph, source: Hashable, sink: Hashable) -> Collection[Hashable]:
    """Push the maximum flow by shortest paths (Edmonds and Karp); return the source's side."""
    while True:
        parents, queue = {source: source}, deque([source])
        while queue and sink not in parents:
            node = queue.popleft()
            for neighbour, capacity in graph[node].items():
                if capacity and neighbour not in parents:
                    parents[neighbour] = node
                    queue.append(neighbour)
        if sink not in parents:
            return parents
        path, node = [], sink
        while node != source:
            path.append((parents[node], node))
            node = parents[node]
        flow = min(graph[start][end] for start, end in path)
        for start, end in path:
            graph[start][end] -= flow
            graph[end][start] = graph[end].get(start, 0) + flow
