"""PROBEN1 (Prechelt 1994): our test error beside that of the report's table 10.

Both use RPROP, the activation x/(1+|x|), linear outputs, and the weights of least validation error.
"""

import argparse
from pathlib import Path

import retroprop as rp

PUBLISHED = {  # hidden layers, and the mean and deviation of the test error in percent
    "cancer1": ([4, 2], 1.38, 0.49),
    "card1": ([32], 14.05, 1.03),
    "diabetes1": ([32], 24.10, 1.91),
    "glass1": ([16, 8], 32.70, 5.34),
    "thyroid1": ([16, 8], 2.38, 0.35),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with the collection's .dt files")
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
options = parser.parse_args()
present = [name for name in PUBLISHED if (options.folder / f"{name}.dt").is_file()]
if not present:
    parser.error(f"{options.folder} has none of {', '.join(f'{name}.dt' for name in PUBLISHED)}")
runs, epochs = (3, 20) if options.quick else (60, 3000)

print("| set | hidden | ours, % | published, % |\n|---|---|---|---|")
for name in present:
    hidden, mean, deviation = PUBLISHED[name]
    (x, y), validation, (test_x, test_y) = rp.datasets.proben1(options.folder / f"{name}.dt")
    recipe = {"activation": "softsign", "optimizer": "rprop", "epochs": epochs, "patience": 200}
    result = rp.sweep([x.shape[1], *hidden, y.shape[1]], x, y, seeds=range(runs), validation=validation, **recipe)
    errors = 100 * (result.ensemble(runs).outputs(test_x).argmax(-1) != test_y.argmax(-1)).double().mean(1)
    layers = "+".join(map(str, hidden))
    print(f"| {name} | {layers} | {errors.mean():.2f} ± {errors.std():.2f} | {mean:.2f} ± {deviation:.2f} |")
