"""`save` and `load`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from retroprop.storage import container
from retroprop.storage.formulas import MissingFormula
from retroprop.storage.nets import pack_net, unpack_net
from retroprop.storage.runs import pack_run, unpack_run
from retroprop.training.run import Run


def save(thing: Any, path: str | Path) -> None:
    """Writes a net, an ensemble, a run (as a checkpoint) or a fitted estimator to one safetensors file.

    The write is atomic: a kill in the middle leaves the old file whole.
    """
    tensors: container.Tensors = {}
    if isinstance(thing, nn.Module):
        header = {"kind": "net", "net": pack_net(thing, tensors)}
    elif isinstance(thing, Run):
        header = {"kind": "run", **pack_run(thing, tensors)}
    else:
        from retroprop.storage.table_models import TableModel, pack_table_model  # brings in scikit-learn

        if not isinstance(thing, TableModel):
            raise ValueError(f"save(thing, path) takes a net, a run or an estimator, not {type(thing).__name__}")
        header = {"kind": "estimator", **pack_table_model(thing, tensors)}
    container.write(path, header, tensors)


@torch.inference_mode(False)
def load(path: str | Path, *, formulas: Sequence[Any] = (), module: nn.Module | None = None) -> Any:
    """Reads what `save` wrote, onto the CPU. An `nn.Sequential` comes back as the equal `MLP`.

    A file holds no code, so any activation, loss, update rule or schedule of your own goes in `formulas`. For a
    module of your own, pass one as `module`: it takes the saved weights.
    """
    if module is not None and not isinstance(module, nn.Module):
        raise ValueError(f"module= takes an nn.Module that you have built, such as Net(), not {module!r}")
    header, tensors = container.read(path)
    try:
        if header["kind"] == "estimator":
            if module is not None:
                raise MissingFormula("it holds an estimator, which builds its own nets; leave module= out")
            from retroprop.storage.table_models import unpack_table_model

            return unpack_table_model(header, tensors, formulas)
        return (
            unpack_run(header, tensors, formulas, module)
            if header["kind"] == "run"
            else unpack_net(header["net"], tensors, formulas, module=module)
        )
    except MissingFormula as error:
        raise ValueError(f"cannot load {str(path)!r}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{str(path)!r} has a damaged header ({error!r})") from error
