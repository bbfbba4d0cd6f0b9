"""`sweep`."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from retroprop.api.sweep_options import make_grid, with_records
from retroprop.api.sweep_result import SweepResult
from retroprop.api.sweep_resuming import going_on, kept_options, places_after
from retroprop.api.sweep_shapes import listed_nets, net_shapes
from retroprop.networks.inputs import checked_device, checked_dtype
from retroprop.reports.progress import Bars, wants_progress
from retroprop.training.interruption import Interrupted
from retroprop.training.records.history import History
from retroprop.training.sweeps.folder import BlockFolder, began_in_version_1
from retroprop.training.sweeps.grid import Grid
from retroprop.training.sweeps.running import run_grid

_DEFAULTS = {"bias": True, "init_scale": 1.0}


@torch.inference_mode(False)
def sweep(
    sizes: Any,
    x: Any,
    y: Any = None,
    *,
    seeds: Any = None,
    activation: Any = None,
    output: Any = None,
    bias: Any = None,
    init: Any = None,
    init_scale: Any = None,
    starts: Any = None,
    row_weights: Any = None,
    validation: Any = None,
    validation_masks: Any = None,
    own_tables: bool | None = None,
    record: Any = None,
    at: Any = None,
    resume: SweepResult | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    folder: str | Path | None = None,
    log_dir: str | Path | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> SweepResult:
    """Trains one net for each setting and seed. It takes `MLP`'s options and `train`'s recipe.

    Lists form a full grid of settings: `sizes` (a list of lists), `activation`, `init`, `init_scale`, and any
    option of the recipe but the run's length and the engine. In place of sizes, a module such as `rp.Perceptron(2)`
    gives the shape; or a function builds any module, and a member starts as what it builds after
    `torch.manual_seed(seed)`. Each setting runs once for each replicate, which takes its own entry of `seeds`, and of
    any `starts` [replicates, weights], `row_weights` and `validation_masks` [replicates, rows]. Each has its own
    order of rows, from the `shuffle_seed` in its row of the table, unless one `shuffle_seed` is given for all.

    The rows are as in `train`, and each member draws its own from a source. With `own_tables`, which dense nets
    assume for three axes, x and y are [replicates, rows, …]. `record` and `at` fill `result.history`. `resume`
    goes on from an earlier result, with the options that it had, for `epochs` or `updates` more.

    Blocks of members go to `n_jobs` threads (all cores by default), to the joblib backend that is
    selected, or to the Dask `scheduler` at that address. With a `folder`, a killed sweep resumes.
    Ctrl-C raises `rp.Interrupted`, whose `result` holds the members so far.

    >>> import retroprop as rp
    >>> result = rp.sweep([2, 2, 1], *rp.datasets.xor(), seeds=range(100), lr=[0.1, 0.4], epochs=2000)
    >>> len(result.table), result.net(0).seed
    (200, 0)
    """
    if resume is not None and not isinstance(resume, SweepResult):
        raise ValueError(f"resume= takes what rp.sweep returned, not {type(resume).__name__}")
    named = {"activation": activation, "output": output, "bias": bias, "init": init, "init_scale": init_scale}
    named |= {"seeds": seeds, "starts": starts, "row_weights": row_weights, "validation_masks": validation_masks}
    named |= {"validation": validation, "own_tables": own_tables, "dtype": dtype, "device": device}
    recipe |= {name: value for name, value in named.items() if value is not None}
    recipe = kept_options(resume._call, resume._grid, recipe) | recipe if resume else recipe
    call, chosen = dict(recipe), {name: recipe.pop(name, _DEFAULTS.get(name)) for name in named}
    dtype, device = chosen["dtype"], chosen["device"]
    shapes = net_shapes(sizes, chosen["activation"], chosen["output"], chosen["bias"], dtype, device)
    modules = [net for net in listed_nets(sizes) if isinstance(net, nn.Module)]
    if modules := modules + [shape.network.module for shape in shapes if shape.network]:
        parameter = next(modules[0].parameters())
        dtype, device = dtype or parameter.dtype, device or parameter.device
    like = torch.empty(0, dtype=checked_dtype(dtype), device=checked_device(device))
    own = {name: chosen[name] for name in ("seeds", "starts", "row_weights", "validation_masks", "own_tables")}
    if folder is not None and began_in_version_1(folder):
        recipe.setdefault("shuffle_seed", 0)
    places, history = (places_after(resume._results), resume.history) if resume else ((), History())
    grid = make_grid(
        shapes, (x, y, chosen["validation"]), like, own, chosen["init"], chosen["init_scale"], recipe, places
    )
    grid = with_records(going_on(grid, resume._results) if resume else grid, record, at, history.updates.tolist())
    if "shuffle_seed" in call and call["shuffle_seed"] is None:  # it was drawn afresh
        call["shuffle_seed"] = grid.settings[0].config.shuffle_seed
    return run_sweep(grid, n_jobs, log_dir, progress, scheduler, folder, call, history)


def run_sweep(
    grid: Grid,
    n_jobs: int | None,
    log_dir: str | Path | None,
    progress: bool | None,
    scheduler: str | None = None,
    folder: str | Path | None = None,
    call: dict[str, Any] | None = None,
    earlier_history: History | None = None,
) -> SweepResult:
    blocks = BlockFolder(folder, grid) if folder is not None else None
    if log_dir is not None:
        from retroprop.reports.events import claim_folders

        [log_dir] = claim_folders(log_dir, ["sweep"])
    with Bars({"training": len(grid)}, wants_progress(progress)) as bars:
        results = run_grid(
            grid, n_jobs, scheduler, blocks, lambda done: bars.update("training", done, f"{done:,} nets")
        )
    result = SweepResult(results, call or {}, earlier_history or History())
    if log_dir is not None and results.curves:
        from retroprop.reports.sweep_board import log_sweep

        result.log_dir = Path(log_dir)
        try:
            log_sweep(result.log_dir, results, result.table, result.best().index, result.history)
        except OSError as error:  # the results matter more than their log
            results.notes.add(f"logging to {log_dir} stopped ({error})")
    for note in result.notes:
        warnings.warn(note, RuntimeWarning, stacklevel=4)
    if results.interrupted:
        raise Interrupted(result)
    return result
