"""Checks the rows that a user brings, before any weight changes."""

import math
from typing import Any

import torch
from torch import Tensor

from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Architecture
from retroprop.networks.inputs import as_tensor
from retroprop.training.problem import Examples

_ROUNDING = 1e-6  # scaling to [0, 1] may land this far outside


def checked_inputs(architecture: Architecture, x: Any, like: Tensor, name: str = "x") -> Tensor:
    """[rows, inputs], in the dtype and on the device of `like`."""
    inputs, x = architecture.sizes[0], numbers(x, like, name)
    if x.numel() == 0:
        raise ValueError(f"{name} is empty: it has shape {tuple(x.shape)}, and needs at least one row")
    if x.ndim < 2 and (inputs == 1 or x.numel() == inputs):
        x = x.reshape(-1, inputs)
    if x.ndim != 2 or x.shape[1] != inputs:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but this net's {inputs} inputs need (rows, {inputs})")
    check_finite(x, name)
    return x.contiguous()


def checked_examples(
    architecture: Architecture, loss: Loss, x: Any, y: Any, like: Tensor, prefix: str = ""
) -> Examples:
    """The inputs, and their targets as [rows, outputs]. Nothing is ever broadcast."""
    outputs, x_name, y_name = architecture.sizes[-1], f"{prefix}x", f"{prefix}y"
    x, y = checked_inputs(architecture, x, like, x_name), numbers(y, like, y_name)
    check_finite(y, y_name)
    if y.ndim < 2 and (outputs == 1 or (len(x) == 1 and y.numel() == outputs)):
        y = y.reshape(-1, outputs)
    elif y.shape in ((len(x),), (len(x), 1)) and (loss.paired_with or architecture.output).row_wise:
        y = one_hot(y.flatten(), outputs, y_name)
    if y.ndim != 2 or y.shape[1] != outputs:
        raise ValueError(
            f"{y_name} has shape {tuple(y.shape)}, but this net's {outputs} outputs need (rows, {outputs})"
        )
    if len(x) != len(y):
        raise ValueError(f"{x_name} has {len(x)} rows and {y_name} has {len(y)}: their shapes must match")
    if not loss.built_in:
        check_terms(loss, y[:2])
    return Examples(x, y.contiguous())


def check_reachable(architecture: Architecture, loss: Loss, y: Tensor, name: str = "y") -> None:
    """Refuses targets that no weights could produce."""
    if step := architecture.step:
        stray = y[(y != step.true) & (y != step.false)]
        if len(stray):
            raise ValueError(
                f"{name} holds the target {stray[0].item():g}, but this perceptron's output is only "
                f"{step.true:g} or {step.false:g}; pass coding=(true, false) to rp.Perceptron"
            )
        return
    loss.check_classes(y, name)
    output = architecture.output
    check_target_bounds(
        y,
        name,
        (loss.target_bounds, f"loss={loss.name!r} takes", "code the classes as 0 and 1"),
        (output.bounds, f"a {output.name} output reaches", "scale the targets, or use output='identity'"),
    )


def check_target_bounds(y: Tensor, name: str, *limits: tuple[tuple[float, float], str, str]) -> None:
    """Each limit is the bounds, who sets them, and the remedy."""
    least, most = (bound.item() for bound in torch.aminmax(y))
    for (low, high), who, remedy in limits:
        if least < low - _ROUNDING or most > high + _ROUNDING:
            stray_target = least if least < low - _ROUNDING else most
            raise ValueError(f"{name} holds the target {stray_target:g}, but {who} only {low:g} to {high:g}; {remedy}")


def reachable_examples(architecture: Architecture, loss: Loss, like: Tensor, x: Any, y: Any, prefix: str) -> Examples:
    examples = checked_examples(architecture, loss, x, y, like, prefix)
    check_reachable(architecture, loss, examples.y, f"{prefix}y")
    return examples


def checked_row_weights(weights: Any, rows: int, per_member: bool = False, name: str = "row_weights") -> Tensor | None:
    """[1, rows] or, `per_member`, [members, rows], in float64 on the CPU and not yet scaled."""
    if weights is None:
        return None
    weights = as_tensor(weights, torch.float64, torch.device("cpu"), name).detach()
    if weights.shape in ((rows,), (rows, 1)):
        weights = weights.reshape(1, rows)
    elif not (per_member and weights.ndim == 2 and weights.shape[1] == rows):
        raise ValueError(f"{name} has shape {tuple(weights.shape)}, but there are {rows} rows")
    check_finite(weights.T, name)
    if (weights < 0).any():
        raise ValueError(f"{name} holds {weights.min().item():g}; a weight cannot be negative")
    if not weights.any(-1).all():
        raise ValueError(f"{name} is all zero, which leaves no row to learn from")
    return weights


def numbers(values: Any, like: Tensor, name: str) -> Tensor:
    if values is None:
        raise ValueError(f"{name} is None; it must be numbers")
    tensor = as_tensor(values, like.dtype, like.device, name).detach()
    return tensor.clone() if tensor.is_inference() else tensor  # autograd cannot record an inference tensor


def check_finite(values: Tensor, name: str) -> None:
    if math.isfinite(values.sum()) or values.isfinite().all():  # the sum is far quicker, but may overflow
        return
    place = (~values.isfinite()).nonzero()[0].tolist()
    what = "NaN" if values[tuple(place)].isnan() else f"infinity, or a number too large for {values.dtype},"
    where = ", ".join(f"{axis} {index}" for axis, index in zip(("row", "column"), place, strict=False))
    raise ValueError(f"{name} holds {what} at {where or 'its only entry'}; every value must be finite")


def one_hot(labels: Tensor, classes: int, name: str) -> Tensor:
    if ((labels != labels.round()) | (labels < 0) | (labels >= classes)).any():
        raise ValueError(f"{name} must be class numbers from 0 to {classes - 1}, or have shape (rows, {classes})")
    return labels.new_zeros(len(labels), classes).scatter_(1, labels.long()[:, None], 1.0)


def check_terms(loss: Loss, y: Tensor) -> None:
    shape = getattr(loss.value(y.clone(), y), "shape", None)
    if shape != y.shape:
        raise ValueError(
            f"the loss {loss.name!r} must return one term for each output, of shape {tuple(y.shape)}, "
            f"not {shape and tuple(shape)}: leave sums and means over rows and outputs to the library"
        )
