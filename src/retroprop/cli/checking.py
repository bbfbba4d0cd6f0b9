"""`retroprop check`."""

from typing import Annotated, Any

import typer
from typer import Option

from retroprop.cli import options
from retroprop.cli.problem import load_problem

_OWN = "A name, or FILE.py:NAME to run your script and take its own."


def check(
    data: options.Source = "xor",
    target: options.Target = None,
    layers: Annotated[str | None, Option(help="All the layer sizes, like 2-4-1.")] = None,
    hidden: Annotated[str | None, Option(help="Only the hidden sizes, like 8-8.")] = None,
    activation: Annotated[str, Option(help=_OWN)] = "sigmoid",
    output: Annotated[str | None, Option(help=_OWN)] = None,
    loss: Annotated[str | None, Option(help=_OWN)] = None,
    seed: Annotated[int, Option(help="The seed of the weights.")] = 0,
    device: options.Device = "cpu",
    task: options.Task = None,
    categorical: options.Categorical = None,
    ignore: options.Ignore = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    date_order: options.DateOrder = None,
    missing: options.Missing = None,
) -> None:
    """Check the delta rule against autograd and finite differences. Exits with 1 unless it passes."""
    from retroprop.api.checking import check_gradients
    from retroprop.networks.mlp import MLP

    if layers and hidden:
        raise ValueError("give --layers or --hidden, not both")
    reading: dict[str, Any] = {"sheet": sheet, "decimal": decimal, "encoding": encoding}
    reading |= {"header": header, "date_order": date_order, "missing": missing}
    problem = load_problem(data, target, task, categorical, ignore, **reading)
    [sizes] = problem.sizes([layers] if layers else [], [hidden] if hidden else [])
    hidden_f, output_f, its_loss = map(
        options.parse_formula, (activation, output or problem.output, loss or problem.loss)
    )
    net = MLP(sizes, activation=hidden_f, output=output_f, seed=seed, device=device)
    report = check_gradients(net, problem.x, problem.y, loss=its_loss)
    print(f"{net.extra_repr()}, on {len(problem.x):,} rows\n{report}")
    raise typer.Exit(0 if report.ok else 1)
