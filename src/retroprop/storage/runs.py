"""A run as a checkpoint, to and from a header and tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from retroprop.formulas.stopping import Ledger
from retroprop.storage.container import Tensors
from retroprop.storage.formulas import reference, resolve
from retroprop.storage.nets import pack_net, unpack_net
from retroprop.training.population import Population
from retroprop.training.recipe import Recipe
from retroprop.training.run import Checkpoint, Run

_FACTS = ("engine", "best_epoch", "updates", "seconds", "compile_seconds", "notes")
_CURVES = ("losses", "validation_losses")
_FORMULAS = ("optimizer", "loss", "schedule")
_STATE = ("weights", "memory", "kept")


def pack_run(run: Run, tensors: Tensors) -> dict[str, Any]:
    assert run.checkpoint
    population, *place = run.checkpoint
    tensors |= {f"run.{name}": getattr(population, name)[0] for name in _STATE}
    tensors |= {f"run.ledger.{name}": entry for name, entry in zip(Ledger._fields, population.ledger[0], strict=True)}
    tensors |= {f"run.{name}": torch.tensor(curve) for name in _CURVES if (curve := getattr(run, name)) is not None}
    recipe = {
        name: reference(value) if name in _FORMULAS and value else value for name, value in vars(run.recipe).items()
    }
    return {
        "net": pack_net(run.net, tensors),
        "recipe": recipe,
        "status": "interrupted" if run.status == "running" else run.status,
        "place": place,
        "audit": list(run.audit.items()),
        **{name: getattr(run, name) for name in _FACTS},
    }


def unpack_run(header: dict[str, Any], tensors: Tensors, own: Sequence[Any]) -> Run:
    stored = header["recipe"]
    recipe = Recipe(**stored | {name: resolve(stored[name], own) for name in _FORMULAS if stored[name]})
    ledger = torch.stack([tensors[f"run.ledger.{name}"] for name in Ledger._fields])
    weights, memory, kept = (tensors[f"run.{name}"][None] for name in _STATE)
    batch, batching, validation_digest = header["place"]
    facts = {name: header[name] for name in _FACTS}
    facts |= {name: tensors[f"run.{name}"].numpy() for name in _CURVES if f"run.{name}" in tensors}
    return Run(
        unpack_net(header["net"], tensors, own),
        recipe,
        header["status"],
        audit=dict(header["audit"]),
        checkpoint=Checkpoint(
            Population(weights, memory, kept, ledger[None]), batch, tuple(batching), validation_digest
        ),
        **facts,
    )
