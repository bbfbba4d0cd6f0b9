"""Rosenblatt's rule beside random search, on AND, OR and XOR."""

import argparse

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/perceptron", help="where the logs and figures go")
options = parser.parse_args()

epochs, figures = 20 if options.quick else 1000, {}
for name, (x, y) in {"AND": rp.datasets.and_(), "OR": rp.datasets.or_(), "XOR": rp.datasets.xor()}.items():
    for rule, optimizer in {"rosenblatt": "sgd", "random": "random"}.items():
        net = rp.Perceptron(2, seed=options.seed)
        run = rp.train(net, x, y, optimizer=optimizer, epochs=epochs, shuffle=False)
        print(f"{name}, {rule}: {run.message}")
        figures[f"{name}-{rule}"] = rp.figures.decision_regions(net, x, y, title=f"{name}, {rule}")
print("Figures:", rp.figures.save(figures, options.out))
