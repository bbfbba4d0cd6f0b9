"""Starting weights, as a pure function of the seed, so that a million nets start in one array operation."""

import math
import secrets
import threading
from collections.abc import Callable
from numbers import Integral

import numpy as np
import torch

from retroprop.formulas.catalogue import takes
from retroprop.networks.architecture import Architecture, Layer
from retroprop.networks.inputs import as_default

INITS = ("scaled", "he", "book", "normal", "zeros")
Init = str | Callable[[torch.Tensor], torch.Tensor | None]
_GENERATOR_LOCK = threading.Lock()  # torch has one generator for all threads
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def checked_seed(seed: int | None, name: str = "seed") -> int:
    """The seed itself, or a fresh one for None."""
    if seed is None:
        return secrets.randbits(32)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"{name} must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    return int(seed)


def check_init(init: Init, scale: float) -> None:
    if not (init in INITS if isinstance(init, str) else takes(init, 1)):
        raise ValueError(f"unknown init {init!r}: use one of {', '.join(INITS)}, or a function of a layer's weights")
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
    architecture: Architecture, seeds: np.ndarray, init: Init, scale: float | np.ndarray = 1.0
) -> torch.Tensor:
    """[seeds, weights] in float64. `scale` is one number, or one for each seed."""
    draws = _own_draws(architecture, seeds, init) if callable(init) else _named_draws(architecture, seeds, init)
    return torch.from_numpy(draws * np.reshape(scale, (-1, 1)))


def _named_draws(architecture: Architecture, seeds: np.ndarray, init: str) -> np.ndarray:
    draws = uniform_draws(seeds, architecture.weight_count)
    if init == "scaled":
        return (2 * draws - 1) * np.concatenate([_reach(layer) for layer in architecture.layers])
    if init == "he":
        return _normal(draws) * np.concatenate([_he_deviation(layer) for layer in architecture.layers]) + 0.0  # no −0
    if init == "normal":
        return _normal(draws)
    return draws if init == "book" else np.zeros_like(draws)


def _own_draws(architecture: Architecture, seeds: np.ndarray, init: Callable) -> np.ndarray:
    """init(weight) fills or returns each layer's weights, after torch.manual_seed(seed). The thresholds are 0."""
    flat = torch.zeros(len(seeds), architecture.weight_count, dtype=torch.float64, device="cpu")
    with _GENERATOR_LOCK, torch.random.fork_rng([]), torch.no_grad(), as_default("cpu"):
        for member, seed in zip(flat, seeds.tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            for layer in architecture.with_weights(member):
                layer.weight.copy_(_own_weights(init, layer.weight.shape))
    return flat.numpy()


def _own_weights(init: Callable, shape: torch.Size) -> torch.Tensor:
    blank = torch.full(shape, math.nan, dtype=torch.float64, device="cpu")  # so that a weight left unset is noticed
    returned = init(blank)
    weights = blank if returned is None else torch.as_tensor(returned, device="cpu")
    if weights.shape != shape:
        raise ValueError(f"init was given weights of shape {tuple(shape)}, but returned {tuple(weights.shape)}")
    if not weights.isfinite().all():
        raise ValueError("init must fill the tensor that it is given, or return a new one, with finite numbers")
    return weights


def _normal(draws: np.ndarray) -> np.ndarray:
    return torch.special.ndtri(torch.from_numpy(np.maximum(draws, 2.0**-54))).numpy()


def _he_deviation(layer: Layer) -> np.ndarray:
    """He, Zhang, Ren and Sun (2015): a variance of 2 / inputs, and thresholds of 0."""
    return np.repeat((math.sqrt(2 / layer.inputs), 0), (layer.inputs * layer.outputs, layer.outputs * layer.has_bias))


def _reach(layer: Layer) -> np.ndarray:
    """Glorot and Bengio's (2010) bound for the weights, and torch's for the thresholds."""
    weight = layer.activation.gain * math.sqrt(6 / (layer.inputs + layer.outputs))
    counts = (layer.inputs * layer.outputs, layer.outputs * layer.has_bias)
    return np.repeat((weight, 1 / math.sqrt(layer.inputs)), counts)
