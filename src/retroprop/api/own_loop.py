"""`backward`, for a training loop of the user's own."""

import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.backprop.ways import mode_for
from retroprop.compiler.graph import NotCompilable
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import preserved
from retroprop.networks.watching import Watch
from retroprop.training import step
from retroprop.training.config import Config
from retroprop.training.engines.compiled.gradient import CompiledGradient
from retroprop.training.engines.compiled.launching import building
from retroprop.training.module_data import checker_for
from retroprop.training.problem import Examples, Problem
from retroprop.training.replay import TOLERANCE, Nudge, gap_beyond_rounding, livelier

_MOST_WEIGHTS, _MOST_WORK = 2**19, 2**26  # beyond these, torch's arithmetic outweighs its overhead
_FREE_TRACES, _CALLS_PER_TRACE = 8, 2000  # code that keeps changing would spend its time in the compiler
_MOST_FORMS = 64

Noise = tuple[int, int]
Result = tuple[Sequence[Tensor], Sequence[Tensor], Tensor]  # parameters, their gradients, and the loss


def backward(net: nn.Module, x: Any, y: Any, *, loss: Any = None, method: str = "delta") -> Tensor:
    """Adds the gradient of the rows' mean loss to each parameter's `.grad`, and returns that loss.

    It stands for a forward pass and `loss.backward()`, and is compiled for small nets on a CPU.

    >>> import retroprop as rp
    >>> net = rp.MLP([1, 1], init="zeros")
    >>> rp.backward(net, [[2.0]], [[1.0]]), net.layers[0].weight.grad
    (tensor(0.1250), tensor([[-0.2500]]))
    """
    if getattr(x, "requires_grad", False) or getattr(y, "requires_grad", False):
        raise ValueError("backward fills only the net's own gradients; detach x and y, or put their makers in the net")
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return backward(net, x, y, loss=loss, method=method)
    if not isinstance(net, nn.Module) or (loop := _loops.get(net)) is None:
        inspect(net)
        loop = _loops[net] = _Loop()
    parameters, gradients, mean_loss = loop.gradients(net, x, y, loss, method)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter.grad is None:  # torch's optimisers expect it in the parameter's layout
            parameter.grad = gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
        else:
            parameter.grad.add_(gradient)
        for hook in list(hooks.values()) if (hooks := parameter._post_accumulate_grad_hooks) else ():
            with torch.no_grad():
                hook(parameter)
    return mean_loss


