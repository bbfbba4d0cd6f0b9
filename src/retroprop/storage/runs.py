"""A run as a checkpoint, to and from a header and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from retroprop.storage.container import Tensors
from retroprop.storage.formulas import reference, resolve
from retroprop.storage.nets import pack_net, unpack_net
from retroprop.training.config import Config
from retroprop.training.records.history import History
from retroprop.training.run import Checkpoint, Run
from retroprop.training.state import Counters, State

_FACTS = ("engine", "best_epoch", "updates", "seconds", "compile_seconds", "notes")
_CURVES = ("losses", "training_losses", "validation_losses")
_FORMULAS = ("optimizer", "loss", "schedule", "learning_rule")
_STATE = ("weights", "optimizer_state", "kept")
_VERSION_1_NAMES = {"run.memory": "run.optimizer_state", "run.ledger.loss": "run.counters.running_loss"}


def pack_run(run: Run, tensors: Tensors) -> dict[str, Any]:
    assert run.checkpoint
    measured = {"loss": run.loss, "validation_loss": run.validation_loss} if run.measured else {}
    state, batch, batching, watched_digest, row_weights, training_digest, steps = run.checkpoint
    tensors |= {f"run.history.{k}": values.contiguous() for k, values in enumerate(run.history.values())}
    tensors |= {"run.moments": run.history.updates} if run.history else {}
    tensors |= {f"run.{name}": getattr(state, name)[0] for name in _STATE}
    tensors |= {
        f"run.counters.{name}": torch.tensor(entry[0], device="cpu") for name, entry in state.counters._asdict().items()
    }
    tensors |= {
        f"run.measured.{name}": torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in measured.items()
    }
    tensors |= {} if row_weights is None else {"run.row_weights": row_weights}
    tensors |= {
        f"run.{name}": torch.tensor(curve, device="cpu")
        for name in _CURVES
        if (curve := getattr(run, name)) is not None
    }
    recipe = {
        name: reference(value) if name in _FORMULAS and value else value for name, value in vars(run.recipe).items()
    }
    return {
        "net": pack_net(run.net, tensors),
        "recipe": recipe,
        "status": "interrupted" if run.status == "running" else run.status,
        "place": [batch, batching, watched_digest],
        "training_digest": training_digest,
        "steps": steps,
        "history": list(run.history),
        "audit": list(run.audit.items()),
        **{name: getattr(run, name) for name in _FACTS},
    }


def unpack_run(header: dict[str, Any], tensors: Tensors, own: Sequence[Any], module: nn.Module | None) -> Run:
    stored = header["recipe"]
    recipe = Config(**stored | {name: resolve(stored[name], own) for name in _FORMULAS if stored.get(name)})
    if header["version"] == 1:
        tensors = {_VERSION_1_NAMES.get(name, name.replace(".ledger.", ".counters.")): t for name, t in tensors.items()}
    table = np.array([[tensors[f"run.counters.{name}"].item() for name in Counters._fields]])
    weights, optimizer_state, kept = (tensors[f"run.{name}"][None] for name in _STATE)
    state = State(weights, optimizer_state, kept, table, np.array([recipe.shuffle_seed]))
    batch, batching, watched_digest = header["place"]
    facts = {name: header[name] for name in _FACTS}
    facts |= {name: tensors[f"run.{name}"].numpy() for name in _CURVES if f"run.{name}" in tensors}
    return Run(
        unpack_net(header["net"], tensors, own, module=module),
        recipe,
        header["status"],
        audit=dict(header["audit"]),
        history=History(
            tensors.get("run.moments", ()),
            {name: tensors[f"run.history.{k}"] for k, name in enumerate(header.get("history", ()))},
        ),
        checkpoint=Checkpoint(
            state,
            batch,
            tuple(batching),
            watched_digest,
            tensors.get("run.row_weights"),
            header.get("training_digest", 0),
            header.get("steps", header["updates"]),
        ),
        measured={name.removeprefix("run.measured."): t.item() for name, t in tensors.items() if ".measured." in name},
        **facts,
    )
