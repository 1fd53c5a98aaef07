"""Recurrent layers as loops, so that compiling them takes as long for any length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gradmesh as gm
from gradmesh import Array, nn
from gradmesh.interop.aten.table import define

type State = tuple[Array, ...]
# From the input's and the hidden state's shares of the gates, and the state, to the next state.
type Cell = Callable[[Array, Array, State], State]


def _lstm(from_input: Array, from_hidden: Array, state: State) -> State:
    admit, keep, new, emit = gm.split(from_input + from_hidden, 4, -1)
    memory = gm.sigmoid(keep) * state[1] + gm.sigmoid(admit) * gm.tanh(new)
    return gm.sigmoid(emit) * gm.tanh(memory), memory


def _gru(from_input: Array, from_hidden: Array, state: State) -> State:
    given, own = gm.split(from_input, 3, -1), gm.split(from_hidden, 3, -1)
    reset, keep = (gm.sigmoid(given[gate] + own[gate]) for gate in (0, 1))
    new = gm.tanh(given[2] + reset * own[2])
    return (new + keep * (state[0] - new),)


def _sweep(cell: Cell, x: Array, state: State, weights: Sequence[Array], has_bias: bool) -> Any:
    """One layer in one direction: the last state, and every step's output."""
    input_bias, hidden_bias = weights[2:4] if has_bias else (None, None)

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        hidden, *rest = cell(from_input, nn.linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            hidden = nn.linear(hidden, weights[-1])
        return (hidden, *rest), hidden

    return gm.scan(step, state, nn.linear(x, weights[0], input_bias))


def _layers(
    cell: Cell, keys: Callable[[], Array], x: Array, first: Any, weights: list[Array], *options: Any
) -> Any:
    has_bias, depth, dropout, is_training, is_bidirectional, is_batch_first = options
    first = first if isinstance(first, list) else [first]
    directions = (1, -1) if is_bidirectional else (1,)
    count = len(weights) // (depth * len(directions))
    x, lasts = gm.swapaxes(x, 0, 1) if is_batch_first else x, list[State]()
    for layer in range(depth):
        if layer and dropout and is_training:
            x = nn.dropout(keys(), x, dropout)
        outputs = []
        for direction in directions:
            number = len(lasts)
            state, own = tuple(h[number] for h in first), weights[number * count :][:count]
            last, output = _sweep(cell, x[::direction], state, own, has_bias)
            lasts.append(last)
            outputs.append(output[::direction])
        x = gm.concat(outputs, axis=-1)
    return gm.swapaxes(x, 0, 1) if is_batch_first else x, *map(gm.stack, zip(*lasts, strict=True))


_CELLS: dict[str, Cell] = {
    "lstm.input": _lstm,
    "gru.input": _gru,
    "rnn_tanh.input": lambda given, own, _: (gm.tanh(given + own),),
    "rnn_relu.input": lambda given, own, _: (nn.relu(given + own),),
}
define({name: functools.partial(_layers, cell) for name, cell in _CELLS.items()}, "random")
