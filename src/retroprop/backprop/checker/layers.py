"""Checks each hand-derived backward in a module alone, at the very inputs that it meets, so that a fault has a name."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.backprop.checker.formulas import TOLERANCE, Finding
from retroprop.backprop.checker.report import FAIL, PASS
from retroprop.formulas.by_hand import current

_ROUNDING = 1e-12


def check_layers(module: nn.Module, forward_pass: Callable[[], Any]) -> list[Finding]:
    listener, before = _Listener(), current.tape
    current.tape = listener
    try:
        forward_pass()
    finally:
        current.tape = before
    names = {part: name for name, part in module.named_modules()}
    faults = [(owner, _fault(owner, *call)) for owner, *call in listener.calls]
    return [Finding(owner, FAIL if fault else PASS, f"{_title(owner, names)}: {fault}") for owner, fault in faults]


class _Listener:
    def __init__(self) -> None:
        self.calls: list[tuple] = []

    def as_one_operation(self, owner: Any, forward: Callable, backward: Callable, given: tuple) -> Tensor:
        own = tuple(x.detach().clone() if _is_real(x) and not isinstance(x, nn.Parameter) else x for x in given)
        result = forward(*given)
        self.calls.append((owner, forward, backward, own))  # after any calls inside it, which are to blame first
        return result


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _title(owner: Any, names: dict[nn.Module, str]) -> str:
    if isinstance(owner, nn.Module):
        return f"the backward of {f'the layer {names[owner]!r}, a ' if names.get(owner) else ''}{type(owner).__name__}"
    return f"the slope of the {type(owner).__name__.lower()} {owner.name!r}" if hasattr(owner, "name") else str(owner)


def _fault(owner: Any, forward: Callable, backward: Callable, given: tuple) -> str | None:
    places = [k for k, x in enumerate(given) if _is_real(x) and (x.requires_grad or not isinstance(x, nn.Parameter))]
    with torch.enable_grad():
        leaves = [given[k].requires_grad_() for k in places]
        output = forward(*(x.clone() if _is_real(x) and not isinstance(x, nn.Parameter) else x for x in given))
        if not output.requires_grad:
            return None
        error = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, output.shape)).to(output)
        expected = torch.autograd.grad((output * error).sum(), leaves, allow_unused=True)
    with torch.no_grad():
        found = backward(error, output.detach(), *given)
    parameters = {id(p): name for name, p in owner.named_parameters()} if isinstance(owner, nn.Module) else {}
    for place, wanted in zip(places, expected, strict=True):
        if wanted is None or place >= len(found) or found[place] is None:
            continue
        own = found[place].sum_to_size(wanted.shape)
        apart = (own - wanted).abs().nan_to_num(torch.inf).where(wanted.isfinite(), 0)
        if apart.max() > TOLERANCE * wanted.abs().nan_to_num(0, 0).max() + _ROUNDING:
            worst = tuple(map(int, np.unravel_index(int(apart.argmax()), apart.shape)))
            what = repr(parameters[id(given[place])]) if id(given[place]) in parameters else f"input {place}"
            return f"for {what} at {list(worst)} it gives {own[worst]:.9g}, and autograd {wanted[worst]:.9g}"
    return None
