"""`signals`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.api.compiled_calls import Answer, Call, Noise
from retroprop.api.derivatives import Derivative
from retroprop.backprop import signals as of_layers
from retroprop.backprop.feedback import Feedback, check_feedback, draw_feedback
from retroprop.backprop.signals import Signals
from retroprop.formulas.losses import Loss
from retroprop.networks.initialisation import checked_seed
from retroprop.training.config import check_method
from retroprop.training.engines.compiled.direct import CompiledRows, DirectKernel
from retroprop.training.problem import Problem

# Beyond both of these, torch's matrix products are faster than a row at a time. The work is weights × rows.
_MOST_WEIGHTS, _MOST_WORK = 2**12, 2**21


def signals(
    net: nn.Module,
    x: Any,
    y: Any,
    *,
    method: str = "delta",
    loss: Any = None,
    feedback: str = "exact",
    shuffle_seed: int = 0,
) -> list[Signals]:
    """Each dense layer's inputs, sums, outputs and deltas for these rows: what a `learning_rule` is given.

    A run with this `feedback` and `shuffle_seed` uses the same feedback matrices.

    >>> import retroprop as rp
    >>> [layer] = rp.signals(rp.MLP([1, 1], init="zeros"), [[2.0]], [[1.0]])
    >>> layer.outputs, layer.deltas
    (tensor([[0.5000]]), tensor([[-0.1250]]))
    """
    check_method(method)
    check_feedback(feedback)
    seed = checked_seed(shuffle_seed, "shuffle_seed")
    if feedback == "exact":
        return _signals(net, x, y, loss, method)
    with torch.inference_mode(False):
        call = _signals.checked(net, x, y, loss, method)
        drawn = draw_feedback(feedback, call.network.architecture, np.array([seed]), call.examples.x)
        return _with_feedback(call, Feedback(feedback, [matrices[0] for matrices in drawn]))


def _with_feedback(call: Call, feedback: Feedback) -> list[Signals]:
    copies = [part.detach().clone() for part in call.network.parameters.values()]
    layers = call.network.plain_architecture.with_parameters(copies)
    return of_layers.signals(layers, call.loss, *call.examples, call.method, feedback)


class _Signals(Derivative):
    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call:
        call = super().checked(net, x, y, loss, method)
        call.network.require_plain("signals", remedy="; it takes a plain stack of dense layers")
        if not isinstance(call.loss, Loss):
            raise ValueError(f"signals takes a named loss or an rp.Loss, not {call.loss!r}")
        return call

    def is_small(self, problem: Problem) -> bool:
        return problem.weight_count <= _MOST_WEIGHTS or problem.weight_count * problem.rows <= _MOST_WORK

    def in_eager_torch(self, call: Call, noise: Noise) -> list[Signals]:
        return _with_feedback(call, Feedback())

    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]:
        architecture = problem.layers

        def of_one_row(parameters: list[Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
            layers = of_layers.signals(
                architecture.with_parameters(parameters), call.loss, x, y, call.method, Feedback()
            )
            return [x, *(part for layer in layers for part in (layer.sums, layer.outputs, layer.deltas))]

        def answer(results: list[Tensor], weights: Sequence[Tensor]) -> list[Signals]:
            layers = architecture.with_parameters([part.detach().clone() for part in weights])
            return of_layers.by_layer(layers, results[1::3], [results[0], *results[2::3]], results[3::3], Feedback())

        sizes = [architecture.sizes[0], *np.repeat(architecture.sizes[1:], 3).tolist()]
        return CompiledRows(problem, of_one_row, "signals", [(problem.rows, size) for size in sizes]), answer


_signals = _Signals()
