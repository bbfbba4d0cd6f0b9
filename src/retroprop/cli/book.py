"""`retroprop book`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from retroprop.book.contents import EXPERIMENTS
from retroprop.cli.options import INTERRUPTED, Device, Log, LogDir, parse_layers
from retroprop.files import for_shell


def book(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Experiments to run; see --list.")] = None,
    listing: Annotated[bool, Option("--list", help="List the experiments, and run none.")] = False,
    seed: Annotated[int, Option(help="The seed of the starting weights.")] = 0,
    seeds: Annotated[int | None, Option(help="How many seeds to measure success rates on; 0 for none.")] = None,
    layers: Annotated[str | None, Option(help="Layer sizes, like 2-2-1, in place of the book's.")] = None,
    lr: Annotated[float | None, Option("--lr", "--rate", help="A rate in place of the book's.")] = None,
    epochs: Annotated[int | None, Option(help="A number of epochs in place of the book's.")] = None,
    device: Device = "cpu",
    proben1: Annotated[Path | None, Option(help="A folder with diabetes1.dt, for `diabetes`.")] = None,
    log_dir: LogDir = Path("runs"),
    log: Log = True,
) -> None:
    """Run the book's experiments, by the delta rule and by autograd."""
    from retroprop.reports.terminal import Sheet, show

    if listing:
        rows = [
            (name, about, "-".join(map(str, sizes or ())), f"{own_epochs:,}" if own_epochs else "")
            for name, (about, _, sizes, own_epochs, *_) in EXPERIMENTS.items()
        ]
        return show(Sheet(("name", "experiment", "layers", "epochs"), rows, 2))
    sizes = None if layers is None else parse_layers(layers)

    from retroprop.book import run_all, summary
    from retroprop.training.interruption import Interrupted

    pending = run_all(
        names or (),
        seed=seed,
        seeds=seeds,
        layers=sizes,
        lr=lr,
        epochs=epochs,
        device=device,
        proben1=proben1,
        log_dir=log_dir if log else None,
    )
    results = []
    try:
        for result in pending:
            results.append(result)
            show(result)
    except Interrupted as interruption:
        results.append(interruption.result)
        show(interruption.result)
    finally:  # whatever ends the run, the work that is done is shown
        if parts := summary(results):
            show(*parts)
    if log:
        print(f"\nTo see the curves and figures: tensorboard --logdir {for_shell(log_dir)}")
    if results[-1].interrupted:
        raise typer.Exit(INTERRUPTED)
