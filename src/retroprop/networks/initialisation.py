"""Starting weights, as a pure function of the seed, so that a million nets start in one array operation."""

import math
import secrets
from numbers import Integral

import numpy as np
import torch

from retroprop.networks.architecture import Architecture, Layer

INITS = ("scaled", "book", "normal", "zeros")
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def checked_seed(seed: int | None, name: str = "seed") -> int:
    """The seed itself, or a fresh one for None."""
    if seed is None:
        return secrets.randbits(32)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"{name} must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    return int(seed)


def check_init(init: str, scale: float) -> None:
    if not isinstance(init, str) or init not in INITS:
        raise ValueError(f"unknown init {init!r}: use one of {', '.join(INITS)}")
    if not math.isfinite(scale) or scale < 0:
        raise ValueError(f"init_scale must be a finite number, 0 or more, not {scale!r}")


def uniform_draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """[seeds, count] draws from [0, 1): one SplitMix64 stream (Steele, Lea and Flood 2014) for each seed."""
    starts = _mix(seeds.astype(np.uint64) + _GOLDEN_STEP)
    bits = _mix(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_STEP)
    return (bits >> np.uint64(11)) * 2.0**-53


def _mix(bits: np.ndarray) -> np.ndarray:
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def starting_weights(
    architecture: Architecture, seeds: np.ndarray, init: str, scale: float | np.ndarray = 1.0
) -> torch.Tensor:
    """[seeds, weights] in float64. `scale` is one number, or one for each seed."""
    draws = uniform_draws(seeds, architecture.weight_count)
    if init == "scaled":
        draws = (2 * draws - 1) * np.concatenate([_reach(layer) for layer in architecture.layers])
    elif init == "normal":
        draws = torch.special.ndtri(torch.from_numpy(np.maximum(draws, 2.0**-54))).numpy()
    elif init == "zeros":
        draws[:] = 0
    return torch.from_numpy(draws * np.reshape(scale, (-1, 1)))


def _reach(layer: Layer) -> np.ndarray:
    """Glorot and Bengio's (2010) bound for the weights, and torch's for the thresholds."""
    weight = layer.activation.gain * math.sqrt(6 / (layer.inputs + layer.outputs))
    counts = (layer.inputs * layer.outputs, layer.outputs * layer.has_bias)
    return np.repeat((weight, 1 / math.sqrt(layer.inputs)), counts)
