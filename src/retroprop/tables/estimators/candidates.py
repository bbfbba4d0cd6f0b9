"""The estimators' one recipe for all tables: a few candidate settings, and how long to train them."""

from typing import Any, NamedTuple

from retroprop.formulas.activations import Activation
from retroprop.formulas.updates import UpdateRule, adam
from retroprop.training.config import find_optimizer

FEWEST_ROWS_TO_VALIDATE = 40


class Candidate(NamedTuple):
    ramps: bool
    lr: float | None
    weight_decay: float
    optimizer: str | UpdateRule = adam((0.9, 0.99), decoupled=True)
    activation: str | Activation = "silu"
    hidden_layers: tuple[int, ...] = (64, 64)
    init_scale: float = 0.5

    def recipe(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "lr": self.lr, "weight_decay": self.weight_decay}


CANDIDATES = (
    Candidate(False, 0.01, 0.1),  # smooth relations
    Candidate(True, 0.01, 0.5),  # noisy ones
    Candidate(True, 0.005, 0.03, init_scale=1.0),  # sharp ones
)
# With too few rows to choose by, and for rows that come a few at a time.
LONE_CANDIDATE = Candidate(False, 0.01, 0.01)


def overridden(candidates: tuple[Candidate, ...], chosen: dict[str, Any]) -> list[Candidate]:
    """The candidates with the user's own choices in place of theirs."""
    chosen = {name: value for name, value in chosen.items() if value is not None}
    if "hidden_layers" in chosen:
        layers = chosen["hidden_layers"]
        chosen["hidden_layers"] = tuple(layers) if hasattr(layers, "__iter__") else (layers,)
    if "optimizer" in chosen:  # the candidates' rates and decays suit their own optimiser only
        chosen = {"lr": None, "weight_decay": 0.0} | chosen | {"optimizer": find_optimizer(chosen["optimizer"])}
    return list(dict.fromkeys(candidate._replace(**chosen) for candidate in candidates))


def automatic_batch_size(rows: int) -> int:
    return 64 if rows <= 20_000 else 256


def automatic_epochs(rows: int, batch_rows: int) -> int:
    """About 3,000 updates for a small table, 25 epochs for a middling one, and 4 for a very large one."""
    batches = -(-rows // batch_rows)
    return max(min(300, 3000 // batches), min(25, 1_000_000 // rows), 4)
