"""A user's own module, to and from a header and tensors. Its code is not saved, so `load` must be given it."""

from typing import Any

from torch import Tensor, nn

from retroprop.storage.container import Tensors
from retroprop.storage.formulas import MissingFormula


def pack_module(module: nn.Module, tensors: Tensors, prefix: str) -> dict[str, Any]:
    state = module.state_dict()
    if stray := next((name for name, value in state.items() if not isinstance(value, Tensor)), None):
        raise ValueError(f"a saved file holds only tensors, so it cannot hold this module's {stray!r}")
    tensors |= {f"{prefix}module.{name}": value for name, value in state.items()}
    return {"module": type(module).__name__}


def unpack_module(header: dict[str, Any], tensors: Tensors, module: nn.Module | None, prefix: str) -> nn.Module:
    """The module changes only if all its tensors fit."""
    if module is None:
        raise MissingFormula(
            f"it holds the weights of your own {header['module']}; pass one in: rp.load(path, module=...)"
        )
    stored = {
        name.removeprefix(f"{prefix}module."): t for name, t in tensors.items() if name.startswith(f"{prefix}module.")
    }
    return with_state(module, stored)


def with_state(module: nn.Module, stored: Tensors) -> nn.Module:
    theirs, ours = (
        {name: (tuple(t.shape), t.dtype) for name, t in state.items()} for state in (stored, module.state_dict())
    )
    if name := next((name for name in (*theirs, *ours) if theirs.get(name) != ours.get(name)), None):
        found, wanted = ("{} in {}".format(*side[name]) if name in side else "missing" for side in (theirs, ours))
        raise MissingFormula(f"{name!r} is {found} in the file, and {wanted} in this {type(module).__name__}")
    module.load_state_dict(stored)
    return module
