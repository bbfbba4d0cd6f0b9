"""Training with a student's own backward pass."""

import warnings
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api import single
from retroprop.api.derivatives import checked_problem
from retroprop.backprop import ways
from retroprop.backprop.signals import Signals
from retroprop.exercise.student import Student, Work
from retroprop.networks.inspection import inspect
from retroprop.networks.preserving import float64_copy
from retroprop.training.run import Run

RATE = 0.4  # the book's
_TRIED_ROWS = 5
_AGREEMENT = 1e-5


@torch.inference_mode(False)
def train(work: Work, net: nn.Module, x: Any, y: Any, *, style: str | None = None, **options: Any) -> Run:
    """`rp.train`, in which the student's `learn` takes each step. `work` is their file, which is run, or that function.

    It takes `rp.train`'s options, with the book's defaults: the rate 0.4, and the rows in their order.
    A wrong backward pass trains too, after a warning, so that its effect can be seen.
    """
    student, network = Student.of(work, style), inspect(net)
    layers = network.plain_architecture.layers
    network.require_plain("the exercise")
    if network.plain_architecture.step or not all(layer.has_bias for layer in layers):
        raise ValueError("the exercise trains a multilayer perceptron that has thresholds, such as rp.MLP([2, 4, 1])")
    earlier = options.get("resume")
    options = ({} if earlier else {"lr": RATE, "shuffle": False}) | options
    # The step is turned into slopes, which the optimiser follows. So a schedule or momentum works too.
    rate = options.get("lr", getattr(getattr(earlier, "recipe", None), "lr", None))
    alpha = float(rate) if isinstance(rate, Real) and float(rate) > 0 else RATE
    _warn_if_wrong(student, net, x, y, alpha, options.get("loss"))

    def exercise(layers: list[Signals], t: Tensor) -> list[tuple[Tensor, Tensor]]:
        parameters: list[Any] = [part for layer in layers for part in (layer.weight, layer.bias)]
        summed = [(slope * len(t)).to(t) for slope in student.slopes(parameters, layers[0].inputs, t, alpha)]
        return list(zip(summed[::2], summed[1::2], strict=True))

    return single.train(net, x, y, learning_rule=exercise, engine="matrix", **options)


def _warn_if_wrong(student: Student, net: nn.Module, x: Any, y: Any, alpha: float, loss: Any) -> None:
    network, found, examples, _ = checked_problem(float64_copy(net).requires_grad_(), x, y, loss)
    x, y = (part[:_TRIED_ROWS] for part in examples)
    own = student.slopes(list(network.parameters.values()), x, y, alpha)
    right = ways.gradient(network, found, x, y, None, "autograd").values()
    if not all(torch.allclose(a, b, rtol=_AGREEMENT, atol=1e-14 / alpha) for a, b in zip(own, right, strict=True)):
        warnings.warn(
            "on this net, your step is not the one that autograd takes. `retroprop exercise check` looks for the slip; "
            "if it passes, this net's activations or loss are not those of your file",
            stacklevel=4,
        )
