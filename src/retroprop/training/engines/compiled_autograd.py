"""Autograd's own graph, inside loops over epochs and batches that torch's compiler turns into C++."""

import hashlib
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.formulas.batching import Batching
from retroprop.formulas.stopping import COLUMN, RUNNING, Ledger, judge
from retroprop.formulas.updates import Settings
from retroprop.kernel.cache import cache_folder, source_digest
from retroprop.kernel.tracing import NotCompilable
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.base import Stretch
from retroprop.training.engines.tensors import TensorEngine, apply_rule, row_losses, trainable_mask
from retroprop.training.job import Job
from retroprop.training.population import Population

_HISTORY = 256  # epochs in one call: the loop cannot write in place, so it copies its history each epoch
_loaded: dict[str, Callable] = {}
_compiling = threading.Lock()


def _product(a: Tensor, b: Tensor) -> Any:
    """Written out, a small product fuses with its neighbours; a call to BLAS costs more than its arithmetic."""
    return (a.unsqueeze(-1) * b).sum(1) if a.numel() * b.shape[1] <= 2**15 else NotImplemented


def _product_plus(bias: Tensor, a: Tensor, b: Tensor) -> Any:
    return NotImplemented if (product := _product(a, b)) is NotImplemented else product + bias


_SMALL_PRODUCTS: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX") or ("cl" if os.name == "nt" else "g++")) is not None


class CompiledAutogradEngine(TensorEngine):
    name = "compiled"
    most_epochs = _HISTORY

    def __init__(self, job: Job, sample: Population) -> None:
        super().__init__(job)
        self.batching = Batching.of(job.rows, job.batch_rows, job.batch_rows)
        self.load(sample)
        try:
            with _compiling, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's compiler warns about its own internals
                self._loop = _compiled(
                    _Loop(job, self.row_weights is not None), self._inputs(_sample_stretch(job))
                )
        except Exception as error:  # the compiler's errors have no common class
            raise NotCompilable(
                f"torch could not compile the loop: {str(error).strip().splitlines()[0]}"
            ) from error

    def load(self, population: Population) -> None:
        super().load(population)
        job = self.job
        # Sizes of 0 and 1 would be compiled in, so each set ends in two spare rows, which have no weight.
        self._data = [*_with_spare_rows(*job.training, self.row_weights)]
        if job.validation:
            self._data += _with_spare_rows(*job.validation, self.validation_weights)

    def _inputs(self, stretch: Stretch) -> tuple[Tensor, ...]:
        batches, rows = self.batching.batches, self.job.rows
        order = np.full((len(stretch.order) * batches + 2, self.job.batch_rows), rows, np.int32)
        order[:-2].reshape(len(stretch.order), -1)[:, :rows] = stretch.order
        factors = np.zeros(_HISTORY)
        factors[: len(stretch.rate_factors)] = stretch.rate_factors
        counts = np.array([stretch.first, stretch.last, batches, batches * (len(stretch.order) > 1)])
        state = torch.stack([self.weights, *self.memory])
        return (
            state,
            self.kept,
            self.table[0],
            *map(torch.from_numpy, (counts, factors, order)),
            *self._data,
        )

    def advance(self, stretch: Stretch) -> np.ndarray:
        epochs_before = self.entries[COLUMN.epochs]
        state, self.kept, self.table[0], history = self._loop(*self._inputs(stretch))
        self.weights, *self.memory = state
        return history[: int(self.entries[COLUMN.epochs] - epochs_before)].numpy()

    def train(self, *_: Any) -> None:
        raise NotImplementedError("the compiled loop walks through the stretch by itself")


def _with_spare_rows(x: Tensor, y: Tensor, weights: Tensor | None) -> list[Tensor]:
    weights = x.new_ones(len(x)) if weights is None else weights
    return [
        torch.cat([x, x[:1], x[:1]]),
        torch.cat([y, y[:1], y[:1]]),
        torch.cat([weights, x.new_full((2,), -1)]),
    ]


def _sample_stretch(job: Job) -> Stretch:
    return Stretch(0, 1, np.zeros((1, job.rows), np.int32), np.ones(1))


