"""Keeps a sweep's finished blocks in a folder, so that a killed sweep goes on from them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retroprop import checksummed
from retroprop.compiler.fingerprint import describe
from retroprop.files import write_atomically
from retroprop.formulas.catalogue import name_of
from retroprop.formulas.schedules import rate_factors
from retroprop.networks.initialisation import starting_weights
from retroprop.training.config import Config
from retroprop.training.own_code import own_code
from retroprop.training.sweeps import version_1
from retroprop.training.sweeps.blocks import Outcome
from retroprop.training.sweeps.grid import Grid

_MANIFEST = "sweep.json"
_ARRAYS = ("members", "weights", "curves")
_HASHED_OTHERWISE = ("method", "optimizer", "loss", "lr", "momentum", "weight_decay", "schedule", "shuffle_seed")


def began_in_version_1(path: str | Path) -> bool:
    """Its members then share one order of rows, unless the call says otherwise."""
    return _version_1_fingerprint(_manifest(Path(path).expanduser())) is not None


class BlockFolder:
    def __init__(self, path: str | Path, grid: Grid) -> None:
        self.path, self.grid = Path(path).expanduser(), grid
        self.notes: set[str] = set()
        self.path.mkdir(parents=True, exist_ok=True)
        self._fingerprint, stored = _fingerprint(grid), _manifest(self.path)
        self._older = _version_1_fingerprint(stored)
        own = _digest(*version_1.facts(grid)) if stored.get("version") == 1 else self._fingerprint
        if stored and stored["fingerprint"] != own:
            raise ValueError(
                f"{str(self.path)!r} holds a different sweep, with other data, options or formulas; use a new folder"
            )
        if stored.get("version") != checksummed.VERSION:
            manifest = {"format": "retroprop sweep", "version": checksummed.VERSION, "fingerprint": self._fingerprint}
            write_atomically(self.path / _MANIFEST, json.dumps(manifest | {"version_1": self._older}).encode())

    def outcomes(self) -> Iterator[Outcome]:
        """The finished blocks, of whatever size they were cut to. A damaged one is left to be trained again."""
        seen = np.zeros(len(self.grid), bool)
        for fingerprint, read in ((self._fingerprint, self._read), (self._older, self._read_older)):
            for path in sorted(self.path.glob(f"block-{fingerprint[:8]}-*.safetensors")) if fingerprint else ():
                try:
                    outcome = read(path, seen)
                except ValueError as error:
                    self.notes.add(f"{error}; its members were trained again")
                    continue
                if len(outcome.members):
                    seen[outcome.members] = True
                    yield outcome

    def _read(self, path: Path, _: np.ndarray) -> Outcome:
        header, arrays = checksummed.read(path)
        if header.get("fingerprint") != self._fingerprint:
            raise ValueError(f"{str(path)!r} belongs to another sweep")
        members, weights, curves = (arrays.pop(name) for name in _ARRAYS)
        more = {name: arrays.pop(f"array.{k}") for k, name in enumerate(header.get("arrays", ()))}
        return Outcome(members, weights, arrays, curves, header["engine"], header["note"], more)

    def _read_older(self, path: Path, seen: np.ndarray) -> Outcome:
        return version_1.read_block(path, self.grid, seen)

    def save(self, outcome: Outcome) -> None:
        name = f"block-{self._fingerprint[:8]}-{outcome.members[0]}-{outcome.members[-1]}.safetensors"
        header = {"kind": "block", "fingerprint": self._fingerprint, "engine": outcome.engine, "note": outcome.note}
        arrays = {key: getattr(outcome, key) for key in _ARRAYS}
        arrays |= {f"array.{k}": np.ascontiguousarray(values) for k, values in enumerate(outcome.arrays.values())}
        checksummed.write(self.path / name, header | {"arrays": list(outcome.arrays)}, outcome.columns | arrays)


def _manifest(folder: Path) -> dict[str, Any]:
    if not (path := folder / _MANIFEST).exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        is_newer = stored["version"] > checksummed.VERSION
        bytes.fromhex(stored["fingerprint"] + (stored.get("version_1") or ""))
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{str(path)!r} is damaged, or is not a sweep's; delete it, or use a new folder") from None
    if is_newer:
        raise ValueError(
            f"{str(path)!r} has format version {stored['version']}, newer than this retroprop's; upgrade it"
        )
    return stored


def _version_1_fingerprint(manifest: dict[str, Any]) -> str | None:
    return manifest["fingerprint"] if manifest.get("version") == 1 else manifest.get("version_1")


def _fingerprint(grid: Grid) -> str:
    facts: list[Any] = [(_plain(grid.settings[0].origin.init), grid.replicates.size)]
    arrays = [*grid.replicates[1:], *grid.data.training, *(grid.data.validation or ())]
    for setting in grid.settings:
        names = ("epochs", "batch_size", "shuffle", "engine", "patience", "target_loss")
        facts.append((setting.labels, [getattr(setting.config, name) for name in names]))
        chosen = {field.name: getattr(setting.config, field.name) for field in fields(Config)}
        facts += [
            (name, _plain(value))
            for name, value in chosen.items()
            if name not in (*names, *_HASHED_OTHERWISE) and value != getattr(Config, name, None)
        ]
    for problem, config, _, origin, _ in grid.kinds:
        dense = problem.architecture.layers if problem.architecture else ()
        sizes = problem.architecture.sizes if problem.architecture else ()
        layers = [(*sizes, *problem.trainable), *(layer.has_bias for layer in dense)]
        formulas: Any = (*(layer.activation for layer in dense), config.loss, config.rule)
        formula_names = tuple(formula.name for formula in formulas)
        facts.append((layers, formula_names, problem.step, problem.device.type, own_code(problem)))
        arrays += [
            origin.frozen if origin.starts is None else origin.starts,
            rate_factors(
                config.schedule, range(int(grid.curve_epochs[-1]) + bool(config.updates) if config.schedule else 0)
            ).astype(np.float32),
        ]
        if callable(origin.init):
            arrays.append(starting_weights(problem.layers, grid.replicates.seeds[:1], origin.init))
        own = grid.own_rows.get(problem)
        arrays += [*(own.own_training or ()), *(own.own_validation or ())] if own else []
        arrays += problem.training if problem.stream else ()
    if grid.request:
        facts.append((grid.request.names, {name: describe(f) for name, f in grid.request.functions.items()}))
        arrays.append(grid.request.moments)
    for members in grid.members_of_kinds() if grid.earlier else ():
        earlier = grid.earlier(members, np.zeros(len(members), bool))  # type: ignore[misc]
        arrays += [earlier.weights, *earlier.progress.values()]
    return _digest(facts, arrays)


def _plain(value: Any) -> Any:
    """A function's text holds its address, which differs in each process."""
    return getattr(value, "name", None) or (name_of(value, "custom") if callable(value) else value)


def _digest(facts: Iterable[Any], arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256("".join(map(repr, facts)).encode())
    for array in arrays:
        values = np.ascontiguousarray(
            array.cpu() if isinstance(array, torch.Tensor) else [] if array is None else array
        )
        digest.update(repr((values.shape, values.dtype.str)).encode() + values.tobytes())
    return digest.hexdigest()
