"""An ensemble's outputs for a table's rows, a chunk at a time."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import joblib
import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.compiler.graph import NotCompilable
from retroprop.networks.architecture import Architecture
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.tables.estimators.preparation import Parsed
from retroprop.tables.estimators.snapshot import Snapshot
from retroprop.tables.estimators.widths import first_of, padded_width, rewired, with_inputs
from retroprop.training.engines.compiled.answers import CompiledAnswers


class _EagerAnswers:
    """For another device, or an activation that cannot be compiled."""

    def __init__(self, architecture: Architecture, weights: Tensor) -> None:
        self.nets, self.device = list(map(architecture.with_weights, weights)), weights.device

    @torch.inference_mode()
    def add(self, x: np.ndarray, shares: np.ndarray, answers: np.ndarray) -> None:
        rows = torch.from_numpy(x).to(self.device)
        for share, layers in zip(shares, self.nets, strict=True):
            answers += share * autograd.forward(layers, rows)[1].cpu().numpy()


class _Answerer:
    """An ensemble's weights in float64, ready to run. Neighbouring members of one shape share a kernel."""

    def __init__(self, members: Any) -> None:
        self.groups: list[tuple[slice, CompiledAnswers | _EagerAnswers]] = []
        networks, first = list(map(inspect, members)), 0
        inputs, *_, self.outputs = networks[0].plain_architecture.sizes
        self.width = padded_width(inputs, least_step=8)
        for architecture, alike in groupby(networks, lambda network: network.plain_architecture):
            weights = torch.stack([network.read() for network in alike]).double()
            weights = rewired(architecture, weights, first_of(inputs, self.width))
            places = slice(first, first := first + len(weights))
            self.groups.append((places, _answers(with_inputs(architecture, self.width), weights)))
        # A user's own activation may read a variable that changes.
        built_in = all(f.built_in for net in members for f in net.activations)
        self.snapshot = Snapshot(members) if built_in and weights.is_cpu else None


def _answers(architecture: Architecture, weights: Tensor) -> CompiledAnswers | _EagerAnswers:
    if weights.is_cpu:
        try:
            return CompiledAnswers(architecture, weights)
        except NotCompilable as reason:
            warnings.warn(f"predict is not compiled, as {reason}; so eager torch runs it", RuntimeWarning, stacklevel=6)
    return _EagerAnswers(architecture, weights)


_answerers: WeakKeyDictionary[Ensemble, _Answerer] = WeakKeyDictionary()


def ensemble_outputs(ensemble: Ensemble, parsed: Parsed, n_jobs: int | None) -> np.ndarray:
    """[rows, outputs], in float64."""
    answerer, members = _answerers.get(ensemble), list(ensemble.members)
    if not (answerer and answerer.snapshot and answerer.snapshot.matches(members)):
        answerer = _answerers[ensemble] = _Answerer(members)
    shares = ensemble.shares.tolist()
    shares, padding = np.array(shares) / sum(shares), (0, answerer.width - parsed.encoding.width)
    if len(shares) != len(members) or parsed.encoding.width != members[0].sizes[0]:
        raise ValueError("net_ was changed, and no longer fits its shares or the table's columns")
    outputs = np.zeros((len(parsed.numbers), answerer.outputs))

    def answer(rows: slice) -> None:
        x = parsed.part(rows).inputs(np.float64, padding=padding)
        for places, group in answerer.groups:
            group.add(x, shares[places], outputs[rows])

    if len(chunks := parsed.chunks()) == 1:
        answer(chunks[0])
    else:
        with ThreadPoolExecutor(_threads(n_jobs)) as threads:
            list(threads.map(answer, chunks))
    return outputs


def _threads(n_jobs: int | None) -> int:
    """As many as a sweep takes."""
    n_jobs = n_jobs or joblib.parallel.get_active_backend()[1] or -1
    return n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)