class _Loop:
    """What is kept about one net between calls. It never holds the net itself, which would keep it alive."""

    def __init__(self) -> None:
        self.calls, self.traces, self.notes = 0, 0, set[str]()
        self.watches: dict[tuple, tuple[Any, Watch, dict[tuple, _Ready | None]]] = {}

    def gradients(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Result:
        self.calls += 1
        noise = (torch.initial_seed() % 2**31, self.calls % 2**31)  # for dropout's masks
        key = (loss if isinstance(loss, str) else id(loss), method)
        if key not in self.watches or not self.watches[key][1].is_unchanged():
            _make_room(self.watches)
            self.watches[key] = (loss, Watch(inspect(net), loss), {})
        _, watch, forms = self.watches[key]
        are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
        if are_tensors and (ready := forms.get(_form(x, y))) and (found := ready(x, y, noise)):
            return found
        problem = _checked_problem(net, x, y, loss, method)
        given = Examples(x, y) if are_tensors and x.is_cpu and y.is_cpu and x.ndim * y.ndim else problem.training
        given = given if _Ready.takes(given, problem.training) else problem.training
        if (form := _form(*given)) not in forms:
            _make_room(forms)
            kernel = self._compiled(problem, inspect(net), watch)
            forms[form] = _Ready(kernel, watch.weights, given, problem.training) if kernel else None
        if ready := forms[form]:
            ready.admit(problem.training)
        return (ready and ready(*given, noise, checked=True)) or _in_eager_torch(problem, watch.weights, noise)

    def _compiled(self, problem: Problem, network: Network, watch: Watch) -> CompiledGradient | None:
        weights = problem.weight_count
        if not problem.like.is_cpu or problem.step or weights > _MOST_WEIGHTS or weights * problem.rows > _MOST_WORK:
            return None
        try:
            if hook := next(network.hooks(), None):
                raise NotCompilable(f"compiled code cannot honour {hook}")
            if watch.unseen:
                raise NotCompilable(f"the net or its loss uses {watch.unseen}, which could change unnoticed")
            formulas = (
                () if problem.module else (problem.config.loss, *(own.activation for own in problem.layers.layers))
            )
            if problem.module or not all(formula.built_in for formula in formulas):
                if self.traces >= _FREE_TRACES + self.calls // _CALLS_PER_TRACE:
                    raise NotCompilable("the net, its loss or the shape of a batch keeps changing")
                self.traces += 1
            with building, _versions_kept(network):
                kernel = CompiledGradient(problem)
                kernel.program.require_agreement(lambda: _gap(kernel, problem, network), TOLERANCE[problem.dtype])
            return kernel
        except NotCompilable as reason:
            if str(reason) not in self.notes:
                self.notes.add(str(reason))
                warnings.warn(f"backward runs in the slower eager torch, as {reason}", RuntimeWarning, stacklevel=4)
            return None


_loops: WeakKeyDictionary[nn.Module, _Loop] = WeakKeyDictionary()


class _Ready:
    """A kernel, for batches of the shapes and dtypes of one that has been checked."""

    def __init__(self, kernel: CompiledGradient, weights: list[Tensor], given: Examples, checked: Examples) -> None:
        self.kernel, self.weights, self.dtype = kernel, weights, weights[0].dtype
        self.parameters = [weights[slot] for slot in kernel.moved]
        takes_labels = given.y.numel() != checked.y.numel()
        self.one_hot = torch.eye(checked.y.shape[-1], dtype=self.dtype, device="cpu") if takes_labels else None
        # Compiled code checks no index. So these are the least and greatest whole numbers that each column has had.
        self.extremes: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @staticmethod
    def takes(given: Examples, checked: Examples) -> bool:
        """Whether it can read the rows as the user gives them."""
        return given.y.numel() == checked.y.numel() or given.y.dtype == torch.int64

    def admit(self, checked: Examples) -> None:
        for place, table in enumerate(checked):
            if not table.is_floating_point():
                lines = np.vstack([table.numpy().reshape(len(table), -1), *self.extremes.get(place, ())])
                self.extremes[place] = lines.min(0), lines.max(0)

    def __call__(self, x: Tensor, y: Tensor, noise: Noise, checked: bool = False) -> Result | None:
        """None if the rows need checking, or if the kernel cannot take them."""
        for place, (low, high) in self.extremes.items():
            lines = (x, y)[place].numpy().reshape(-1, len(low))
            if ((lines < low) | (lines > high)).any() or max(-int(low.min()), int(high.max())) >= 2**24:
                return None
        if self.one_hot is not None:
            try:
                y = self.one_hot.index_select(0, y.reshape(-1))
            except (IndexError, RuntimeError):
                return None
        x, y = (table if table.dtype is self.dtype else table.to(self.dtype) for table in (x, y))
        weights = list(map(Tensor.contiguous, self.weights))
        gradients, loss, has_strays = self.kernel(weights, x.contiguous(), y.contiguous(), noise)
        return None if has_strays and not checked else (self.parameters, gradients, loss)


def _form(x: Tensor, y: Tensor) -> tuple:
    return x.shape, x.dtype, x.is_cpu, y.shape, y.dtype, y.is_cpu


def _make_room(cache: dict) -> None:
    if len(cache) >= _MOST_FORMS:
        del cache[next(iter(cache))]


def _versions_kept(network: Network) -> Any:
    """Trying a module out rewrites its weights unchanged, which must not spoil a graph that the user still holds."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in network.tensors if not t.is_inference()))


def _checked_problem(net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Problem:
    network = inspect(net)
    network.require_trainable()
    config = Config.of(network.architecture, {"loss": loss, "method": method, "batch_size": None})
    with _versions_kept(network):
        examples = checker_for(network, config.loss)(x, y, "")
    by_layers = not network.obstacle and isinstance(config.loss, Loss)
    return Problem(network.architecture, config, examples, module=None if by_layers else network)


def _in_eager_torch(problem: Problem, weights: Sequence[Tensor], noise: Noise) -> Result:
    seed, update = torch.tensor(noise, dtype=torch.int32, device=problem.device)
    with mode_for(problem.config.method):
        parts = [part.detach() for part in weights]
        found = step.gradient(problem, parts, *problem.training, None, (seed, update))
    gradients = [part / problem.rows for part in compress(unflatten(found.flat, problem.shapes), found.moves)]
    return list(compress(weights, found.moves)), gradients, found.loss / problem.rows


def _gap(kernel: CompiledGradient, problem: Problem, network: Network) -> float:
    """Between new code and eager torch. Zero weights would hide a fault, so it adds some noise to them."""
    lively, noise = livelier(problem, network.read()[None])[0], (1, 2)

    def in_eager_torch(nudge: Nudge) -> list[np.ndarray]:
        weights = nudge(lively)
        if problem.module:
            network.write(weights)
        _, gradients, loss = _in_eager_torch(problem, unflatten(weights, problem.shapes), noise)
        return [part.numpy() for part in (*gradients, loss)]

    x, y = (table.to(problem.dtype) for table in problem.training)
    gradients, loss, _ = kernel(unflatten(lively, problem.shapes), x, y, noise)
    with preserved(network.module):
        return gap_beyond_rounding([[part.numpy() for part in (*gradients, loss)]], in_eager_torch, problem.dtype)
