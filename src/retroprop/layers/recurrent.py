"""Recurrent layers, written out through time. A weight's gradient is then the sum of its gradients at each step.

A cell takes the input's sums i = W·x + u, its state, and the function h ↦ U·h + v.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from retroprop.layers.dense import dense
from retroprop.layers.dropout import dropout
from retroprop.layers.rules import stands_for

State = Sequence[Tensor]
Cell = Callable[[Tensor, State, Callable[[Tensor], Tensor]], State]


def elman(activation: Callable, sums: Tensor, state: State, recurrent: Callable) -> State:
    """h′ = f(i + U·h + v)"""
    return [activation(sums + recurrent(state[0]))]


def gru(sums: Tensor, state: State, recurrent: Callable) -> State:
    """With the gates r and z: n = tanh(iₙ + r·(Uₙ·h + vₙ)), and h′ = (1 − z)·n + z·h."""
    [h], size = state, state[0].shape[-1]
    (gate_sums, new_sums), (gate_own, new_own) = (part.split([2 * size, size], -1) for part in (sums, recurrent(h)))
    r, z = torch.sigmoid(gate_sums + gate_own).chunk(2, -1)
    n = torch.tanh(new_sums + r * new_own)
    return [n + z * (h - n)]


def lstm(sums: Tensor, state: State, recurrent: Callable) -> State:
    """With the gates i, f and o: c′ = f·c + i·tanh(g), and h′ = o·tanh(c′)."""
    i, f, g, o = (sums + recurrent(state[0])).chunk(4, -1)
    c = torch.sigmoid(f) * state[1] + torch.sigmoid(i) * torch.tanh(g)
    return [torch.sigmoid(o) * torch.tanh(c), c]


def one_step(cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = cell(
        dense(input, w_ih, b_ih), [hx] if isinstance(hx, Tensor) else hx, partial(dense, weight=w_hh, bias=b_hh)
    )
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def through_time(cell: Cell, x: Tensor, start: Any, weights: Any, has_bias: Any, *options: Any) -> Any:
    if not isinstance(has_bias, bool):  # a packed sequence
        return NotImplemented
    layers, p, training, bidirectional, batch_first = options
    x, starts = x.transpose(0, 1) if batch_first else x, [start] if isinstance(start, Tensor) else start
    directions, ends = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        x, outputs = dropout(x, p, training) if layer and p else x, []
        for number in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[number * each : (number + 1) * each]
            (b_ih, b_hh), projection = rest[:2] if has_bias else (None, None), rest[2 * has_bias :]
            order, state, steps = -1 if number % directions else 1, [part[number] for part in starts], []
            for sums in dense(x, w_ih, b_ih).unbind()[::order]:
                h, *others = cell(sums, state, partial(dense, weight=w_hh, bias=b_hh))
                state = [dense(h, *projection) if projection else h, *others]
                steps.append(state[0])
            outputs.append(torch.stack(steps[::order]))
            ends.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _draws(x: Tensor, start: Any, weights: Any, has_bias: Any, layers: Any, p: Any, training: Any, *_: Any) -> bool:
    return isinstance(has_bias, bool) and layers > 1 and p and training


_CELLS: dict[str, Cell] = {
    "rnn_tanh": partial(elman, torch.tanh),
    "rnn_relu": partial(elman, torch.relu),
    "gru": gru,
    "lstm": lstm,
}
for _name, _cell in _CELLS.items():
    stands_for(getattr(torch, _name), draws=_draws)(partial(through_time, _cell))
    stands_for(getattr(torch, f"{_name}_cell"))(partial(one_step, _cell))
