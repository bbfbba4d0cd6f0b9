"""`check_gradients` and `assert_gradients`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api.derivatives import checked_problem
from retroprop.backprop import modules
from retroprop.backprop.checker.examination import check
from retroprop.backprop.checker.slips import DenseProblem
from retroprop.backprop.checker.subjects import ModuleSubject, NetSubject, Subject, TapeSubject
from retroprop.formulas.losses import LOSSES, SQUARED, Loss, Objective
from retroprop.networks.inputs import as_tensor, float64_device
from retroprop.networks.inspection import inspect
from retroprop.networks.preserving import float64_copy
from retroprop.reports.gradient_report import GradientReport


@torch.inference_mode(False)
def check_gradients(
    net: nn.Module,
    x: Any,
    y: Any,
    *,
    loss: str | Loss | Callable[[Tensor, Any], Tensor] | None = None,
    row_weights: Any = None,
    gradient: Callable[[nn.Module, Any, Any], Any] | str | None = None,
) -> GradientReport:
    """Checks the delta rule against autograd against finite differences, on a float64 copy of `net`.

    It takes any module that the delta way trains, and names an `rp.Layer` whose backward is wrong.

    With `gradient(module, x, y)`, a function that returns the gradients by name or in the parameters' order,
    it checks that instead, on any module; `loss` may then be any function of (output, y) to one number.
    The report names the usual slips, such as a reversed sign, where they give the very numbers that it met.
    For a net that `gradients` takes, a named loss, `y` and `row_weights` mean what they mean there.
    `gradient="autograd"` checks a module whose hand-written part is a custom `torch.autograd.Function`.

    >>> import retroprop as rp
    >>> slip = rp.Activation(torch.tanh, lambda s, a: 1 - a, name="slip")
    >>> report = rp.check_gradients(rp.MLP([2, 3, 1], activation=slip, seed=0), *rp.datasets.xor())
    >>> report.verdict, report.culprit.split(":")[0]
    ('fail', "the slope of the activation 'slip' in layer 2 (layers.0)")
    """
    if gradient is None:
        return report_on(_subject_of_the_delta_way(float64_copy(net), x, y, loss, row_weights))
    if not (callable(gradient) or gradient == "autograd"):
        raise ValueError(f"gradient is a function of (module, x, y), or 'autograd', not {gradient!r}")
    return report_on(hand_written(net, x, y, gradient if callable(gradient) else None, loss, row_weights))


def assert_gradients(net: nn.Module, x: Any, y: Any, **options: Any) -> GradientReport:
    """`check_gradients` for a test: it raises an AssertionError that holds the report, unless that is ok."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = check_gradients(net, x, y, **options)
    if not report.ok:
        raise AssertionError(f"the gradients do not check out:\n{report}")
    return report


def report_on(subject: Subject) -> GradientReport:
    return GradientReport(**vars(check(subject)))


def hand_written(
    net: nn.Module,
    x: Any,
    y: Any,
    gradient: Callable | None,
    loss: Any = None,
    row_weights: Any = None,
    rate: float | None = None,
) -> Subject:
    device = float64_device(next(net.parameters(), torch.empty(0)).device)
    x, y = (_in_float64(part, device, name) for part, name in ((x, "x"), (y, "y")))
    objective, problem = _objective(net, x, y, loss, row_weights), _dense_problem(net, x, y, loss, row_weights)
    return ModuleSubject(net, objective, x, y, gradient, problem, rate)


def _dense_problem(net: nn.Module, x: Any, y: Any, loss: Any, row_weights: Any) -> DenseProblem | None:
    try:
        network, found, examples, weights = checked_problem(float64_copy(net), x, y, loss, row_weights)
    except ValueError:
        return None
    if network.obstacle or examples.x.ndim != 2:
        return None
    if isinstance(found, Objective):
        return DenseProblem(network.layers(), examples.x, lambda s, a: loss(a, y).sum())
    shares = (1 if weights is None else weights[:, None]) / len(examples.x)
    return DenseProblem(network.layers(), examples.x, lambda s, a: (shares * found.terms(s, a, examples.y)).sum())


def _subject_of_the_delta_way(net: nn.Module, x: Any, y: Any, loss: Any, row_weights: Any) -> Subject:
    network, found, examples, weights = checked_problem(net, x, y, loss, row_weights)
    if network.obstacle or isinstance(found, Objective):
        return TapeSubject(net, found, *examples, weights)
    return NetSubject(net, found, *examples, weights)


def _in_float64(values: Any, device: torch.device, name: str) -> Any:
    if values is None:
        return None
    if isinstance(values, Tensor) and not values.is_floating_point():
        return values.to(device)  # whole numbers may be indices or class labels
    return as_tensor(values, torch.float64, device, name).detach().clone()


def _objective(net: nn.Module, x: Any, y: Any, loss: Any, row_weights: Any) -> Callable[[nn.Module], Tensor]:
    """The loss whose gradient is checked, as a function of a float64 copy of `net`."""
    if not callable(loss):
        try:
            return _training_loss(net, x, y, loss, row_weights)
        except ValueError:  # not a net or rows that we could train on, so its outputs are all that we know of it
            if row_weights is not None:
                raise
        loss = _mean_row_loss(LOSSES.find(loss or SQUARED))
    elif row_weights is not None:
        raise ValueError("with a loss function of your own, put the row weights into that function")
    return lambda module: loss(module(x), y)


def _training_loss(net: nn.Module, x: Any, y: Any, loss: Any, row_weights: Any) -> Callable[[nn.Module], Tensor]:
    """The loss that `gradients` differentiates. A paired loss takes the last sums, and y may be class numbers."""
    _, found, examples, weights = checked_problem(float64_copy(net), x, y, loss, row_weights)

    def objective(module: nn.Module) -> Tensor:
        return modules.forward(inspect(module), found, *examples, weights).lowered / len(examples.x)

    return objective


def _mean_row_loss(loss: Loss) -> Callable[[Tensor, Tensor], Tensor]:
    """A paired loss takes the module's outputs as logits."""

    def objective(output: Tensor, y: Tensor) -> Tensor:
        if y is None or y.shape not in (output.shape, output.shape[:-1] * (output.shape[-1] == 1)):
            raise ValueError(f"y must have the shape of the module's output, {tuple(output.shape)}")
        return loss.value(output, y.reshape(output.shape).to(output)).sum() / (len(output) if output.ndim > 1 else 1)

    return objective
