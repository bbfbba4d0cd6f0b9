"""Takes up what a callback has changed: the weights, what is frozen or pruned, the rows, or a formula's variables."""

import math
from dataclasses import replace

import torch

from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.own_code import own_code
from retroprop.training.problem import Data
from retroprop.training.state import CONVERGED, DIVERGED, RUNNING, STOPPED, State
from retroprop.training.trainer import Trainer


class Edits:
    """Remembers what a started trainer's engine was built from, and keeps the trainer up to date."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._remember()
        trainer.keeps_previous = trainer.config.keeps_best
        trainer.run.measured = self._measure

    def _remember(self) -> None:
        network = self.trainer.network
        self._form, self._parameters, self._formulas = _form(network), _parameters(network), self._own_formulas()

    def _own_formulas(self) -> str:
        """The eager engine calls the formulas themselves, so it needs no telling."""
        loop = self.trainer.loop
        return own_code(loop.problem) if loop and isinstance(loop.engine, CompiledEngine) else ""

    def _measure(self) -> dict[str, float]:
        self.adopt()
        return self.trainer.measure()

    def adopt(self) -> None:
        trainer, counters = self.trainer, self.trainer.state.counters
        network = inspect(trainer.run.net)
        data, weights = trainer.data_for(network), network.read()
        moved = not torch.equal(weights, trainer.shown.to(weights))
        # The best weights so far mean nothing for another net, or on other rows.
        digests = trainer.digests_of(data)
        other_goal = _form(network) != self._form or digests.watched != trainer.digests.watched
        engine_is_stale = (
            other_goal
            or _parameters(network) != self._parameters
            or digests != trainer.digests
            or not _same_rows(data, trainer.data)
            or (
                isinstance(trainer.loop and trainer.loop.engine, CompiledEngine)
                and network.obstacle
                and any(network.hooks())
            )
            or self._own_formulas() != self._formulas
        )
        # A change to rows that the engine reads in place goes unseen, so a reached target is always checked again.
        at_target = counters.status[0] == CONVERGED and counters.running_loss[0] <= counters.target_loss[0]
        if engine_is_stale:
            self._rebuild(network, data, other_goal)
        elif moved:
            trainer.state = replace(trainer.state, weights=weights[None], kept=trainer.state.kept.clone())
        elif not at_target:
            return
        if moved or other_goal or at_target:
            self._judge_again()
        trainer.reload()

    def _rebuild(self, network: Network, data: Data, other_goal: bool) -> None:
        trainer = self.trainer
        before, old_network = trainer.state, trainer.network
        trainer.set_up(network, data)
        _carry_progress(before, trainer.state, old_network, network)
        if other_goal:
            trainer.previous, trainer.state.counters.best_loss[:] = None, math.inf
        else:
            trainer.state.kept.copy_(before.kept)
        if trainer.trains:
            trainer.build_engine()
        self._remember()

    def _judge_again(self) -> None:
        """The edited net takes the place of the one that closed this epoch, in the curves and as the best."""
        trainer = self.trainer
        state, counters = trainer.state, trainer.state.counters
        if not state.weights.isfinite().all():
            counters.status[:] = DIVERGED
            return
        keeps = not state.has_best[0]
        is_measured = trainer.problem.measure_every or trainer.config.keeps_best or counters.status[0] == CONVERGED
        if is_measured and counters.status[0] != DIVERGED:
            self._take_back_best()
            found = trainer.measure()
            trainer.curves[trainer.run.epochs - 1, 1:] = found["loss"], found.get("validation_loss", math.nan)
            watched = found.get("validation_loss", found["loss"])
            if improved := watched < counters.best_loss[0]:
                counters.best_epoch[:], counters.best_loss[:] = counters.epochs, watched
            if not (counters.status[0] == CONVERGED and found["loss"] <= counters.target_loss[0]):
                waited = counters.epochs - counters.best_epoch
                counters.status[:] = STOPPED if waited[0] >= counters.patience[0] else RUNNING
            keeps = improved or not state.has_best[0]
        if keeps:
            state.kept.copy_(state.weights)

    def _take_back_best(self) -> None:
        state, previous = self.trainer.state, self.trainer.previous
        counters = state.counters
        if previous and previous.counters.epochs[0] < counters.epochs[0]:
            state.kept.copy_(previous.kept)
            counters.best_epoch[:], counters.best_loss[:] = previous.counters.best_epoch, previous.counters.best_loss
        elif counters.best_epoch[0] == counters.epochs[0] or counters.status[0] == CONVERGED:
            counters.best_loss[:] = math.inf


def _form(network: Network) -> tuple:
    """All that the net's outputs depend on, but for its weights."""
    layers = network.architecture.layers if network.architecture else ()
    parts = [type(part) for part in network.module.modules()] if network.obstacle else []
    masks = (
        [mask.cpu().numpy().tobytes() for name, mask in network.module.named_buffers() if name.endswith("_mask")]
        if network.obstacle
        else []
    )
    sizes = [(layer.inputs, layer.outputs, layer.activation) for layer in layers]
    return (
        sizes,
        parts,
        masks,
        list(network.parameters),
        network.shapes,
        network.dtype,
        network.device,
        network.obstacle,
    )


def _parameters(network: Network) -> list[tuple[int, bool]]:
    """Tells whether a parameter was replaced, frozen or unfrozen."""
    return [(id(parameter), parameter.requires_grad) for parameter in network.parameters.values()]


def _same_rows(first: Data, second: Data) -> bool:
    """Rows that an engine reads straight from the user's memory are always the present ones."""
    ours, theirs = ((*data.training, *(data.validation or ()), data.row_weights) for data in (first, second))
    for a, b in zip(ours, theirs, strict=True):
        if a is None or b is None:
            return a is b
        if not a.is_floating_point():  # an engine may hold its own copy
            return False
        if a.shape != b.shape or (a.data_ptr() != b.data_ptr() and not torch.equal(a, b)):
            return False
    return True


def _carry_progress(before: State, after: State, old: Network, new: Network) -> None:
    """The counters go on, and so does the optimiser's state of each parameter that is still there."""
    shares = after.counters.training_share.copy(), after.counters.validation_share.copy()
    after.table[:] = before.table
    after.counters.training_share[:], after.counters.validation_share[:] = shares
    earlier, present = _by_parameter(before, old), _by_parameter(after, new)
    for name in earlier.keys() & present.keys():
        if earlier[name].shape == present[name].shape:
            present[name].copy_(earlier[name])


def _by_parameter(state: State, network: Network) -> dict[str, torch.Tensor]:
    names = (name.removesuffix("_orig") for name in network.parameters)  # pruning renames a parameter
    return dict(zip(names, unflatten(state.optimizer_state, network.shapes), strict=False))
