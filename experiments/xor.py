"""XOR with the book's recipe, both ways from one start. About one seed in twenty fails."""

import argparse

import torch

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/xor", help="where the logs and figures go")
options = parser.parse_args()

x, y = rp.datasets.xor()
net = rp.MLP([2, 4, 4, 1], init="book", seed=options.seed, dtype=torch.float64)
epochs = 100 if options.quick else 8000
both = rp.compare(net, x, y, lr=0.4, epochs=epochs, shuffle=False, log_dir=options.out)

print(both)
print(f"{((both.delta.net(x) > 0.5) == y).sum()} of 4 rows are right.")
figures = {"overview": rp.figures.overview(both, x, y), "network": rp.figures.network(both.delta.net)}
print("Figures:", rp.figures.save(figures, options.out))
