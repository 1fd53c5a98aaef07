"""Recurrent layers as loops, so that compiling them takes as long for any length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gradmesh as gm
from gradmesh import Array, nn
from gradmesh.interop.aten.table import define, rule
from gradmesh.interop.traced_numbers import known_number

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


def _sweep(
    cell: Cell, x: Array, present: Any, state: State, weights: Sequence[Array], has_bias: bool
) -> Any:
    """One layer in one direction: the last state, and every step's output.

    `present` is None, or says which sequences have each step.
    """
    input_bias, hidden_bias = weights[2:4] if has_bias else (None, None)

    def step(state: State, own: Any) -> tuple[State, Array]:
        from_input, goes_on = own
        hidden, *rest = cell(from_input, nn.linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            hidden = nn.linear(hidden, weights[-1])
        new = hidden, *rest
        if goes_on is not None:
            new = tuple(gm.where(goes_on[:, None], *pair) for pair in zip(new, state, strict=True))
        return new, hidden

    return gm.scan(step, state, (nn.linear(x, weights[0], input_bias), present))


def _layers(
    cell: Cell,
    keys: Callable[[], Array],
    x: Array,
    first: Any,
    weights: list[Array],
    *options: Any,
    present: Any = None,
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
            steps = None if present is None else present[::direction]
            last, output = _sweep(cell, x[::direction], steps, state, own, has_bias)
            lasts.append(last)
            outputs.append(output[::direction])
        x = gm.concat(outputs, axis=-1)
    return gm.swapaxes(x, 0, 1) if is_batch_first else x, *map(gm.stack, zip(*lasts, strict=True))


def _present(counts: Array) -> Any:
    """Which sequences have each step, given how many do. With lengths for counts, the transpose."""
    known = np.array([known_number(own) for own in counts])
    return np.arange(known[0]) < known[:, None]


def _padded(data: Array, present: Any, value: Any = 0) -> Array:
    result = gm.full((*present.shape, *data.shape[1:]), value, data.dtype)
    result[present] = data
    return result


@rule("_pack_padded_sequence", "unpredictable")
def _pack(x: Array, lengths: Array, is_batch_first: bool) -> Any:
    present = _present(lengths).T
    if not present[:1].any(0).all() or gm.any(lengths[1:] > lengths[:-1]):
        raise RuntimeError(f"packing needs positive lengths, longest first, got {lengths}")
    x = gm.swapaxes(x, 0, 1) if is_batch_first else x
    return x[: len(present)][present], gm.asarray(present.sum(1))


@rule("_pad_packed_sequence", "unpredictable")
def _unpack(data: Array, counts: Array, is_batch_first: bool, value: Any, total: int) -> Any:
    present = _present(counts)
    x = _padded(data, np.pad(present, [(0, max(0, total - len(present))), (0, 0)]), value)
    return gm.swapaxes(x, 0, 1) if is_batch_first else x, gm.asarray(present.sum(0))


def _packed_layers(cell: Cell, keys: Any, data: Array, counts: Array, *rest: Any) -> Any:
    present = _present(counts)
    x, *lasts = _layers(cell, keys, _padded(data, present), *rest, False, present=present)
    return x[present], *lasts


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, own, _: (gm.tanh(given + own),),
    "rnn_relu": lambda given, own, _: (nn.relu(given + own),),
}
for _name, _cell in _CELLS.items():
    define({f"{_name}.input": functools.partial(_layers, _cell)}, "random")
    define(
        {f"{_name}.data": functools.partial(_packed_layers, _cell)}, "random", is_predictable=False
    )
