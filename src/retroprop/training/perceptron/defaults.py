"""A perceptron's config."""

from typing import Any

from retroprop.formulas.losses import Loss, Objective
from retroprop.formulas.step import perceptron_loss
from retroprop.formulas.updates import SGD
from retroprop.networks.architecture import Architecture

RATE = 0.3  # the book's


def options_for(optimizer: Any) -> dict[str, Any]:
    """It stops after a pass with no mistake."""
    return {"target_loss": 0.0} | ({"lr": RATE} if optimizer == SGD else {})


def loss_for(architecture: Architecture, choice: str | Loss | None) -> Loss:
    assert architecture.step
    if len(architecture.layers) > 1:
        raise ValueError("a step has no slope to pass an error back through, so a step network cannot train")
    if choice not in (None, "perceptron", loss := perceptron_loss(architecture.step)):
        raise ValueError(f"a Perceptron learns by Rosenblatt's rule, and takes no loss={choice!r}")
    return loss


def counts_mistakes(loss: Loss | Objective) -> bool:
    """Such a run keeps its best weights, as in the pocket algorithm. A pass with no mistake moves no weight."""
    return loss.name == "perceptron" and loss.built_in
