"""A source of fresh rows: source(rows) or source(rows, update) returns (x, y)."""

import copy
import inspect
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.fingerprint import describe, fingerprint
from retroprop.compiler.graph import Name, NotCompilable
from retroprop.compiler.layout import ceil_div
from retroprop.compiler.tracing import trace
from retroprop.layers.draws import SOURCE, Drawing, Draws, Noise
from retroprop.layers.running import running
from retroprop.training.examples import Examples
from retroprop.training.streams.base import Batches, Check, Stream

SAMPLE_ROWS = 1024
_SAMPLE_SEED = -1  # which no run can have
_MOST_VERDICTS = 256
_generator = threading.RLock()  # torch has one for all threads
_verdicts: dict[str, tuple[str | None, bool]] = {}  # by fingerprint: why it cannot compile, and whether it uses float32


class Source(Stream):
    """If it can be compiled, its draws are hashes in every engine. If not, they are torch's own, seeded each epoch."""

    is_shared = False
    _nudge: Callable[[Tensor], Tensor] | None = None

    def __init__(self, function: Callable, check: Check, batch_rows: int, steps_per_epoch: int, start: int) -> None:
        self.function, self._check, self._batch_rows = function, check, batch_rows
        self.epoch_rows = batch_rows * steps_per_epoch
        self.drifts = self._takes_the_update = _takes_the_update(function)
        self._sample_rows = batch_rows * max(2, ceil_div(SAMPLE_ROWS, batch_rows))
        before = _python_state(function)
        self.first_sample = self._like = self.sample(start)
        obstacle = "it changes variables of its own" if _python_state(function) != before else self._obstacle()
        self.is_drawn = obstacle is None
        self.note = obstacle and f"the source is not compiled, as {obstacle}; so Python calls it for each batch"

    def sample(self, update: int) -> Examples:
        """Rows that no update trains on, and that are the same for all runs."""
        rows = self._sample_rows
        with _seeded(_SAMPLE_SEED), torch.no_grad():
            return self._check(*self._call(rows, torch.tensor(update, device="cpu")), "the source's ")

    def batches(self, epoch: int, first_update: int, seed: int) -> Batches:
        updates = torch.arange(self.epoch_rows // self._batch_rows, device="cpu") + first_update
        with _seeded(seed, first_update), torch.no_grad():
            parts = [self._call(self._batch_rows, update) for update in updates.unbind()]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        return Batches(self._check(x, y, "the source's "))

    def draw(self, rows: int, noise: Noise) -> Examples:
        draws = Draws(noise, rows, SOURCE)
        with Drawing(draws), running(True, draws):
            given = self._call(rows, noise[1].long() - 1)
        drawn = Examples(*map(_shaped_like, given, self._like))
        return Examples(*map(self._nudged, drawn)) if self._nudge else drawn

    def nudged(self, nudge: Callable[[Tensor], Tensor]) -> Stream:
        other = copy.copy(self)
        other._nudge = nudge
        return other

    def _nudged(self, table: Tensor) -> Tensor:
        """A float64 net's rows may have been rounded as float32 on their way."""
        assert self._nudge
        rounded = table.float() if self._uses_float32 and table.is_floating_point() else table
        return table + (self._nudge(rounded) - rounded)

    def fingerprint(self) -> str:
        if not self.is_drawn:
            return ""
        noise = [torch.ones((), dtype=torch.int32, device="cpu") for _ in range(2)]
        with torch.no_grad():
            return fingerprint(lambda *own: self.draw(self._batch_rows, own), noise, [self.function])

    def _obstacle(self) -> str | None:
        def traced(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
            x, y = self.draw(self._batch_rows, (given[Name("seed")], given[Name("update")]))
            return {Name("x"): x, Name("y"): y}

        self.is_drawn = True
        try:
            key = self.fingerprint()
        except Exception as error:  # such as NumPy's refusal of a stand-in
            return f"it fails on hashed draws ({error!r:.200})"
        if key not in _verdicts:
            if len(_verdicts) > _MOST_VERDICTS:
                _verdicts.clear()
            try:
                graph = trace(traced, dict.fromkeys((Name("seed"), Name("update")), ((), torch.int32)))
                _verdicts[key] = None, any(node.kind == "float32" for node in graph.nodes)
            except NotCompilable as reason:
                _verdicts[key] = str(reason), False
        obstacle, self._uses_float32 = _verdicts[key]
        return obstacle

    def _call(self, rows: int, update: Tensor) -> tuple[Tensor, Tensor]:
        answer = self.function(rows, update) if self._takes_the_update else self.function(rows)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise ValueError(f"a source returns a pair, (x, y), not {type(answer).__name__}")
        x, y = (part if isinstance(part, Tensor) else torch.tensor(np.asarray(part), device="cpu") for part in answer)
        if x.shape[:1] != (rows,) or y.shape[:1] != (rows,):
            raise ValueError(
                f"asked for {rows} rows, the source gave x of shape {tuple(x.shape)} and y of shape {tuple(y.shape)}"
            )
        return x, y


def _takes_the_update(function: Callable) -> bool:
    parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(needed) > 2 or not parameters:
        raise ValueError("a source is a function of (rows) or of (rows, update); for a table, give both x and y")
    return len(needed) == 2 or [p.name for p in parameters[1:2]] == ["update"]


def _python_state(function: Callable) -> tuple:
    """Tracing would freeze whatever a source keeps in Python, such as a count of its calls."""
    generator: Any = np.random.get_state()
    return describe(function), random.getstate(), generator[1].tobytes(), generator[2]


def _shaped_like(given: Tensor, checked: Tensor) -> Tensor:
    """As the check of the sample shaped it, which may have turned class numbers into one column a class."""
    shape = (len(given), *checked.shape[1:])
    if given.numel() != math.prod(shape):
        given = given.reshape(*shape[:-1], 1) == torch.arange(shape[-1], device=given.device)
    return given.reshape(shape).to(checked, non_blocking=checked.is_cuda)


@contextmanager
def _seeded(*numbers: int) -> Iterator[None]:
    uses_a_gpu = torch.cuda.is_initialized()  # where a source may draw too
    with _generator, torch.random.fork_rng(None if uses_a_gpu else []):
        entropy = [number % 2**64 for number in numbers]
        seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        (torch.manual_seed if uses_a_gpu else torch.default_generator.manual_seed)(seed)
        yield
