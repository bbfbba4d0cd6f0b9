"""A breast cancer diagnosis, stopped on a validation set and judged on a test set."""

import argparse

import torch
from sklearn.metrics import classification_report

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/diagnosis", help="where the logs and figures go")
options = parser.parse_args()

train, validation, (test_x, test_y) = rp.datasets.breast_cancer()
net = rp.MLP([30, 4, 1], init="book", seed=options.seed, dtype=torch.float64)
recipe = {"lr": 0.4, "epochs": 10 if options.quick else 200, "shuffle": False, "patience": 20}
run = rp.train(net, *train, validation=validation, log_dir=options.out, **recipe)

print(run.message)
print(classification_report(test_y, (net(test_x) > 0.5).double(), target_names=["benign", "malignant"]))
print("Figures:", rp.figures.save({"losses": rp.figures.loss_curves(run)}, options.out))
