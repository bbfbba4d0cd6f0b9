"""Keeps kernels for the functions that users call again and again on one net, such as `backward` and `jacobian`."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from retroprop.compiler.graph import NotCompilable
from retroprop.formulas.losses import Objective
from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import preserved
from retroprop.networks.watching import Watch
from retroprop.training.config import Config
from retroprop.training.engines.compiled.direct import DirectKernel
from retroprop.training.engines.compiled.launching import building
from retroprop.training.problem import Examples, Problem
from retroprop.training.replay import TOLERANCE, Nudge, gap_beyond_rounding, livelier

_MOST_WEIGHTS, _MOST_WORK = 2**19, 2**26  # beyond these, torch's arithmetic outweighs its overhead
_FREE_TRACES, _CALLS_PER_TRACE = 8, 2000  # code that keeps changing would spend its time in the compiler
_MOST_FORMS = 64

Noise = tuple[int, int]
Answer = Callable[[list[Tensor], Sequence[Tensor]], Any]  # from a kernel's results and the weights; it holds no net


class Call(NamedTuple):
    """Checked arguments."""

    network: Network
    loss: Any
    examples: Examples
    method: str

    @property
    def by_layers(self) -> bool:
        """Whether the architecture says it all, and the module's own forward need not run."""
        return not (self.network.obstacle or isinstance(self.loss, Objective))

    def problem(self) -> Problem:
        config = Config(loss=self.loss, method=self.method, batch_size=None)
        return Problem(
            self.network.architecture, config, self.examples, module=None if self.by_layers else self.network
        )


