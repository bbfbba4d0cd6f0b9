"""The reference names all that is public, with the arguments that it really has."""

import inspect
import re
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import typer

import retroprop as rp
from retroprop.cli.main import app
from retroprop.training.config import Config

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "reference.md").read_text("utf-8")
NEVER_BUILT_BY_USERS = {
    "Comparison",
    "GradientReport",
    "History",
    "Interrupted",
    "Layer",
    "Run",
    "Signals",
    "SweepResult",
}


def arguments_of(name):
    """As the reference writes them: with their defaults, and without `self` or types."""
    parameters = inspect.signature(attrgetter(name)(rp)).parameters
    plain = [each.replace(annotation=each.empty) for each in parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def functions_of(module):
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if inspect.isfunction(getattr(module, name))]
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, function in functions if function.__module__ == module.__name__ and name[0] != "_"]


def commands(command=None, name="retroprop"):
    """Each command's options by its full name. An option has all its spellings."""
    command = command or typer.main.get_command(app)
    options = [{*each.opts, *each.secondary_opts} for each in command.params if each.param_type_name == "option"]
    found = {name: options} if name != "retroprop" else {}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def test_every_public_name_is_there_with_its_real_arguments():
    written = dict(re.findall(r"`rp\.([\w.]+)(\([^`]*\))`", REFERENCE))
    assert written == {name: arguments_of(name) for name in written}

    assert [name for name in rp.__all__ if not re.search(rf"`rp\.{name}\b", REFERENCE)] == []
    modules = {name: module for name in rp.__all__ if isinstance(module := getattr(rp, name), ModuleType)}
    wanted = set(rp.__all__) - set(modules) - NEVER_BUILT_BY_USERS
    wanted |= {f"{name}.{function}" for name, module in modules.items() for function in functions_of(module)}
    assert wanted - set(written) == set()


def test_the_recipes_options_are_all_listed_and_explained():
    options = {field.name for field in fields(Config)}
    listed = re.search(r"`\*\*recipe` stands for (.*?)\n\n", REFERENCE, re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == options

    section = (DOCS / "training.md").read_text("utf-8").split("\n## Options")[1].split("\n## ")[0]
    explained = {name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in cell.split(", ")}
    arguments = set(inspect.signature(rp.train).parameters) - {"net", "x", "y", "recipe"}
    assert explained == {f"`{name}`" for name in options | arguments}


def test_every_command_is_there_with_its_real_options():
    file_options = re.search(r"The \*file options\*.*?\.\n", REFERENCE, re.DOTALL)[0]
    rows = re.findall(r"^\| `(retroprop(?: [a-z]+)+).*\|(.*)\|$", REFERENCE, re.MULTILINE)
    written = {name: set(re.findall(r"--[\w-]+", cell.replace("file options", file_options))) for name, cell in rows}
    real = commands()
    assert written.keys() == real.keys()
    for name, options in real.items():
        assert written[name] - set().union(*options) == set(), name
        assert [spellings for spellings in options if not spellings & written[name]] == [], name
