"""Update rules, written by hand and tested against `torch.optim`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.formulas.catalogue import Catalogue, WithConstants, family_of, is_ours, name_of, plain_number, takes


class Settings(NamedTuple):
    """What an update rule may read. `t` counts the updates, this one included."""

    lr: Tensor
    momentum: Tensor
    weight_decay: Tensor
    t: Tensor


@dataclass(frozen=True, repr=False)
class UpdateRule:
    """How a weight moves, given its gradient, in ordinary torch operations.

    `step(w, g, settings, *memory)` returns the new weight, followed by the new memory if there is any.
    `memory` is how many numbers the rule remembers for each weight; they start at 0.
    `lr` is the rate to use when none is given.

    >>> sign_descent = UpdateRule(lambda w, g, settings: w - settings.lr * torch.sign(g), name="sign")
    """

    step: Callable[..., Any]
    name: str = field(default="", compare=False)
    _: KW_ONLY
    _family: str = field(init=False)
    memory: int = 0
    lr: float = 0.1
    full_batch: bool = False  # whether the rule takes all rows at once when no batch size is given
    reads: tuple[str, ...] = ("momentum", "weight_decay", "schedule")  # other options are refused

    def __post_init__(self) -> None:
        if not takes(self.step, 3 + self.memory):
            raise TypeError("an UpdateRule takes a function: step(w, g, settings, *memory)")
        object.__setattr__(self, "name", self.name or name_of(self.step, "custom"))
        object.__setattr__(self, "_family", family_of(self.name))

    @property
    def built_in(self) -> bool:
        return is_ours(self.step)

    def apply(self, w: Tensor, g: Tensor, settings: Settings, *memory: Tensor) -> tuple[Tensor, ...]:
        result = self.step(w, g, settings, *memory)
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(results) != 1 + self.memory:
            raise ValueError(
                f"the update rule {self.name!r} has memory={self.memory}, so it must return the new weight "
                f"and {self.memory} more values, not {len(results)} in all"
            )
        return results

    def __repr__(self) -> str:
        return f"UpdateRule({self.name!r})"


UPDATE_RULES = Catalogue(UpdateRule, "optimizer")


def _descend(w: Tensor, g: Tensor, settings: Settings) -> Tensor:
    return w - settings.lr * g


SGD = UPDATE_RULES.add(UpdateRule(_descend, "sgd"))


def _descend_with_decay(w: Tensor, g: Tensor, settings: Settings) -> Tensor:
    return _descend(w, g + settings.weight_decay * w, settings)


def _momentum(w: Tensor, g: Tensor, settings: Settings, velocity: Tensor) -> tuple[Tensor, Tensor]:
    velocity = settings.momentum * velocity + (g + settings.weight_decay * w)
    return w - settings.lr * velocity, velocity


_SGD_WITH_DECAY = UpdateRule(_descend_with_decay, "sgd")
_SGD_WITH_MOMENTUM = UpdateRule(_momentum, "sgd", memory=1)


def sgd_for(momentum: float, weight_decay: float) -> UpdateRule:
    """The cheapest form of SGD that honours these settings."""
    return _SGD_WITH_MOMENTUM if momentum else _SGD_WITH_DECAY if weight_decay else SGD


def _nesterov(w: Tensor, g: Tensor, settings: Settings, velocity: Tensor) -> tuple[Tensor, Tensor]:
    g = g + settings.weight_decay * w
    velocity = settings.momentum * velocity + g
    return w - settings.lr * (g + settings.momentum * velocity), velocity


UPDATE_RULES.add(UpdateRule(_nesterov, "nesterov", memory=1))


def _checked_eps(eps: float, owner: str) -> float:
    if (eps := plain_number(eps, f"{owner}'s eps")) < 0:
        raise ValueError(f"{owner}'s eps must be 0 or more, not {eps}")
    return eps


def _adam(
    w: Tensor,
    g: Tensor,
    settings: Settings,
    mean: Tensor,
    square: Tensor,
    *,
    betas: tuple[float, float],
    eps: float,
    decoupled: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if decoupled:
        w = w * (1 - settings.lr * settings.weight_decay)
    else:
        g = g + settings.weight_decay * w
    mean = betas[0] * mean + (1 - betas[0]) * g
    square = betas[1] * square + (1 - betas[1]) * g * g
    mean_share, root_share = _share_so_far(betas[0], settings.t), torch.sqrt(_share_so_far(betas[1], settings.t))
    size = settings.lr * root_share / mean_share
    return w - size * mean / (torch.sqrt(square) + eps * root_share), mean, square


def _share_so_far(beta: float, t: Tensor) -> Tensor:
    """1 − βᵗ, by expm1: the plain difference loses half of float32's digits."""
    return -torch.expm1(t * math.log(beta)) if beta else torch.ones_like(t)


def adam(betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8, decoupled: bool = False) -> UpdateRule:
    """Adam (Kingma and Ba 2015), or with `decoupled` weight decay AdamW (Loshchilov and Hutter 2019)."""
    betas = tuple(plain_number(beta, "each of Adam's betas") for beta in betas)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Adam's two betas must be from 0 up to, but not, 1, not {betas}")
    eps, decoupled = _checked_eps(eps, "Adam"), bool(decoupled)
    name = "adamw" if decoupled else "adam"
    if (betas, eps) != ((0.9, 0.999), 1e-8):
        name += f"(betas={betas}, eps={eps})"
    step = WithConstants(_adam, betas=betas, eps=eps, decoupled=decoupled)
    return UpdateRule(step, name, memory=2, lr=0.001, reads=("weight_decay", "schedule"))


UPDATE_RULES.add(adam())
UPDATE_RULES.add(adam(decoupled=True))


def _rmsprop(
    w: Tensor, g: Tensor, settings: Settings, square: Tensor, velocity: Tensor, *, alpha: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    g = g + settings.weight_decay * w
    square = alpha * square + (1 - alpha) * g * g
    velocity = settings.momentum * velocity + g / (torch.sqrt(square) + eps)
    return w - settings.lr * velocity, square, velocity


def rmsprop(alpha: float = 0.99, eps: float = 1e-8) -> UpdateRule:
    """Divides the gradient by the root of its mean square. That mean keeps the share `alpha` at each update."""
    alpha, eps = plain_number(alpha, "RMSprop's alpha"), _checked_eps(eps, "RMSprop")
    if not 0 <= alpha < 1:
        raise ValueError(f"RMSprop's alpha must be from 0 up to, but not, 1, not {alpha}")
    name = "rmsprop" if (alpha, eps) == (0.99, 1e-8) else f"rmsprop(alpha={alpha}, eps={eps})"
    return UpdateRule(WithConstants(_rmsprop, alpha=alpha, eps=eps), name, memory=2, lr=0.01)


UPDATE_RULES.add(rmsprop())


def _rprop(w: Tensor, g: Tensor, settings: Settings, previous: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Riedmiller and Braun (1993), without backtracking. The rate is the first step's size."""
    size = torch.where(settings.t == 1, settings.lr, size)
    agreement = g * previous
    size = torch.where(agreement > 0, 1.2 * size, torch.where(agreement < 0, 0.5 * size, size))
    size = size.clamp(1e-6, 50)
    g = torch.where(agreement < 0, 0.0, g)
    return w - torch.sign(g) * size, g, size


UPDATE_RULES.add(UpdateRule(_rprop, "rprop", memory=2, lr=0.01, full_batch=True, reads=()))
