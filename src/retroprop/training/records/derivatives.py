"""Records of the training loss's derivatives: the gradient's norms, the angle to it, and the sharpness.

They are of the mean loss on all the training rows, in eval mode, without any penalty.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd, modules
from retroprop.formulas.losses import Loss
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.networks.architecture import unflatten
from retroprop.networks.preserving import in_eval_mode, preserved
from retroprop.training import step
from retroprop.training.config import Config
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.launching import building
from retroprop.training.engines.eager import EagerEngine, for_each_member
from retroprop.training.examples import OwnExamples
from retroprop.training.loop import Loop
from retroprop.training.problem import Problem
from retroprop.training.replay import noise_like
from retroprop.training.state import Counters, State

_VALUES_AT_ONCE = 2**22
_RESIDUAL = {torch.float32: 1e-4, torch.float64: 1e-8}  # as a share of the largest eigenvalue in size


def measure(
    problem: Problem, engine: str, state: State, weights: Tensor, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """[nets, …] for each of these records."""
    if not names:
        return {}
    state, found = replace(state, weights=weights, optimizer_state=weights[:, None][:, :0], kept=weights), {}
    with _on_trial(problem):
        if "sharpness" in names:
            found["sharpness"] = _in_groups(_sharpness, problem, state)
        if set(names) - {"sharpness"}:
            found |= _of_gradients(problem, engine, state, "angle" in names)
    return {name: found[name].numpy() for name in names}


def _in_groups(function: Callable[[Problem, State], Tensor], problem: Problem, state: State) -> Tensor:
    """As many nets at once as eager torch has room for."""
    each = problem.training.rows * problem.values_per_row + 64 * problem.weight_count
    size, members = 1 if problem.module else max(1, _VALUES_AT_ONCE // each), np.arange(len(state))
    return torch.cat([function(problem, state.take(members[k : k + size])) for k in range(0, len(state), size)])


@contextmanager
def _on_trial(problem: Problem) -> Iterator[None]:
    if not problem.module:
        yield
        return
    with building, preserved(problem.module.module), in_eval_mode(problem.module.module):  # blocks share the module
        yield


def _of_gradients(problem: Problem, engine: str, state: State, with_angle: bool) -> dict[str, Tensor]:
    config = problem.config
    true = _gradient(replace(problem, config=replace(config, feedback="exact", learning_rule=None)), engine, state)
    norms = torch.stack([part.norm(dim=1) for part in compress(true, problem.trainable)], 1)
    found = {"gradient_norms": norms, "gradient_norm": norms.norm(dim=1)}
    if with_angle:
        used = true if config.follows_gradient else _gradient(problem, engine, state)
        matrices = [k for k, shape in enumerate(problem.shapes) if len(shape) == 2]
        # Under feedback, the last layer's is always 0.
        angles = [_degrees(used[k], true[k]) for k in matrices[: None if config.learning_rule else -1]]
        found["angle"] = torch.stack(angles, 1) if angles else norms[:, :0]
    return found


def _gradient(problem: Problem, engine: str, state: State) -> list[Tensor]:
    """[nets, entries] in float64 for each parameter, as the run's own way finds it."""
    problem = replace(problem, stream=None)
    if engine in ("kernel", "compiled") and not problem.whole_batches:
        whole = _by_one_update(problem, state)
    else:
        whole = _in_groups(_in_eager_torch, problem, state)
    return list(whole.cpu().double().split([math.prod(shape) for shape in problem.shapes], 1))


def _in_eager_torch(problem: Problem, state: State) -> Tensor:
    engine = EagerEngine(problem)
    engine.load(state)
    with torch.no_grad():
        return engine.gradient_on_all_rows().reshape(len(state), -1)


def _remember(w: Tensor, g: Tensor, settings: Settings, _: Tensor) -> tuple[Tensor, Tensor]:
    return w, g


def _by_one_update(problem: Problem, state: State) -> Tensor:
    """The training kernel takes one full batch, under a rule that only remembers the gradient."""
    own = {name: getattr(problem.config, name) for name in ("method", "loss", "feedback")}
    config = Config(**own, optimizer=UpdateRule(_remember, memory=1), batch_size=None)
    problem = replace(problem, config=config, validation=None, population=True, own_orders=False, measure_every=0)
    table = np.tile(Counters(lr=1.0), (len(state), 1))
    memory = torch.zeros_like(state.weights)[:, None]
    state = replace(state, optimizer_state=memory, table=table, validation_weights=None, own_validation=None)
    loop = Loop(choose_engine(problem, state).engine, state)
    loop.advance_to(1, threading.Event())
    return loop.state().optimizer_state[:, 0]


