"""From a recipe and checked rows to the job and its starting population."""

import torch
from torch import Tensor

from retroprop.formulas.stopping import Ledger
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.networks.architecture import Architecture
from retroprop.training.data import scaled_row_weights
from retroprop.training.engines import levenberg_marquardt
from retroprop.training.job import LEVENBERG_MARQUARDT, RANDOM_SEARCH, Data, Job
from retroprop.training.population import Population
from retroprop.training.recipe import Recipe


def keeps_pocket(architecture: Architecture, data: Data) -> bool:
    """A perceptron with no validation rows keeps the weights that did best on its training rows."""
    return architecture.step is not None and not data.validates


def make_job(architecture: Architecture, recipe: Recipe, data: Data, population: bool = False) -> Job:
    rows, rule = len(data.training.x), recipe.rule
    if recipe.patience and not data.validates:
        raise ValueError("patience needs a validation set to watch: pass validation=(x, y)")
    if rule == LEVENBERG_MARQUARDT and architecture.weight_count > levenberg_marquardt.MOST_WEIGHTS:
        raise ValueError(
            f"optimizer='lm' takes nets of up to {levenberg_marquardt.MOST_WEIGHTS:,} weights, "
            f"and this one has {architecture.weight_count:,}; try optimizer='adam'"
        )
    if isinstance(rule, UpdateRule) and not rule.built_in:
        _check_rule(rule)
    on_training_rows = data.held_out is not None or keeps_pocket(architecture, data)
    batch_rows = recipe.batch_rows(rows)
    return Job(
        architecture,
        recipe.loss,
        rule,
        recipe.method,
        data.training,
        data.training if on_training_rows else data.validation,
        batch_rows,
        recipe.shuffle and (batch_rows < rows or rule == RANDOM_SEARCH),  # a full batch has no order
        recipe.shuffle_seed,
        recipe.schedule,
        population and isinstance(rule, UpdateRule),
    )


def make_population(job: Job, weights: Tensor, settings: Ledger, data: Data) -> Population:
    row_weights, validation_weights, like = data.row_weights, None, job.training.x
    training_rows, validation_total = job.rows, len(job.validation.x) if job.validation else 1
    if data.held_out is not None:
        row_weights = torch.ones(1, job.rows, dtype=torch.float64) if row_weights is None else row_weights
        validation_weights = (row_weights / row_weights.amax(-1, keepdim=True) * data.held_out).to(like)
        training_rows = (~data.held_out).sum(-1).numpy()  # type: ignore[assignment]
        validation_total = validation_weights.cpu().double().sum(-1).numpy()  # type: ignore[assignment]
    if row_weights is not None:
        row_weights = scaled_row_weights(row_weights, like, data.held_out)
    if keeps_pocket(job.architecture, data):
        settings, validation_weights = settings._replace(keeps_best=1.0), row_weights
    settings = settings._replace(training_share=1 / training_rows, validation_share=1 / validation_total)
    return Population.starting(weights, job.rule.memory, settings, row_weights, validation_weights)


def _check_rule(rule: UpdateRule) -> None:
    w, g, *memory = torch.ones(2 + rule.memory, 3)
    returned = len(rule.apply(w, g, Settings(*torch.ones(len(Settings._fields))), *memory))
    if returned != 1 + rule.memory:
        raise ValueError(
            f"the update rule {rule.name!r} has memory={rule.memory}, so it must return the new weight "
            f"and {rule.memory} more values, not {returned} in all"
        )
