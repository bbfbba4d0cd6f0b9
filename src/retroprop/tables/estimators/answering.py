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
from retroprop.networks.inputs import widened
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
        self.groups: list[tuple[slice, int, CompiledAnswers | _EagerAnswers]] = []
        networks, first = list(map(inspect, members)), 0
        edited = any(network.obstacle for network in networks)  # as by pruning
        self.inputs, *_, self.outputs = networks[0].plain_architecture.sizes
        self.width = padded_width(self.inputs, least_step=8)
        for architecture, alike in groupby(networks, lambda network: network.plain_architecture):
            weights = widened(torch.stack([_flat_weights(network.module) for network in alike]))
            used = architecture.with_weights(weights)[0].weight.flatten(0, 1).any(0).nonzero()
            width = padded_width(int(used[-1]) + 1 if len(used) else 1, least_step=8)  # some nets take no ramps
            weights = rewired(architecture, weights, first_of(self.inputs, width))
            places = slice(first, first := first + len(weights))
            self.groups.append((places, width, _answers(with_inputs(architecture, width), weights)))
        # A user's own activation may read a variable that changes.
        built_in = all(f.built_in for net in members for f in net.activations)
        self.snapshot = Snapshot(members) if built_in and networks[0].like.is_cpu and not edited else None


def _flat_weights(net: Any) -> Tensor:
    parts = (part for layer in net.layers for part in (layer.weight, layer.bias) if part is not None)
    return torch.cat([part.detach().flatten() for part in parts])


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
    answerer, members = _answerers.get(ensemble), [*ensemble.members._modules.values()]
    if not (answerer and answerer.snapshot and answerer.snapshot.matches(members)):
        answerer = _answerers[ensemble] = _Answerer(members)
    given = ensemble.shares.tolist()
    shares = np.divide(given, sum(given))
    if len(shares) != len(members) or parsed.encoding.width != answerer.inputs:
        raise ValueError("net_ was changed, and no longer fits its shares or the table's columns")
    outputs = np.zeros((len(parsed.numbers), answerer.outputs))

    def answer(rows: slice) -> None:
        x = np.zeros((len(answers := outputs[rows]), answerer.width))
        parsed.encoding.transform(parsed.numbers[rows], parsed.codes[rows], x)
        for places, width, group in answerer.groups:
            group.add(np.ascontiguousarray(x[:, :width]), shares[places], answers)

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
