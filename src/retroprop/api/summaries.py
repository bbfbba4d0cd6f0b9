"""What a notebook shows for a net, a run, a comparison and a sweep."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from retroprop.api.single import Comparison
from retroprop.api.sweep_result import SweepResult
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.mlp import Layered
from retroprop.reports.figures import curves, drawings, sweeps
from retroprop.reports.notebook import html
from retroprop.reports.terminal import Sheet, heading
from retroprop.training.run import Run

_WIDEST_DRAWN, _DEEPEST_DRAWN = 10, 6
_MOST_SETTINGS = 12
_WAYS = {"delta": "delta rule", "autograd": "autograd"}


def summary(thing: object) -> str | None:
    """None leaves the notebook to show the plain `repr`."""
    match thing:
        case Layered():
            try:
                network = inspect(thing)
            except ValueError:  # such as a net in half precision
                return None
            return None if network.obstacle else html(*_net(network))
        case Run():
            return html(thing.message, *_runs(thing))
        case Comparison():
            return html(*_comparison(thing))
        case SweepResult():
            return html(*_sweep(thing))
    return None


def _net(network: Network) -> Iterator[Any]:
    architecture, name = network.plain_architecture, type(network.module).__name__
    sizes = architecture.sizes
    yield f"{name} {sizes_text(sizes)}, in {str(network.dtype).removeprefix('torch.')} on {network.device}"
    rows = [("1", "none: the inputs", f"{sizes[0]:,}", "", "")]
    for k, layer in enumerate(architecture.layers, 2):
        counts = (layer.outputs, layer.inputs * layer.outputs, layer.outputs * layer.has_bias)
        rows.append((str(k), layer.activation.name, *(f"{count:,}" for count in counts)))  # type: ignore[arg-type]
    yield Sheet(("layer", "activation", "neurons", "incoming weights", "thresholds"), rows, 3)
    is_small = max(sizes) <= _WIDEST_DRAWN and len(sizes) <= _DEEPEST_DRAWN
    if is_small and not network.like.is_meta and network.read().isfinite().all():
        yield drawings.network(network.module)


def _runs(*runs: Run) -> Iterator[Any]:
    by_way = {_WAYS[run.recipe.method]: run for run in runs}
    columns = [
        {
            "way": way,
            "engine": run.engine,
            "status": run.status,
            "optimizer": run.recipe.optimizer.name,
            "learning rate": run.recipe.lr,
            "epochs": run.epochs,
            "updates": run.updates,
            "loss": run.loss,
            **({} if run.validation_losses is None else {"validation loss": run.validation_loss}),
            "seconds": run.seconds,
        }
        for way, run in by_way.items()
    ]
    yield _sheet(pd.DataFrame(columns))
    if all(run.epochs for run in runs):
        yield curves.loss_curves(by_way)


def _comparison(both: Comparison) -> Iterator[Any]:
    yield (
        f"The largest gap between the two ways is {both.gradient_gap:.1e} in the gradients, "
        f"and {both.weight_gap:.1e} in the weights."
    )
    for run in (both.delta, both.autograd):
        if run.notes or run.best_epoch is not None or run.status not in ("finished", "converged"):
            yield f"{_WAYS[run.recipe.method].capitalize()}: {run.message}"
    yield from _runs(both.delta, both.autograd)


def _sweep(result: SweepResult) -> Iterator[Any]:
    table, axes = result.table, result.axes
    endings = ", ".join(f"{count:,} {status}" for status, count in table["status"].value_counts().items() if count)
    yield f"A sweep of {len(result):,} nets on the {result.engine} engine: {endings}."
    yield from (f"Note: {note}." for note in result.notes)
    if (best := result.best()).empty:
        return
    scores = [name for name in table if name.removeprefix("validation_") in ("loss", "accuracy", "r2")]
    if axes:
        medians = table.groupby(axes, observed=True)[scores].median()
        medians = medians.sort_values("validation_loss" if "validation_loss" in table else "loss")
        left_out = f": the best {_MOST_SETTINGS} of {len(medians):,}" * (len(medians) > _MOST_SETTINGS)
        yield heading(f"The medians of each setting{left_out}")
        yield _sheet(medians.head(_MOST_SETTINGS).reset_index())
    yield heading("The best members")
    shown = best[[*axes, "seed", "status", "epochs", *scores]].rename_axis("member").reset_index()
    yield _sheet(shown.astype({"member": str, "seed": str}))
    if table["epochs"].any():
        yield sweeps.quantile_bands(result.curves(), axes)


def _sheet(frame: pd.DataFrame) -> Sheet:
    rows = [list(map(_cell, row)) for row in frame.itertuples(index=False)]
    return Sheet(list(frame), rows, len(frame.columns))


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
