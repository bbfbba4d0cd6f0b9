"""Keeps a sweep's finished blocks in a folder, so that a killed sweep goes on from them."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from retroprop.files import write_atomically
from retroprop.formulas.schedules import rate_factors
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.training.job import Job
from retroprop.training.sweeps.blocks import Outcome
from retroprop.training.sweeps.grid import Grid

_VERSION = 1
_ARRAYS = ("members", "weights", "curves")


class BlockFolder:
    def __init__(self, path: str | Path, grid: Grid) -> None:
        self.path = Path(path).expanduser()
        self.path.mkdir(parents=True, exist_ok=True)
        manifest = self.path / "sweep.json"
        content = json.dumps({"format": "retroprop sweep", "version": _VERSION, "fingerprint": _fingerprint(grid)})
        if not manifest.exists():
            write_atomically(manifest, content.encode())
        elif manifest.read_bytes() != content.encode():
            raise ValueError(
                f"{str(self.path)!r} holds a different sweep, with other data or options; use a new folder"
            )
        self._prefix = f"block-{json.loads(content)['fingerprint'][:8]}"

    def outcomes(self) -> Iterator[Outcome]:
        """The finished blocks, of whatever size they were cut to."""
        for path in sorted(self.path.glob(f"{self._prefix}-*.safetensors")):
            try:
                with safetensors.safe_open(path, "np") as file:
                    arrays, facts = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
            except safetensors.SafetensorError:  # a damaged block is simply trained again
                continue
            members, weights, curves = (arrays.pop(name) for name in _ARRAYS)
            yield Outcome(members, weights, arrays, curves, facts["engine"], facts["note"])

    def save(self, outcome: Outcome) -> None:
        arrays = {name: np.ascontiguousarray(values) for name, values in outcome.columns.items()}
        arrays |= {name: getattr(outcome, name) for name in _ARRAYS}
        content = safetensors.numpy.save(arrays, {"engine": outcome.engine, "note": outcome.note})
        write_atomically(self.path / f"{self._prefix}-{outcome.members[0]}-{outcome.members[-1]}.safetensors", content)


def _fingerprint(grid: Grid) -> str:
    digest = hashlib.sha256(repr((grid.init, grid.replicates.size)).encode())
    arrays = [*grid.replicates[1:], *grid.data.training, *(grid.data.validation or ())]
    for setting in grid.settings:
        recipe = setting.recipe
        facts = (recipe.epochs, recipe.batch_size, recipe.shuffle, recipe.shuffle_seed, recipe.engine)
        digest.update(repr((setting.labels, facts, tuple(recipe.settings()))).encode())
    for job, *_ in grid.kinds:
        digest.update(repr((job.architecture, job.loss, job.rule, job.device.type)).encode())
        arrays += [
            rate_factors(job.schedule, range(int(grid.curve_epochs[-1]) if job.schedule else 0)),
            *_behaviour(job),
        ]
    for array in arrays:
        values = np.ascontiguousarray(
            array.cpu() if isinstance(array, torch.Tensor) else [] if array is None else array
        )
        digest.update(repr((values.shape, values.dtype.str)).encode() + values.tobytes())
    return digest.hexdigest()


def _behaviour(job: Job) -> list[torch.Tensor]:
    """What the formulas give at a few points, since an edited formula often keeps its name."""
    s = torch.linspace(-6, 6, 24, dtype=torch.float64)[None]
    y, values = torch.linspace(0, 1, 24, dtype=torch.float64)[None], []
    for layer in job.architecture.layers:
        values.append(a := layer.activation.value(s))
        values += [layer.activation.pass_back(s, a, y)] if job.method == "delta" else []
    values += [job.loss.value(y.flip(1), y)] + ([job.loss.slope(y.flip(1), y)] if job.method == "delta" else [])
    if isinstance(job.rule, UpdateRule):
        values += job.rule.apply(s, y - 0.5, Settings(*y[0, 1:5]), *[y] * job.rule.memory)
    return [torch.as_tensor(value).float() for value in values]  # float32 hides another CPU's last bits