class _Loop(torch.nn.Module):
    def __init__(self, job: Job, weighted: bool) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        super().__init__()
        self.validated, self.dtype = job.validation is not None, job.dtype
        self._job, self._weighted, self._trainable = job, weighted, trainable_mask(job)
        x, y = (part[: job.batch_rows].clone() for part in job.training)
        state = x.new_zeros(1 + job.rule.memory, job.architecture.weight_count)
        ledger = torch.zeros(len(COLUMN), dtype=torch.float64)
        self.step = make_fx(lambda *inputs: self._step(*inputs), _SMALL_PRODUCTS)(
            state, ledger[:2].clone(), x.new_zeros(3), x, y, x.new_ones(len(x))
        )
        self.score = make_fx(lambda *inputs: self._score(*inputs), tracing_mode="symbolic")(
            state[0], *_with_spare_rows(x, y, None)
        )

    def _step(
        self, state: Tensor, sums: Tensor, settings: Tensor, x: Tensor, y: Tensor, weights: Tensor
    ) -> tuple:
        """One update. `sums` holds the epoch's loss so far and the number of updates."""
        job = self._job
        share = weights.clamp(min=0)
        if not self._weighted and job.batch_rows == 1:
            share = weights = torch.ones_like(weights)

        def objective(*parameters: Tensor) -> tuple[Tensor, Tensor]:
            s, a = autograd.forward(job.architecture.with_parameters(parameters), x)
            total = (
                job.loss.terms(s, a, y) * (share / (weights >= 0).sum().clamp(min=1)).unsqueeze(-1)
            ).sum()
            return total, row_losses(job.loss.reported_terms(s, a, y), weights).double().sum()

        parameters = unflatten(state[0], job.shapes)
        gradients, loss = torch.func.grad(objective, tuple(range(len(parameters))), has_aux=True)(*parameters)
        live = share.sum() > 0
        sums = sums + torch.stack([loss, live.double()])
        gradient = torch.cat([part.flatten() for part in gradients])
        masks = (live if self._weighted else None, self._trainable)
        return torch.stack(
            apply_rule(job, state.unbind(), gradient, Settings(*settings, sums[1].to(job.dtype)), *masks)
        ), sums

    def _score(self, flat: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        s, a = autograd.forward(self._job.architecture.with_weights(flat), x)
        return row_losses(self._job.loss.reported_terms(s, a, y), weights).double().sum()

    def forward(
        self,
        state: Tensor,
        kept: Tensor,
        ledger: Tensor,
        counts: Tensor,
        factors: Tensor,
        order: Tensor,
        *data: Tensor,
    ) -> tuple:
        x, y, weights, *validation = data
        first, last, batches, stride = (count.clone() for count in counts.unbind())

        def more_epochs(
            epoch: Tensor, state: Tensor, kept: Tensor, ledger: Tensor, history: Tensor
        ) -> Tensor:
            return (epoch * batches < last) & (ledger[COLUMN.status] == RUNNING)

        def one_epoch(epoch: Tensor, state: Tensor, kept: Tensor, ledger: Tensor, history: Tensor) -> tuple:
            entries = Ledger(*ledger.unbind())
            rate = entries.lr * factors.gather(0, epoch[None])[0]
            settings = torch.stack([rate, entries.momentum, entries.weight_decay]).to(self.dtype)
            count = torch.minimum(batches, last - epoch * batches)
            end = epoch * stride + count

            def one_batch(batch: Tensor, state: Tensor, sums: Tensor) -> tuple:
                rows = order.index_select(0, batch[None])[0]
                chosen = [part.index_select(0, rows) for part in (x, y, weights)]
                return batch + 1, *self.step(state, sums, settings, *chosen)

            start = (
                epoch * stride + first * (epoch == 0),
                state,
                torch.stack([entries.epoch_loss, entries.updates]),
            )
            _, trained, sums = torch.while_loop(lambda batch, *_: batch < end, one_batch, start)
            entries = entries._replace(epoch_loss=sums[0], updates=sums[1])
            validation_sum = self.score(trained[0], *validation) if self.validated else None
            judged, keep = judge(entries, trained[0].isfinite().all(), validation_sum, torch.where)
            closes = count == batches
            ledger = torch.where(
                closes, torch.stack(list(entries._replace(**judged))), torch.stack(list(entries))
            )
            record = torch.stack([ledger[COLUMN.loss], ledger[COLUMN.validation_loss]])
            history = torch.where((torch.arange(_HISTORY) == epoch)[:, None], record, history)
            return epoch + 1, trained.clone(), torch.where(keep & closes, trained[0], kept), ledger, history

        start = (torch.zeros((), dtype=torch.int64), state, kept, ledger, ledger.new_zeros(_HISTORY, 2))
        return torch.while_loop(more_epochs, one_epoch, start)[1:]

    def digest(self) -> str:
        from llvmlite.binding import get_host_cpu_name

        job, digest = self._job, hashlib.sha256(Path(__file__).read_bytes())
        facts = (source_digest(), torch.__version__, get_host_cpu_name(), self.validated)
        digest.update(
            repr((facts, job.dtype, job.batch_rows, job.shapes, self.step.code, self.score.code)).encode()
        )
        for constant in (*self.step.buffers(), *self.score.buffers()):
            digest.update(constant.numpy().tobytes())
        return digest.hexdigest()[:24]


def _compiled(loop: _Loop, inputs: tuple[Tensor, ...]) -> Callable:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    name = f"autograd_{loop.digest()}.pt2"
    if name in _loaded:
        return _loaded[name]
    path = cache_folder() / name
    with tempfile.TemporaryDirectory() as folder:
        if not os.access(path, os.R_OK):
            any_rows = {0: torch.export.Dim.DYNAMIC}
            shapes = (None,) * 5 + (any_rows, (any_rows,) * len(inputs[6:]))
            program = torch.export.export(loop, inputs, dynamic_shapes=shapes)
            built = Path(folder) / name
            aoti_compile_and_package(program, package_path=str(built), inductor_configs={"cpp.threads": 1})
            with suppress(OSError):  # without a cache, the next process compiles again
                path.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(built, path.with_suffix(f".{os.getpid()}"))).replace(path)
            path = built
        _loaded[name] = aoti_load_package(str(path))
    return _loaded[name]
