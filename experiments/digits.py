"""The clock's digits with the book's recipe, and then on a display whose segments flicker."""

import argparse

import torch

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/digits", help="where the logs and figures go")
options = parser.parse_args()

x, y = rp.datasets.digits()
net = rp.MLP([7, 4, 4, 4], init="book", seed=options.seed, dtype=torch.float64)
run = rp.train(net, x, y, lr=0.4, epochs=100 if options.quick else 8000, shuffle=False, log_dir=options.out)
print(run.message)

shown, wanted = x.repeat(1000, 1), y.repeat(1000, 1)
flips = torch.rand(shown.shape, generator=torch.Generator().manual_seed(options.seed)) < 0.1
noisy = torch.where(flips, 1 - shown, shown)
for display, rows in {"a clean display": shown, "each segment flipped one time in ten": noisy}.items():
    print(f"{((net(rows) > 0.5) == wanted).all(1).double().mean():.1%} right with {display}")
print("With the flips, no reader can expect more than 74.002% (Breiman).")

figures = {"clean": rp.figures.clock_digits(net, x, y), "noisy": rp.figures.clock_digits(net, noisy[:30], wanted[:30])}
print("Figures:", rp.figures.save(figures, options.out))
