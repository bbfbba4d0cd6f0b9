"""Every public name, on each device, gives what it gives on the CPU."""

import inspect
import re
from contextlib import nullcontext
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from typer.main import get_command

import retroprop as rp
from retroprop.cli.main import app
from tests.devices import scenarios
from tests.devices.make_believe import make_believe
from tests.devices.scenarios import SCENARIOS

_NO_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")
WORLDS = [
    pytest.param("cuda", partial(make_believe, "cuda"), id="cuda"),
    pytest.param("cuda", partial(make_believe, "cuda", is_default=True), id="cuda_default", marks=pytest.mark.slow),
    pytest.param("mps", partial(make_believe, "mps"), id="mps", marks=pytest.mark.slow),
    pytest.param("mps", partial(make_believe, "mps", is_default=True), id="mps_default", marks=pytest.mark.slow),
    pytest.param("cuda", nullcontext, id="real_cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", partial(torch.device, "cuda"), id="real_cuda_default", marks=pytest.mark.gpu),
    pytest.param("mps", nullcontext, id="real_mps", marks=_NO_MPS),
]
SLOW = ("the_book", "commands", "figures", "estimators")
_on_the_cpu = {}


def numbers(name, device, folder):
    folder.mkdir()
    found = tree_leaves(SCENARIOS[name](device, folder))
    assert found
    return [np.asarray(part.detach().cpu() if isinstance(part, torch.Tensor) else part, float) for part in found]


@pytest.mark.filterwarnings("error:.*slower.*:RuntimeWarning", "error:.*not compiled.*:RuntimeWarning")
@pytest.mark.parametrize(("device", "world"), WORLDS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SCENARIOS])
def test_a_scenario_gives_the_cpus_numbers(name, device, world, tmp_path):
    if name not in _on_the_cpu:
        _on_the_cpu[name] = numbers(name, "cpu", tmp_path / "cpu")
    with world():
        found = numbers(name, device, tmp_path / device)
    for own, expected in zip(found, _on_the_cpu[name], strict=True):
        np.testing.assert_allclose(own, expected, rtol=2e-3, atol=2e-5)


def public_names(module):
    own = (name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__)
    for name in getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]:
        if not isinstance(thing := getattr(module, name), ModuleType):
            yield ("rp" if module is rp else module.__name__.rpartition(".")[2]) + f".{name}"
        elif module is rp:
            yield from public_names(thing)


def commands(group):
    for name, command in group.commands.items():
        yield from (f"{name} {own}" for own in commands(command)) if hasattr(command, "commands") else [name]


def test_every_public_name_and_command_has_a_scenario():
    source = inspect.getsource(scenarios)
    used = {".".join(pair) for pair in re.findall(r"(\w+)\.(?=(\w+))", source)}
    assert set(public_names(rp)) - used == set()
    assert set(commands(get_command(app))) - set(re.findall(r'command\(\s*"([a-z ]+)"', source)) == set()
