"""Compares the three gradients, parameter by parameter.

Every tolerance is relative to the parameter's own gradient, plus a bound on rounding. So tiny gradients
are checked as strictly as large ones, until they sink into the rounding and nothing can be told.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.checker.formulas import RESOLUTION, TOLERANCE
from retroprop.backprop.checker.report import FAIL, INCONCLUSIVE, KINK, PASS, Entry, Outcome
from retroprop.backprop.checker.subjects import Subject, WrongGradient
from retroprop.networks.notation import entry_symbol

_STEP = 1e-6
_EPSILON = torch.finfo(torch.float64).eps
_MOST_ENTRIES = 48  # of each parameter, by finite differences; the other two ways are compared in full
_MOST_SAMPLES = 200  # of each parameter, for the figure
_AUTOGRAD = "autograd, which finite differences contradict: look for detach() or a custom backward"


def check(subject: Subject) -> Outcome:
    with torch.inference_mode(False), torch.no_grad():
        try:
            here, kinked = _examine(subject, subject.start)
            if not kinked:
                return here
            # On a kink any slope between the two sides' is right, so the verdict comes from just beside it.
            beside, _ = _examine(subject, _shaken(subject.start, 1e-4))
        except WrongGradient as wrong:
            entry = Entry(wrong.parameter, FAIL, math.inf, (), math.nan, math.nan, math.nan)
            return Outcome(FAIL, [entry], f"{subject.hand_name}: {wrong}", diagnoses=wrong.diagnoses)
    if beside.verdict == FAIL:
        return here if here.verdict == FAIL else beside
    entries = [entry._replace(verdict=KINK) if entry.verdict == FAIL else entry for entry in here.entries]
    remark = "The loss has a kink here, which is no failure; the gradients were also compared just beside it."
    verdict = KINK if beside.ok or here.ok else INCONCLUSIVE
    return Outcome(verdict, entries, remarks=(*here.remarks, remark), samples=here.samples)


def _shaken(flat: Tensor, size: float) -> Tensor:
    noise = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, len(flat))).to(flat)
    return flat + size * noise * flat.abs().clamp(min=0.1)


def _examine(subject: Subject, flat: Tensor) -> tuple[Outcome, bool]:
    """The report at these weights, and whether a kink may explain it."""
    by_hand, by_autograd = subject.gradients(flat)
    loss = subject.losses(flat[None]).item()
    if not math.isfinite(loss):
        raise ValueError(f"the loss at these weights is {loss}, so it has no gradient to check")
    # How far the last bits of the weights move the gradient shows how much of it is rounding.
    _, shaken = subject.gradients(flat * (1 + 2 * _EPSILON))
    reach = max(1.0, subject.x.double().abs().max().item()) if isinstance(subject.x, Tensor) else 1.0
    places = subject.parts(torch.arange(len(flat), device=flat.device))
    judged = []
    for name, expected in by_autograd.items():
        rounding = 1e-14 * max(1, abs(loss)) * reach + 10 * (shaken[name] - expected).abs().nan_to_num().max().item()
        differences = _Differences(subject, flat, places[name], loss, reach)
        judged.append(_judge(name, by_hand[name] if by_hand else None, expected, rounding, differences))
    entries, findings = [_with_symbol(found.entry, subject) for found in judged], subject.findings(flat)
    samples = {name: _sample(by_autograd[name], part) for name, part in (by_hand or {}).items()}
    faults = [finding.text for finding in findings if finding.verdict == FAIL]
    remarks = tuple(finding.text for finding in findings if finding.verdict in (KINK, INCONCLUSIVE))
    finite = all(math.isfinite(entry.delta) and math.isfinite(entry.autograd) for entry in entries)
    kinked = any(finding.verdict == KINK for finding in findings) or any(found.doubtful for found in judged)
    kinked = kinked and finite and not faults
    if faults or any(entry.verdict == FAIL for entry in entries):
        outcome = Outcome(FAIL, entries, faults[0] if faults else _AUTOGRAD, remarks, samples=samples)
        if by_hand and not faults and any(found.hand_differs for found in judged):
            right = [not found.hand_differs for found in judged]
            diagnoses, hints = subject.diagnosis(flat, by_hand, by_autograd, right)
            outcome = replace(outcome, culprit=subject.hand_name, diagnoses=diagnoses, remarks=(*remarks, *hints))
        return outcome, kinked
    told = [entry.verdict != INCONCLUSIVE for entry in entries]
    if findings:  # a formula that was told in one layer is the same formula in a dead one
        untold = {f.formula for f in findings} - {f.formula for f in findings if f.verdict == PASS}
        conclusive = any(told) and not untold
    else:
        conclusive = all(told)
    if not conclusive:
        remarks += ("A gradient that is zero, or lost in rounding, proves nothing: try other rows or smaller weights.",)
    return Outcome(PASS if conclusive else INCONCLUSIVE, entries, None, remarks, samples=samples), kinked


def _with_symbol(entry: Entry, subject: Subject) -> Entry:
    symbol = subject.symbols.get(entry.parameter)
    return entry._replace(symbol=entry_symbol(symbol, entry.place)) if symbol else entry


def _sample(*gradients: Tensor) -> np.ndarray:
    stride = math.ceil(gradients[0].numel() / _MOST_SAMPLES)
    return torch.stack([gradient.flatten()[::stride] for gradient in gradients]).cpu().numpy()


class _Differences(NamedTuple):
    """Finite differences for the entries of one parameter, which lie at `places` in the flat weights."""

    subject: Subject
    flat: Tensor
    places: Tensor
    loss: float
    reach: float

    def slopes(self, entries: Tensor, shrink: float = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The central slopes, the jumps between the one-sided slopes, and a bound on their rounding."""
        places = self.places.flatten()[entries]
        step = shrink * _STEP * self.flat[places].abs().clamp(min=1) / math.sqrt(self.reach)
        points = self.flat.repeat(2 * len(places), 1)
        points[torch.arange(len(points), device=points.device), places.repeat(2)] += torch.cat([step, -step])
        ahead, behind = self.subject.losses(points).view(2, -1)
        rounding = 30 * _EPSILON * (abs(self.loss) + math.sqrt(abs(self.loss)) * self.reach) / step
        return (ahead - behind) / (2 * step), (ahead + behind - 2 * self.loss).abs() / step, rounding

    def affordable(self) -> int:
        rows = len(self.subject.x) if hasattr(self.subject.x, "__len__") else 1
        return max(2, min(_MOST_ENTRIES, 2**29 // (rows * len(self.flat)), 2**23 // len(self.flat)))


class _Judged(NamedTuple):
    entry: Entry
    hand_differs: bool
    doubtful: bool  # finite differences found a kink, or disagree in a way that one could explain


def _judge(name: str, hand: Tensor | None, autograd: Tensor, rounding: float, differences: _Differences) -> _Judged:
    expected = autograd.flatten()
    given = expected if hand is None else hand.flatten()
    size = torch.maximum(given.abs(), expected.abs()).nan_to_num(0, 0).max().item()
    apart = (given - expected).abs().nan_to_num(math.inf)
    hand_differs = apart.max().item() > TOLERANCE * size + rounding
    spaced = torch.linspace(
        0, len(apart) - 1, min(len(apart), differences.affordable()), dtype=torch.float64, device="cpu"
    ).long()
    entries = torch.cat([apart.argmax()[None], expected.abs().argmax()[None], spaced.to(apart.device)])
    numeric, jump, noise = differences.slopes(entries)
    size = max(size, (numeric.abs() - noise).nan_to_num(0, 0).max().item())
    off = (numeric - expected[entries]).abs().nan_to_num(0)
    excess = off - (10 * TOLERANCE * size + jump + noise).nan_to_num(math.inf)
    numeric_differs = bool(excess.max() > 0)
    # A smooth function's jump shrinks with the step, and a kink's does not.
    jumps = jump > RESOLUTION * size + noise
    kinked = bool(jumps.any()) and bool((differences.slopes(entries[jumps], 0.25)[1] > 0.6 * jump[jumps]).any())
    blind = RESOLUTION * size <= (noise.min().item() if hand is None else rounding)
    verdict = FAIL if hand_differs or numeric_differs else KINK if kinked else INCONCLUSIVE if blind else PASS
    shown = int(excess.argmax()) if (numeric_differs or hand is None) and not hand_differs else 0
    worst = int(entries[shown])
    gap = off[shown] if shown or hand is None or (numeric_differs and not hand_differs) else apart[worst]
    place = tuple(map(int, np.unravel_index(worst, autograd.shape)))
    values = (given[worst].item(), expected[worst].item(), numeric[shown].item())
    entry = Entry(name, verdict, gap.item() / size if size else 0.0, place, *values)
    return _Judged(entry, hand_differs, kinked or (numeric_differs and not hand_differs))
