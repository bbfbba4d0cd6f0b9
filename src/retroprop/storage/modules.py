"""A user's own module, to and from a header and tensors. Its code is not saved, so `load` must be given it."""

from itertools import chain, count
from typing import Any

from torch import Tensor, nn

from retroprop.networks.inspection import apply_masks, inspect
from retroprop.storage.container import Tensors
from retroprop.storage.formulas import MissingFormula


def pack_module(module: nn.Module, tensors: Tensors, prefix: str) -> dict[str, Any]:
    state = module.state_dict()
    if stray := next((name for name, value in state.items() if not isinstance(value, Tensor)), None):
        raise ValueError(f"a saved file holds only tensors, so it cannot hold this module's {stray!r}")
    tensors |= {f"{prefix}module.{name}": value for name, value in state.items()}
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    return {"module": type(module).__name__, "frozen": frozen}


def unpack_module(header: dict[str, Any], tensors: Tensors, module: nn.Module | None, prefix: str) -> nn.Module:
    """The module changes only if all its tensors fit."""
    if module is None:
        raise MissingFormula(
            f"it holds the weights of your own {header['module']}; pass one in: rp.load(path, module=...)"
        )
    stored = {
        name.removeprefix(f"{prefix}module."): t for name, t in tensors.items() if name.startswith(f"{prefix}module.")
    }
    return _with_state(module, stored, header["frozen"])


def filled_from(net: nn.Module, module: nn.Module) -> nn.Module:
    """A plain net's file names its layers by number, so the module must have the same ones."""
    stored, given = inspect(net), inspect(module)
    if given.architecture is None:
        raise MissingFormula(f"it holds a plain net of dense layers, and this {type(module).__name__} is not one")
    theirs, ours = ([layer.activation for layer in side.plain_architecture.layers] for side in (stored, given))
    if theirs != ours:
        found, wanted = (", ".join(activation.name for activation in side) for side in (theirs, ours))
        raise MissingFormula(f"its activations are {found}, and this {type(module).__name__}'s are {wanted}")
    names = chain(given.parameters, (f"parameter {k}" for k in count()))
    parts = dict(zip(names, stored.parameters.values(), strict=False))
    return _with_state(module, dict(parts), [name for name, part in parts.items() if not part.requires_grad])


def _with_state(module: nn.Module, stored: Tensors, frozen: list[str]) -> nn.Module:
    theirs, ours = (
        {name: (tuple(t.shape), t.dtype) for name, t in state.items()} for state in (stored, module.state_dict())
    )
    if name := next((name for name in (*theirs, *ours) if theirs.get(name) != ours.get(name)), None):
        found, wanted = ("{} in {}".format(*side[name]) if name in side else "missing" for side in (theirs, ours))
        raise MissingFormula(f"{name!r} is {found} in the file, and {wanted} in this {type(module).__name__}")
    module.load_state_dict(stored)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
    apply_masks(module)
    return module