class CompiledFunction(ABC):
    """A function of a net and some rows. While the net and the rows' shapes stay, a call goes straight to a kernel."""

    eager_passes = 0  # how many backward passes each net takes in eager torch, before compiling is worth its time

    def __init__(self) -> None:
        self._memories: WeakKeyDictionary[nn.Module, Memory] = WeakKeyDictionary()

    @abstractmethod
    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call: ...

    @abstractmethod
    def in_eager_torch(self, call: Call, noise: Noise) -> Any: ...

    @abstractmethod
    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]: ...

    def passes(self, call: Call) -> int:
        """How many `in_eager_torch` makes."""
        return 1

    def is_small(self, problem: Problem) -> bool:
        return problem.weight_count * problem.rows <= _MOST_WORK

    def noise(self, salt: int, calls: int) -> Noise:
        """For dropout's masks."""
        return 0, 0

    def fell_back(self, memory: "Memory", reason: str) -> None:
        return

    def __call__(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self(net, x, y, loss, method)
        if not isinstance(net, nn.Module) or (memory := self._memories.get(net)) is None:
            memory = self._memories[net] = Memory(inspect(net))
        memory.calls += 1
        noise, key = self.noise(memory.salt, memory.calls), (loss if isinstance(loss, str) else id(loss), method)
        if (kept := memory.kept.get(key)) and not kept.watch.is_unchanged():
            kept = None
        are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
        if kept and are_tensors and (ready := kept.forms.get(_form(x, y))) and (found := ready(x, y, noise)):
            return found
        call = self.checked(net, x, y, loss, method)
        memory.passes += self.passes(call)
        if memory.passes <= self.eager_passes or not call.network.like.is_cpu:
            return self.in_eager_torch(call, noise)
        if not kept:
            _make_room(memory.kept)
            kept = memory.kept[key] = _Kept(loss, Watch(call.network, loss), {})
        given = Examples(x, y) if are_tensors and x.is_cpu and y.is_cpu and x.ndim * y.ndim else call.examples
        given = given if _Ready.takes(given, call.examples) else call.examples
        if (form := _form(*given)) not in kept.forms:
            _make_room(kept.forms)
            built = self._built(call, memory, kept.watch)
            kept.forms[form] = built and _Ready(*built, kept.watch.weights, given, call.examples)
        if ready := kept.forms[form]:
            ready.admit(call.examples)
        return (ready and ready(*given, noise, checked=True)) or self.in_eager_torch(call, noise)

    def _built(self, call: Call, memory: "Memory", watch: Watch) -> tuple[DirectKernel, Answer] | None:
        network, problem = call.network, call.problem()
        if (
            problem.step
            or problem.weight_count > _MOST_WEIGHTS
            or not (any(problem.trainable) and self.is_small(problem))
        ):
            return None
        try:
            if hook := next(network.hooks(), None):
                raise NotCompilable(f"compiled code cannot honour {hook}")
            if watch.unseen:
                raise NotCompilable(f"the net or its loss uses {watch.unseen}, which could change unnoticed")
            formulas = () if problem.module else (call.loss, *(own.activation for own in problem.layers.layers))
            if problem.module or not all(formula.built_in for formula in formulas):
                if memory.traces >= _FREE_TRACES + memory.calls // _CALLS_PER_TRACE:
                    raise NotCompilable("the net, its loss or the shape of a batch keeps changing")
                memory.traces += 1
            with building, versions_kept(network):
                kernel, answer = self.compiled(call, problem)
                kernel.program.require_agreement(
                    lambda: self._gap(kernel, answer, call, problem), TOLERANCE[problem.dtype]
                )
            return kernel, answer
        except NotCompilable as reason:
            self.fell_back(memory, str(reason))
            return None

    def _gap(self, kernel: DirectKernel, answer: Answer, call: Call, problem: Problem) -> float:
        """Between new code and eager torch. Zero weights would hide a fault, so it adds some noise to them."""
        network, noise = call.network, self.noise(0, 1)
        lively = livelier(problem, network.read()[None])[0]

        def in_eager_torch(nudge: Nudge) -> list[np.ndarray]:
            if problem.module:
                network.write(nudge(lively))
                return _arrays(self.in_eager_torch(call, noise))
            parts = map(nn.Parameter, unflatten(nudge(lively), problem.shapes), problem.trainable)
            stand_in = replace(network, parameters=dict(zip(network.parameters, parts, strict=True)))
            return _arrays(self.in_eager_torch(call._replace(network=stand_in), noise))

        (x, y), weights = (table.to(problem.dtype) for table in call.examples), unflatten(lively, problem.shapes)
        found = _arrays(answer(kernel(weights, x, y, noise)[0], weights))
        with preserved(network.module):
            return gap_beyond_rounding([found], in_eager_torch, problem.dtype)


class _Kept(NamedTuple):
    loss: Any  # so that nothing else takes its id
    watch: Watch
    forms: dict[tuple, "_Ready | None"]


class Memory:
    """What is kept about one net between calls. It never holds the net itself, which would keep it alive."""

    def __init__(self, network: Network) -> None:
        self.salt = zlib.crc32(network.read()[:1024].cpu().numpy().tobytes())  # so that nets differ in their masks
        self.calls, self.passes, self.traces, self.notes = 0, 0, 0, set[str]()
        self.kept: dict[tuple, _Kept] = {}


class _Ready:
    """A kernel, for batches of the shapes and dtypes of one that has been checked."""

    def __init__(
        self, kernel: DirectKernel, answer: Answer, weights: list[Tensor], given: Examples, checked: Examples
    ) -> None:
        self.kernel, self.answer, self.weights, self.dtype = kernel, answer, weights, weights[0].dtype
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

    def __call__(self, x: Tensor, y: Tensor, noise: Noise, checked: bool = False) -> Any:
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
        results, has_strays = self.kernel(weights, x.contiguous(), y.contiguous(), noise)
        return None if has_strays and not checked else self.answer(results, weights)


def _form(x: Tensor, y: Tensor) -> tuple:
    return x.shape, x.dtype, x.is_cpu, y.shape, y.dtype, y.is_cpu


def _make_room(cache: dict) -> None:
    if len(cache) >= _MOST_FORMS:
        del cache[next(iter(cache))]


def versions_kept(network: Network) -> Any:
    """Trying a module out rewrites its weights unchanged, which must not spoil a graph that the user still holds."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in network.tensors if not t.is_inference()))


def _arrays(answer: Any) -> list[np.ndarray]:
    return [part.detach().numpy() for part in tree_leaves(answer) if isinstance(part, Tensor)]
