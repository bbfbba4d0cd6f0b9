"""Each layer or operation of a user's module: its hand-derived backward, or its form in simpler operations.

Importing this package fills both tables of `rules`.
"""

from retroprop.layers import (
    activations,
    arithmetic,
    attention,
    convolution,
    dense,
    dropout,
    embedding,
    losses,
    normalisation,
    pooling,
    recurrent,
    reductions,
    shaping,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "dense",
    "dropout",
    "embedding",
    "losses",
    "normalisation",
    "pooling",
    "recurrent",
    "reductions",
    "shaping",
]
