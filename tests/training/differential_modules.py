"""Small modules as training problems. A module's `sizes` are its inputs, its width and its outputs."""

from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

import retroprop as rp
from retroprop.training.engines.compiled import plan
from tests.training.differential import Case

SMALL_TEAM_WORK = 2**15  # so that small modules, which test quickly, get a team

STEPS, SIDE, TOKENS = 3, 6, 5


class Tied(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.encode, self.last = nn.Linear(inputs, width), nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.last(self.encode(x).tanh() @ self.encode.weight)


class Residual(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.first, self.norm = nn.Linear(inputs, width), nn.LayerNorm(width)
        self.inner, self.last = nn.Linear(width, width), nn.Linear(width + inputs, outputs)

    def forward(self, x):
        h = self.first(x)
        return self.last(torch.cat([h + functional.gelu(self.inner(self.norm(h))), x], 1))


class Centred(nn.Module):
    """Its rows affect each other."""

    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(h - 0.5 * h.mean(0))


class Mirrored(Centred):
    """Each row reads another, which may be another thread's."""

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(h - 0.5 * h.flip(0))


class Recurrent(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.cell, self.last = nn.GRU(inputs, width, batch_first=True), nn.Linear(width, outputs)

    def forward(self, x):
        return self.last(self.cell(x)[0][:, -1])


def convolution(inputs, width, outputs):
    layers = [nn.Conv2d(inputs, width, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(width * (SIDE // 2) ** 2, outputs))


class Attention(nn.Module):
    def __init__(self, _, width, outputs):
        super().__init__()
        self.embed, self.last = nn.Embedding(TOKENS, 2 * width), nn.Linear(2 * width, outputs)
        self.attend = nn.MultiheadAttention(2 * width, 2, batch_first=True)

    def forward(self, x):
        h = self.embed(x)
        return self.last((h + self.attend(h, h, h)[0]).mean(1))


MODULES = {
    "tied": Tied,
    "residual": Residual,
    "centred": Centred,
    "mirrored": Mirrored,
    "recurrent": Recurrent,
    "convolution": convolution,
    "attention": Attention,
}
# The loss as retroprop takes it, and each row's loss.
LOSSES = {
    "squared": ("squared", lambda a, y: 0.5 * ((a - y) ** 2).sum(1)),
    "huber": ("huber", lambda a, y: functional.huber_loss(a, y, reduction="none").sum(1)),
    "cross_entropy": (nn.CrossEntropyLoss(), partial(functional.cross_entropy, reduction="none")),
    "mean squared": (functional.mse_loss, lambda a, y: ((a - y) ** 2).mean(1)),
}


@dataclass(frozen=True)
class ModuleCase(Case):
    module: str = "tied"
    team_work: int = SMALL_TEAM_WORK

    def by_the_kernel(self, threads, **changes):
        with patch.object(plan, "MODULE_TEAM_WORK", self.team_work):
            return super().by_the_kernel(threads, **changes)

    def inputs(self, uniform, rows):
        if self.module == "attention":
            return (TOKENS * uniform(rows, self.sizes[0])).long()
        shape = {"recurrent": (STEPS, self.sizes[0]), "convolution": (self.sizes[0], SIDE, SIDE)}
        return 2 * uniform(rows, *shape.get(self.module, self.sizes[:1])) - 1

    def build(self):
        """A frozen parameter is the same in all members."""
        module = MODULES[self.module](*self.sizes).to(self.dtype)
        if self.frozen:
            first = next(module.parameters()).requires_grad_(False)
            first.uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(self.seed))
        return module

    def net(self, member=0):
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed + member)
            return self.build()

    def options(self):
        return super().options() | {"loss": LOSSES[self.loss][0]}

    def sweep(self, **options):
        return rp.sweep(self.build, *self.data["training"], seeds=range(self.seed, self.seed + self.members), **options)

    def row_losses(self, net, x, y):
        return LOSSES[self.loss][1](net(x), y)

    def table_losses(self, net, x, y):
        batches = zip(x.split(self.batch_size), y.split(self.batch_size), strict=True)
        return torch.cat([self.row_losses(net, *batch) for batch in batches])
