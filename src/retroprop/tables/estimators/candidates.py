"""The estimators' one recipe for all tables: a few candidate settings, and how long to train them."""

from typing import Any, NamedTuple

from retroprop.compiler.layout import ceil_div
from retroprop.formulas.activations import Activation
from retroprop.formulas.updates import UpdateRule, adam
from retroprop.tables.estimators.gates import Gates
from retroprop.training.config import find_optimizer

FEWEST_ROWS_TO_VALIDATE = 40


class Candidate(NamedTuple):
    name: str
    lr: float | None
    weight_decay: float
    activation: str | Activation
    init_scale: float
    ramp_step: int = 0  # it joins so many neighbouring ramps into one, or at 0 takes none
    gates: Gates | None = None
    input_scale: float = 1.0
    short_batches: bool = False
    optimizer: str | UpdateRule = adam((0.9, 0.99), decoupled=True)
    hidden_layers: tuple[int, ...] = (64, 64)

    def recipe(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "lr": self.lr, "weight_decay": self.weight_decay}


_CANDIDATES = (
    Candidate("gated", 0.02, 0.03, "relu", 0.5, ramp_step=2, gates=Gates(0.02, 0.005, 0.3)),
    Candidate("sparse", 0.03, 0.01, "relu", 0.5, ramp_step=1, gates=Gates(0.04, 0.02, 0.5), hidden_layers=(32, 32)),
    Candidate("smooth", 0.01, 0.03, "silu", 1.0, short_batches=True),
)
# Sine units with high frequencies (Sitzmann and others 2020) follow a curve of many turns. In more dimensions, the rows
# lie too far apart for that.
_WAVY = Candidate("wavy", 0.01, 0.03, "sine", 1.0, input_scale=30.0, short_batches=True)
_MOST_WAVY_INPUTS = 3
# With too few rows to choose by, and for rows that come a few at a time.
LONE_CANDIDATE = Candidate("lone", 0.01, 0.01, "silu", 0.5)


def for_table(inputs: int) -> tuple[Candidate, ...]:
    return (*_CANDIDATES, _WAVY) if inputs <= _MOST_WAVY_INPUTS else _CANDIDATES


def overridden(candidates: tuple[Candidate, ...], chosen: dict[str, Any], full_batch: bool = False) -> list[Candidate]:
    """The candidates with the user's own choices in place of theirs, and without any that then repeat."""
    chosen = {name: value for name, value in chosen.items() if value is not None}
    if "hidden_layers" in chosen:
        layers = chosen["hidden_layers"]
        chosen["hidden_layers"] = tuple(layers) if hasattr(layers, "__iter__") else (layers,)
    if "optimizer" in chosen:  # the candidates' rates and decays suit their own optimiser only
        chosen = {"lr": None, "weight_decay": 0.0} | chosen | {"optimizer": find_optimizer(chosen["optimizer"])}
    if "optimizer" in chosen or full_batch:  # and the gates need its many small steps
        chosen["gates"] = None
    distinct: dict[tuple, Candidate] = {}
    for candidate in (candidate._replace(**chosen) for candidate in candidates):
        distinct.setdefault(candidate[1:], candidate)
    return list(distinct.values())


def automatic_members(rows: int) -> int:
    """More folds leave each net more rows to learn from, which matters most where there are few."""
    return 8 if FEWEST_ROWS_TO_VALIDATE <= rows <= 10_000 else 5


def automatic_batch_size(rows: int, short: bool = False) -> int:
    """Short batches make more updates in the same epochs, which a smooth curve on few rows needs."""
    usual = 64 if rows <= 20_000 else 256
    return usual // (4 if rows <= 300 else 2) if short else usual


def automatic_epochs(rows: int, batch_rows: int, inputs: int) -> int:
    """About 1,500 updates for a small table, 20 epochs for a middling one, and 4 for a very large one."""
    # Nothing stops a net on very few rows. With few inputs it has little room to learn their noise, so it may go on.
    most = 200 if rows >= FEWEST_ROWS_TO_VALIDATE else max(300, 2000 // inputs)
    return max(min(most, 1500 // ceil_div(rows, batch_rows)), min(20, 1_000_000 // rows), 4)