def _degrees(a: Tensor, b: Tensor) -> Tensor:
    """Unlike the arc cosine, this is accurate near 0 and 180."""
    a, b = (part / part.norm(dim=1, keepdim=True) for part in (a, b))
    return torch.rad2deg(2 * torch.atan2((a - b).norm(dim=1), (a + b).norm(dim=1)))


def _sharpness(problem: Problem, state: State) -> Tensor:
    """The Hessian's largest eigenvalue. Autograd finds the products with it, whichever way trains."""
    with torch.enable_grad():
        leaves, total = _mean_losses(problem, state)
        slopes = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        gradient = step.flat(slopes, (len(state),))

    def times_hessian(vectors: Tensor) -> Tensor:
        if not gradient.requires_grad:
            return torch.zeros_like(vectors)
        products = torch.autograd.grad(
            gradient, leaves, vectors.to(gradient), retain_graph=True, materialize_grads=True
        )
        return step.flat(products, (len(state),)).cpu().double()

    start = noise_like(torch.empty(gradient.shape[1], dtype=torch.float64, device="cpu"), 0)
    return largest_eigenvalues(times_hessian, start.expand(len(state), -1), _RESIDUAL[problem.dtype])


def _mean_losses(problem: Problem, state: State) -> tuple[list[Tensor], Tensor]:
    """The trainable parameters, and the sum of the nets' mean losses."""
    (examples, row_weights), loss = problem.tables(state)["training"], problem.config.loss
    shares = state.weights.new_tensor(state.counters.training_share)
    if problem.module:
        problem.module.write(state.weights[0])
        total: Tensor | float = 0.0
        for first in range(0, examples.rows, problem.batch_rows):
            rows = slice(first, first + problem.batch_rows)
            own = None if row_weights is None else row_weights[0, rows]
            total = total + modules.forward(problem.module, loss, *examples.of(0).at(rows), own, simple=True).lowered
        return list(compress(problem.module.tensors, problem.trainable)), total * shares[0]
    assert isinstance(loss, Loss)
    parts = zip(unflatten(state.weights, problem.shapes), problem.trainable, strict=True)
    leaves = [part.detach().clone().requires_grad_(trains) for part, trains in parts]
    x, y = examples if isinstance(examples, OwnExamples) else (part.expand(len(state), -1, -1) for part in examples)

    def summed(parameters: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return loss.summed(*autograd.forward(problem.layers.with_parameters(parameters), x), y, weights)

    return list(compress(leaves, problem.trainable)), for_each_member(summed)(leaves, x, y, row_weights) @ shares


def largest_eigenvalues(times: Callable[[Tensor], Tensor], starts: Tensor, tolerance: float) -> Tensor:
    """Lanczos's method for a stack of symmetric matrices, until each residual is within the tolerance."""
    basis, diagonal, beside = (starts / starts.norm(dim=1, keepdim=True))[:, None], [], []
    found, waiting = torch.full_like(starts[:, 0], math.nan), torch.ones_like(starts[:, 0], dtype=torch.bool)
    while waiting.any():
        vectors = times(basis[:, -1])
        waiting &= vectors.isfinite().all(1)
        vectors = vectors.where(waiting[:, None], 0)
        diagonal.append((vectors * basis[:, -1]).sum(1))
        for _ in range(2):  # once leaves too much of the earlier vectors in rounding
            vectors = vectors - (vectors[:, None] @ basis.mT @ basis)[:, 0]
        beside.append(vectors.norm(dim=1))
        matrices = torch.stack(diagonal, 1).diag_embed() + torch.stack(beside, 1)[:, :-1].diag_embed(-1)
        values, directions = torch.linalg.eigh(matrices)
        residuals = beside[-1] * directions[:, -1, -1].abs()
        found = values[:, -1].where(waiting, found)
        waiting &= (residuals > tolerance * values.abs().amax(1)) & (len(diagonal) < starts.shape[1])
        basis = torch.cat([basis, (vectors / beside[-1].clamp(min=1e-300)[:, None])[:, None]], 1)
    return found
