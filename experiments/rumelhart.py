"""Rumelhart, Hinton and Williams (1986): mirror symmetry, and telling a T from a C with shared receptive fields.

Each task is swept over many seeds, since some starts fail. The first start that learns is then trained both ways.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/rumelhart", help="where the logs and the figure go")
options = parser.parse_args()


def symmetry():
    """All 64 rows of six bits. Eight read the same backwards."""
    x = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 6)
    return x, (x == x.flip(1)).all(1, keepdim=True).float()


def two_hidden_units():
    net = nn.Sequential(nn.Linear(6, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid()).double()
    for parameter in net.parameters():
        nn.init.uniform_(parameter, -0.3, 0.3)
    return net


def letters(places):
    """A T and a C of five squares each, in four turns, at these places on a 10×10 grid. The target is 1 for a T."""
    shapes = torch.tensor([[[1.0, 1, 1], [0, 1, 0], [0, 1, 0]], [[1, 1, 0], [1, 0, 0], [1, 1, 0]]])
    turned = torch.cat([shapes.rot90(turns, (1, 2)) for turns in range(4)])[:, None]
    x = torch.cat([functional.pad(turned, (left, 7 - left, top, 7 - top)) for top, left in places])
    return x, torch.tensor([[1.0], [0.0]]).repeat(len(x) // 2, 1)


class SharedFields(nn.Module):
    """Each hidden unit sees 3×3 squares through the same weights. The output gives all of them one weight."""

    def __init__(self):
        super().__init__()
        self.field, self.output = nn.Conv2d(1, 1, 3).double(), nn.Linear(1, 1).double()
        nn.init.constant_(self.field.bias, -3)  # or the empty fields, which are most, would saturate the output

    def forward(self, x):
        return self.output(self.field(x).sigmoid().sum((2, 3))).sigmoid()


def both_ways(name, build, x, y, **recipe):
    recipe |= {"batch_size": None, "shuffle": False, "momentum": 0.9, "target_loss": 0.001}
    recipe |= {"epochs": 20} if options.quick else {}
    result = rp.sweep(build, x, y, seeds=range(8 if options.quick else 256), **recipe)
    learned = result.table[result.table["status"] == "converged"]
    print(f"{name}: {len(learned)} of {len(result)} starts learned it within {recipe['epochs']:,} epochs.")
    seed = int(learned["seed"].min()) if len(learned) else 0
    torch.manual_seed(seed)
    both = rp.compare(build(), x, y, log_dir=f"{options.out}/{name}", **recipe)
    print(f"From seed {seed}:\n{both}")
    return both.delta.net


def report(net, x, y, what):
    print(f"{((net(x.double()) > 0.5) == y).sum()} of {len(x)} {what} are right.\n")


# A rate of 0.1 on the sum of the 64 rows' errors is 6.4 on their mean.
mirror = both_ways("symmetry", two_hidden_units, *symmetry(), lr=6.4, epochs=5000)
report(mirror, *symmetry(), "rows")

fields = both_ways("T-C", SharedFields, *letters([(2, 2)]), lr=0.5, epochs=20_000)
report(fields, *letters([(2, 2)]), "letters")
report(fields, *letters([(top, left) for top in range(2, 6) for left in range(2, 6)][1:]), "letters at new places")

figure = Figure((9, 3), layout="constrained")
shown = {"Symmetry: each hidden unit's weights": mirror[0].weight, "T-C: the shared field": fields.field.weight[0, 0]}
for ax, (title, weights) in zip(figure.subplots(1, 2, width_ratios=[2, 1]), shown.items(), strict=True):
    reach = 1.5 * weights.abs().max().item()
    ax.imshow(weights.detach(), "RdBu_r", vmin=-reach, vmax=reach)
    for row, values in enumerate(weights.tolist()):
        for column, value in enumerate(values):
            ax.text(column, row, f"{value:.1f}", ha="center", va="center")
    ax.set(title=title, xticks=[], yticks=[])
print("Figure:", rp.figures.save({"rumelhart": figure}, options.out))
