"""Draws the pictures of the README and of docs/book.md. To renew them: --out docs/images."""

import argparse
import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import retroprop as rp

PICTURES = {  # by experiment, each file's name and the figure that it holds
    "perceptron": {"perceptron": "and-lines"},
    "steps": {"plane": "and-plane"},
    "minimum": {"minimum": "local-minima"},
    "xor": {"xor-regions": "regions"},
    "digits": {"digits": "readings", "digits-network": "network"},
    "overfitting": {"overfitting": "fits"},
    "memorising": {"memorising": "fits"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", type=Path, default="runs/experiments/pictures", help="where the pictures go")
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
with TemporaryDirectory() as scratch:
    with chdir(scratch):
        exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    shutil.copy(Path(scratch) / "xor.png", options.out)

for result in rp.book.run_all(["steps"] if options.quick else list(PICTURES), seeds=0):
    for name, figure in PICTURES[result.name].items():
        result.figures[figure].savefig(options.out / f"{name}.png")
print("Pictures:", options.out)
