"""The loops, as a module that torch can export. Tensors of a population have an axis of members."""

from typing import Any

import torch
from torch import Tensor

from retroprop.formulas.stopping import COLUMN, RUNNING, Ledger, judge
from retroprop.formulas.updates import Settings
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.tensors import apply_rule, row_losses, trainable_mask
from retroprop.training.job import Job

HISTORY = 256  # epochs in one call: the loop cannot write in place, so it copies its history each epoch


def _product(a: Tensor, b: Tensor) -> Any:
    """Written out, a small product fuses with its neighbours; a call to BLAS costs more than its arithmetic."""
    return (a.unsqueeze(-1) * b).sum(1) if a.numel() * b.shape[1] <= 2**15 else NotImplemented


def _product_plus(bias: Tensor, a: Tensor, b: Tensor) -> Any:
    return NotImplemented if (product := _product(a, b)) is NotImplemented else product + bias


_SMALL_PRODUCTS: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}


class Loops(torch.nn.Module):
    """`state` stacks the weights and the rule's memory, and `ledger` the entries. Row weights are [rows, members].

    Members that lie side by side have the weights' axis before theirs.
    """

    def __init__(self, job: Job, weighted: bool, inputs: tuple[Tensor, ...]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        super().__init__()
        self.validated, self.dtype, self.side_by_side = (job.validation is not None, job.dtype, job.side_by_side)
        self._job, self._weighted, self._trainable = job, weighted, trainable_mask(job)
        if self._trainable is not None and job.side_by_side:
            self._trainable = self._trainable[:, None]
        state, _, ledger, *_ = inputs
        batch = [part[: job.batch_rows].clone() for part in inputs[6:9]]
        # make_fx miscounts the arguments of a bound method.
        trace_step = make_fx(lambda *inputs: self._step(*inputs), _SMALL_PRODUCTS)
        self.step = trace_step(state, ledger[:2].clone(), ledger[:3].to(job.dtype, copy=True), *batch)
        self.graphs = [self.step]
        if self.validated:
            trace_score = make_fx(lambda *inputs: self._score(*inputs), tracing_mode="symbolic")
            self.score = trace_score(state[0], *inputs[9:])
            self.graphs.append(self.score)

    def _for_each_weight(self, values: Tensor) -> Tensor:
        """One value a member, shaped to meet its weights."""
        return values if self.side_by_side else values.unsqueeze(-1)

    def _outputs(self, parameters: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        layout = self._job.layout
        return layout.forward(self._job.architecture.with_parameters(list(map(layout.parameter, parameters))), x)

    def _parameters_in(self, flat: Tensor) -> list[Tensor]:
        return unflatten(flat.T if self.side_by_side else flat, self._job.shapes)

    def _loss(self, s: Tensor, a: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return row_losses(self._job.loss.reported_terms(s, a, y), weights.movedim(0, -1)).double().sum(-1)

    def _step(self, state: Tensor, sums: Tensor, settings: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> tuple:
        """One update. `sums` holds the epoch's loss so far and the number of updates."""
        job = self._job
        if not self._weighted and job.batch_rows == 1:
            weights = torch.ones_like(weights)
        share = weights.clamp(min=0) / (weights >= 0).sum(0).clamp(min=1)

        def objective(*parameters: Tensor) -> tuple[Tensor, Tensor]:
            s, a = self._outputs(parameters, x)
            return (job.loss.terms(s, a, y) * share.movedim(0, -1).unsqueeze(-1)).sum(), self._loss(s, a, y, weights)

        parameters = self._parameters_in(state[0])
        gradients, loss = torch.func.grad(objective, tuple(range(len(parameters))), has_aux=True)(*parameters)
        if self.side_by_side:
            gradient = torch.cat([part.movedim(0, -1).flatten(0, -2) for part in gradients])
        else:
            gradient = torch.cat([part.flatten(int(job.population)) for part in gradients], -1)
        live = share.sum(0) > 0
        sums = sums + torch.stack([loss, live.double()])
        shaped = Settings(*map(self._for_each_weight, (*settings, sums[1].to(job.dtype))))
        masks = (self._for_each_weight(live) if self._weighted else None, self._trainable)
        return torch.stack(apply_rule(job, state.unbind(), gradient, shaped, *masks)), sums

    def _score(self, flat: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return self._loss(*self._outputs(self._parameters_in(flat), x), y, weights)

    def forward(
        self, state: Tensor, kept: Tensor, ledger: Tensor, counts: Tensor, factors: Tensor, order: Tensor, *data: Tensor
    ) -> tuple:
        """`order` lists the rows of each batch, and `data` holds x, y and the row weights, then the validation's."""
        x, y, weights, *validation = data
        first, last, batches, stride = (count.clone() for count in counts.unbind())

        def more_epochs(epoch: Tensor, state: Tensor, kept: Tensor, ledger: Tensor, history: Tensor) -> Tensor:
            return (epoch * batches < last) & (ledger[COLUMN.status] == RUNNING).any()

        def one_epoch(epoch: Tensor, state: Tensor, kept: Tensor, ledger: Tensor, history: Tensor) -> tuple:
            entries = Ledger(*ledger.unbind())
            rate = entries.lr * factors.gather(0, epoch[None])[0]
            settings = torch.stack([rate, entries.momentum, entries.weight_decay]).to(self.dtype)
            count = torch.minimum(batches, last - epoch * batches)
            start, end = epoch * stride + first * (epoch == 0), epoch * stride + count

            def one_batch(batch: Tensor, state: Tensor, sums: Tensor) -> tuple:
                rows = order.index_select(0, batch[None])[0]
                chosen = [part.index_select(0, rows) for part in (x, y, weights)]
                return batch + 1, *self.step(state, sums, settings, *chosen)

            sums = torch.stack([entries.epoch_loss, entries.updates])
            _, trained, sums = torch.while_loop(lambda batch, *_: batch < end, one_batch, (start, state, sums))
            entries = entries._replace(epoch_loss=sums[0], updates=sums[1])
            finite = trained[0].isfinite().all(0 if self.side_by_side else -1)
            validation_sum = self.score(trained[0], *validation) if self.validated else None
            judged, keep = judge(entries, finite, validation_sum, torch.where)
            closes = count == batches
            ledger = torch.where(closes, torch.stack(list(entries._replace(**judged))), torch.stack(list(entries)))
            kept = torch.where(self._for_each_weight(keep & closes), trained[0], kept)
            record = torch.stack([ledger[COLUMN.loss].sum(), ledger[COLUMN.validation_loss].sum()])
            history = torch.where((torch.arange(HISTORY) == epoch)[:, None], record, history)
            return epoch + 1, trained.clone(), kept, ledger, history

        carried = (torch.zeros((), dtype=torch.int64), state, kept, ledger, ledger.new_zeros(HISTORY, 2))
        return torch.while_loop(more_epochs, one_epoch, carried)[1:]
