"""The series x·sin(x) with a held-out part: stopping at the first rise, beside patience."""

import argparse

import torch
from sklearn.metrics import r2_score

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/series", help="where the logs and figures go")
options = parser.parse_args()

train, validation, (test_x, test_y) = rp.datasets.series_split()
recipe = {"lr": 0.4, "epochs": 1000 if options.quick else 10_000, "shuffle": False}
runs = {}
for rule, patience in {"patience": 2000, "first rise": 1}.items():
    net = rp.MLP([1, 5, 5, 1], init="book", seed=options.seed, dtype=torch.float64)
    runs[rule] = rp.train(net, *train, validation=validation, patience=patience, log_dir=options.out, **recipe)
    print(f"{rule}: test R² {r2_score(test_y, net(test_x).detach()):.3f}. {runs[rule].message}")

nets = {rule: run.net for rule, run in runs.items()}
figures = {
    "fits": rp.figures.fitted_series(nets, *train, held_out=(test_x, test_y)),
    "losses": rp.figures.loss_curves(runs),
}
print("Figures:", rp.figures.save(figures, options.out))
