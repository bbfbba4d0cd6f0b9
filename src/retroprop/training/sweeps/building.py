"""Members that a user's function builds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.networks.inspection import Network, inspect


@dataclass(frozen=True)
class Factory:
    """A member starts as what `build` returns after torch.manual_seed(seed). The caller's generator is restored."""

    build: Callable[[], nn.Module]
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None

    def __call__(self, seed: int) -> nn.Module:
        with _own_generator():
            return self._seeded(seed)

    def _seeded(self, seed: int) -> nn.Module:
        (torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed)(seed)
        module = self.build()
        if not isinstance(module, nn.Module):
            raise ValueError(f"a function for a sweep must return an nn.Module, not {type(module).__name__}")
        return module.to(self.device, self.dtype) if self.dtype or self.device else module  # type: ignore[arg-type]

    def starts(self, seeds: np.ndarray, first: Network) -> tuple[Tensor, bool]:
        """[seeds, weights], and whether the modules differ from the `first` in nothing else."""
        rows, rest, shapes, alike = [], _rest(first), first.shapes, True
        with _own_generator(), torch.no_grad():
            for seed in seeds.tolist():
                network = inspect(self._seeded(seed))
                if network.shapes != shapes or network.trainable != first.trainable:
                    raise ValueError(
                        f"the module of seed {seed} has other parameters than the first, so give it a sweep of its own"
                    )
                rows.append(network.read())
                alike = alike and _rest(network) == rest
        return torch.stack(rows).cpu(), alike


@contextmanager
def _own_generator() -> Iterator[None]:
    with torch.random.fork_rng(None if torch.cuda.is_initialized() else []):
        yield


def _rest(network: Network) -> list[Any]:
    """What a module holds beside its weights, such as a fixed random projection."""
    own, found = set(map(id, network.tensors)), []
    for part in network.module.modules():
        held = [value for key, value in vars(part).items() if not key.startswith("_") and key != "seed"]
        found.append(
            (type(part).__name__, [_plain(value) for value in (*held, *part._buffers.values()) if id(value) not in own])
        )
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist() if not getattr(value, "grad_fn", None) else None
    if isinstance(value, list | tuple | dict):
        return [_plain(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str | np.generic) else getattr(value, "__name__", type(value))
