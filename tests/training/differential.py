"""One training problem, solved by the compiled engine and by a plain torch loop."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import retroprop as rp
from retroprop.backprop.feedback import draw_feedback
from retroprop.compiler import layout
from retroprop.layers.draws import SOURCE, Drawing, Draws
from retroprop.networks.architecture import Architecture
from retroprop.training.order import Orders
from tests.support import flat

ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "relu": torch.relu,
    "elu": functional.elu,
}
# The output's activation, and each output's term of the loss from its sum s.
LOSSES = {
    "squared": ("sigmoid", lambda s, y: 0.5 * (s.sigmoid() - y) ** 2),
    "huber": ("identity", partial(functional.huber_loss, reduction="none")),
    "hinge": ("identity", lambda s, y: functional.margin_ranking_loss(s, 0 * s, y, margin=1, reduction="none")),
    "binary_cross_entropy": ("sigmoid", partial(functional.binary_cross_entropy_with_logits, reduction="none")),
    "cross_entropy": ("softmax", lambda s, y: -y * s.log_softmax(-1)),
    "perceptron": (None, lambda s, y: ((s > 0).to(s) - y) * s),
}
_EPS = 1e-3  # with Adam's usual 1e-8, the rounding of a gradient near 0 decides a whole step in float32
# Our options, and torch's optimiser.
OPTIMIZERS = {
    "sgd": ({}, torch.optim.SGD),
    "decay": ({"weight_decay": 0.1}, partial(torch.optim.SGD, weight_decay=0.1)),
    "momentum": ({"momentum": 0.6}, partial(torch.optim.SGD, momentum=0.6)),
    "nesterov": ({"optimizer": "nesterov", "momentum": 0.5}, partial(torch.optim.SGD, momentum=0.5, nesterov=True)),
    "adam": ({"optimizer": rp.adam(eps=_EPS)}, partial(torch.optim.Adam, eps=_EPS)),
    "adamw": (
        {"optimizer": rp.adam(eps=_EPS, decoupled=True), "weight_decay": 0.1},
        partial(torch.optim.AdamW, eps=_EPS, weight_decay=0.1),
    ),
    "adam with no mean": (
        {"optimizer": rp.adam((0, 0.9), _EPS)},
        partial(torch.optim.Adam, betas=(0.0, 0.9), eps=_EPS),
    ),
    "rmsprop": (
        {"optimizer": rp.rmsprop(0.9, _EPS), "momentum": 0.3},
        partial(torch.optim.RMSprop, alpha=0.9, eps=_EPS, momentum=0.3),
    ),
    "rprop": ({"optimizer": "rprop"}, torch.optim.Rprop),
}
_L1, _CLIP_NORM = 0.01, 0.1
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}  # as a share of a tensor's change, or of a loss


class Outcome(NamedTuple):
    weights: torch.Tensor
    losses: dict


@dataclass(frozen=True)
class Case:
    sizes: tuple
    rows: int
    batch_size: int | None
    members: int = 0  # of a sweep; 0 is one net
    seed: int = 0
    dtype: torch.dtype = torch.float64
    method: str = "delta"
    optimizer: str = "sgd"
    activation: str = "tanh"
    loss: str = "squared"
    bias: bool = True
    frozen: bool = False  # whether the first matrix is
    weighted: bool = False
    validation: str | None = None  # "rows" or, in a sweep, "masks"
    order: str = "shared"  # "own", or "fixed" for no shuffling
    epochs: int = 2
    threads: int = 2
    registers: tuple = (32, 12)
    feedback: str = "exact"
    knob: str | None = None  # "rates", "l1" or "clip_norm"
    own_tables: bool = False  # in a sweep
    source: bool = False  # whether rows are drawn; the table then only says how many
    own_rule: bool = False  # the delta rule again, written as a user's rule

    @cached_property
    def data(self):
        generator = torch.Generator().manual_seed(self.seed)
        uniform, count = partial(torch.rand, generator=generator, dtype=self.dtype), max(self.members, 1)

        def table(rows):
            y = uniform(rows, self.sizes[-1])
            coded = {"cross_entropy": y / y.sum(1, keepdim=True), "perceptron": y.round(), "hinge": 2 * y.round() - 1}
            return self.inputs(uniform, rows), coded.get(self.loss, y)

        weights, masks = uniform(count, self.rows) * (uniform(count, self.rows) > 0.3), uniform(count, self.rows) < 0.3
        weights[:, :2], masks[:, 0], masks[:, 1] = 1, True, False  # some weight on each side of a mask
        return {"training": table(self.rows), "rows": table(self.rows // 2 + 3), "weights": weights, "masks": masks}

    def table(self, member):
        x, y = self.data["training"]
        return (x.roll(member, 0) * (1 - member / 100), y.roll(2 * member, 0)) if self.own_tables else (x, y)

    def draw(self, rows):
        x = torch.randn(rows, self.sizes[0], dtype=self.dtype) / 2
        return x, (x[:, :1] + torch.rand(rows, self.sizes[-1], dtype=self.dtype)).sigmoid()

    def given_rows(self):
        if self.source:
            return (self.draw,)
        tables = [self.table(member) for member in range(self.members)]
        return map(torch.stack, zip(*tables, strict=True)) if self.own_tables else self.data["training"]

    def inputs(self, uniform, rows):
        return 2 * uniform(rows, self.sizes[0]) - 1

    @property
    def lr(self):
        """A run that is not stable magnifies rounding, whatever computes it."""
        return 0.5 / max(*self.sizes, 25) / (4 if self.optimizer.startswith(("adam", "rmsprop", "rprop")) else 1)

    def net(self, member=0):
        """A frozen matrix is the same in all members."""
        options = {"seed": self.seed + member, "dtype": self.dtype}
        if self.loss == "perceptron":
            return rp.Perceptron(self.sizes[0], **options)
        net = rp.MLP(self.sizes, activation=self.activation, output=LOSSES[self.loss][0], bias=self.bias, **options)
        if self.frozen:
            net.layers[0].weight.requires_grad_(False).copy_((self.net() if member else net).layers[0].weight)
        return net

    def options(self):
        options = {"lr": self.lr, "epochs": self.epochs, "batch_size": self.batch_size, "method": self.method}
        options |= {"engine": "kernel" if self.method == "delta" else "compiled", "loss": self.loss}
        options |= {"shuffle": self.order != "fixed", "shuffle_seed": self.seed} | OPTIMIZERS[self.optimizer][0]
        options |= {"feedback": self.feedback, "learning_rule": _delta_rule if self.own_rule else None}
        options |= {"steps_per_epoch": self.rows // self.batch_size} if self.source else {}
        rates = {"lr": {"": self.lr, "layers.0": self.lr / 3}}
        options |= {"rates": rates, "l1": {"l1": _L1}, "clip_norm": {"clip_norm": _CLIP_NORM}, None: {}}[self.knob]
        if self.members and self.order == "own":
            options["shuffle_seed"] = [self.seed + member for member in range(self.members)]
        if self.weighted:
            options["row_weights"] = self.data["weights"] if self.members else self.data["weights"][0]
        if self.validation:
            options["validation" if self.validation == "rows" else "validation_masks"] = self.data[self.validation]
        return options

    def by_the_kernel(self, threads, **changes):
        """Each member's outcome."""
        options = self.options() | changes
        with (
            patch.object(torch, "get_num_threads", lambda: threads),
            patch.object(layout, "vector_registers", lambda: self.registers),
        ):
            if self.members:
                result = self.sweep(n_jobs=threads, **options)
                table = result.table.filter(["loss", "validation_loss"])
                return [Outcome(flat(result.net(k)), dict(table.loc[k])) for k in range(self.members)]
            run = rp.train(self.net(), *self.given_rows(), **options)
        losses = {"loss": run.loss, "running": run.losses, "updates": run.updates}
        if self.validation:
            losses |= {"training curve": run.training_losses, "curve": run.validation_losses}
        return [Outcome(flat(run.net), losses)]

    def sweep(self, **options):
        starts = [self.net(member) for member in range(self.members)]
        return rp.sweep(starts[0], *self.given_rows(), starts=starts, **options)

    def row_losses(self, net, x, y):
        *hidden, last = (layer for layer in net.modules() if isinstance(layer, nn.Linear))
        outputs = []
        for layer in (*hidden, last):
            s = layer(x if self.feedback == "exact" else x.detach())
            for k, a in enumerate(outputs if self.feedback != "exact" else ()):
                if layer is last if self.feedback == "direct" else a is x:
                    s = s + (a - a.detach()) @ (layer.weight.sign() if self.feedback == "sign" else net.matrices[k]).T
            outputs.append(x := ACTIVATIONS[self.activation](s))
        terms = LOSSES[self.loss][1](s, y)
        if self.loss == "perceptron":  # it reports its mistakes
            terms = terms - terms.detach() + ((s > 0) != y)
        return terms.sum(1)

    def table_losses(self, net, x, y):
        return self.row_losses(net, x, y)

    def by_torch(self, member):
        """In float64, from the same numbers. Of retroprop's training it takes only the order of the rows."""
        net, (x, y), seed = self.net(member).double(), map(_widened, self.table(member)), self._seed(member)
        shape = None if self.feedback == "exact" else Architecture.of(self.sizes)
        drawn = draw_feedback(self.feedback, shape, np.array([seed]), torch.ones(1, dtype=self.dtype))
        net.matrices = [matrix[0].double() for matrix in drawn]
        trained = {name: part for name, part in net.named_parameters() if part.requires_grad}
        slower = "layers.0." if self.knob == "rates" else "none"
        groups = [
            {"params": part, "lr": self.lr / (3 if name.startswith(slower) else 1)} for name, part in trained.items()
        ]
        optimizer = OPTIMIZERS[self.optimizer][1](groups, lr=self.lr)
        weights = self.data["weights"][member].double() if self.weighted else torch.ones(self.rows).double()
        held_out = self.data["masks"][member] & (self.validation == "masks")
        weights = weights / weights[~held_out].mean()

        def mean_loss(rows):
            return ((self.table_losses(net, x, y) * weights)[rows].sum() / weights[rows].sum()).item()

        losses = {"running": [], "training curve": [], "curve": [], "updates": 0}
        for epoch in range(self.epochs):
            total = 0
            for rows in self._order(member, epoch).split(self.batch_size or self.rows):
                rows = rows[~held_out[rows]]
                if weights[rows].any():
                    optimizer.zero_grad()
                    if self.source:
                        noise = torch.tensor([seed, losses["updates"] + 1]).int().unbind()
                        with Drawing(Draws(noise, len(rows), SOURCE)):
                            x, y = (part.double().repeat(self.rows // len(rows), 1) for part in self.draw(len(rows)))
                    summed = (self.row_losses(net, x[rows], y[rows]) * weights[rows]).sum()
                    penalty = _L1 * sum(part.abs().sum() for part in trained.values()) if self.knob == "l1" else 0
                    (summed / len(rows) + penalty).backward()
                    if self.knob == "clip_norm":
                        nn.utils.clip_grad_norm_(trained.values(), _CLIP_NORM)
                    optimizer.step()
                    total += summed.item()
                    losses["updates"] += 1
            losses["running"].append(total / self.rows)
            losses["training curve"].append(mean_loss(~held_out))
            own_rows = self.table_losses(net, *map(_widened, self.data["rows"])).mean().item()
            losses["curve"].append(mean_loss(held_out) if self.validation == "masks" else own_rows)
        return Outcome(flat(net), losses | {"loss": mean_loss(~held_out), "validation_loss": losses["curve"][-1]})

    def _seed(self, member):
        return self.seed + member * (self.order == "own")

    def _order(self, member, epoch):
        if self.order == "fixed" or self.source:
            return torch.arange(self.rows)
        seeds = np.array([self._seed(member)])
        return torch.from_numpy(Orders(seeds, self.rows)(range(epoch, epoch + 1))[0, 0]).long()

    def assert_right_on_any_number_of_threads(self):
        print(self)
        found = self.by_the_kernel(self.threads)
        self.assert_matches_torch(found)
        assert same_bits(found, self.by_the_kernel(1))

    def assert_matches_torch(self, outcomes):
        tolerance, epsilon = TOLERANCE[self.dtype], torch.finfo(self.dtype).eps
        for member in sorted({0, len(outcomes) // 2, len(outcomes) - 1}):
            found, expected, start = outcomes[member], self.by_torch(member), self.net(member)
            ends = np.cumsum([0, *(part.numel() for part in start.parameters())])
            for number, part in enumerate(slice(*pair) for pair in pairwise(ends)):
                wanted = expected.weights[part]
                change = (wanted - flat(start)[part]).abs().max()
                rounding = epsilon * wanted.abs().max() * (expected.losses["updates"] + 1)  # of each stored weight
                error = (found.weights[part] - wanted).abs().max()
                assert error <= tolerance * change + rounding * (change > 0), f"member {member}, parameter {number}"
            for name, value in found.losses.items():
                if self.source and name in ("loss", "training curve"):  # these are of a sample
                    continue
                np.testing.assert_allclose(value, expected.losses[name], tolerance, err_msg=f"member {member}, {name}")


def _delta_rule(layers, y):
    return [(layer.deltas.T @ layer.inputs, layer.deltas.sum(0)) for layer in layers]


def _widened(table):
    return table.double() if table.is_floating_point() else table


def same_bits(first, second):
    return all(
        torch.equal(a.weights, b.weights) and all(np.array_equal(a.losses[name], b.losses[name]) for name in a.losses)
        for a, b in zip(first, second, strict=True)
    )
