"""The accuracy or R² of a block's members."""

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.laid_out import MembersLast, RowsLast
from retroprop.networks.architecture import unflatten
from retroprop.training import measures
from retroprop.training.engines.stepwise import MEMBERS_PER_GROUP
from retroprop.training.job import Data, Examples, Job, few_products

_NUMBERS_AT_ONCE = 2**19
_ROWS_PER_GROUP = 32


def score_members(job: Job, data: Data, weights: Tensor) -> dict[str, np.ndarray]:
    """The table's columns of scores."""
    coding = measures.class_coding(job.architecture, data.training.y)
    name, held_out = measures.score_name(coding), data.held_out
    scores = {name: _score(job, weights, data.training, coding, None if held_out is None else ~held_out)}
    if data.validates:
        scores[f"validation_{name}"] = _score(job, weights, data.validation or data.training, coding, held_out)
    return scores


def _score(job: Job, weights: Tensor, examples: Examples, coding: tuple | None, counted: Tensor | None) -> np.ndarray:
    """Torch rounds a tensor's last few entries differently, so the last axis is padded to whole vectors."""
    architecture, rows = job.architecture, torch.arange(len(examples.x))[measures.sample_of(job, len(examples.x))]
    members, real_rows = torch.arange(len(weights)), len(rows)
    if side_by_side := few_products(architecture, len(rows)):
        members = _padded(members, MEMBERS_PER_GROUP)
        step = _NUMBERS_AT_ONCE // (len(rows) * architecture.weight_count) // MEMBERS_PER_GROUP * MEMBERS_PER_GROUP
    else:
        rows = _padded(rows, _ROWS_PER_GROUP)
        step = max(1, _NUMBERS_AT_ONCE // (len(rows) * sum(architecture.sizes[1:])))
    layout = MembersLast() if side_by_side else RowsLast()
    x, y = examples.x[rows], layout.outward(layout.inward(examples.y[rows[:real_rows]][None]).contiguous())[0]
    scores = []
    for group in members.split(step):
        chosen = weights[group].T.contiguous().T if side_by_side else weights[group]
        parameters = list(map(layout.parameter, unflatten(chosen, architecture.shapes)))
        _, a = layout.forward(architecture.with_parameters(parameters), x)
        own = None if counted is None else counted.expand(len(weights), -1)[group][:, rows[:real_rows]]
        scores.append(measures.scores(architecture, job.loss, a[:, :real_rows], y, coding, own))
    return torch.cat(scores)[: len(weights)].numpy()


def _padded(index: Tensor, multiple: int) -> Tensor:
    return torch.cat([index, index[-1:].expand(-len(index) % multiple)])
