"""Members that a user's function builds."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import signature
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
        return self.with_generator(seed)[0]

    def with_generator(self, seed: int) -> tuple[nn.Module, Tensor]:
        """Also the generator's state after building, from which a forward's random draws go on."""
        with own_generator():
            return self._seeded(seed), torch.get_rng_state()

    def first(self) -> Network:
        """The module of seed 0. It is built twice, since each member is built again to be handed back."""
        try:
            signature(self.build).bind()
        except TypeError as error:
            raise ValueError(
                f"a sweep needs a function that takes no arguments, such as lambda: Net(8); this one is {error}"
            ) from None
        first, again = inspect(self(0)), inspect(self(0))
        first.require_trainable()
        for name, parameter in first.parameters.items():
            if parameter.requires_grad and parameter is again.parameters.get(name):
                raise ValueError(f"the function must build a new module at each call, but its modules share {name!r}")
        if not torch.equal(first.read(), again.read()) or _rest(first) != _rest(again):
            warnings.warn(
                "the function builds different modules after the same torch.manual_seed, so a member cannot be built "
                "again; give other generators, such as an rp.MLP's, seed=torch.initial_seed()",
                RuntimeWarning,
                stacklevel=6,
            )
        return first

    def _seeded(self, seed: int) -> nn.Module:
        (torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed)(seed)
        module = self.build()
        if not isinstance(module, nn.Module):
            raise ValueError(f"a function for a sweep must return an nn.Module, not {type(module).__name__}")
        return module.to(self.device, self.dtype) if self.dtype or self.device else module

    def starts(self, seeds: np.ndarray, first: Network) -> tuple[Tensor, bool]:
        """[seeds, weights], and whether the modules differ from the `first` in nothing else."""
        rows, rest, shapes, alike = [], _rest(first), first.shapes, True
        with own_generator(), torch.no_grad():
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
def own_generator() -> Iterator[None]:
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
