"""docs/api.md lists every public name, member and parameter, and no member that is not there."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
MODULES = ["flame_sdk", "flame_rl", "flame_rl.connectors"]
MODULES += ["flame_rl.algorithms.api", "flame_rl.algorithms.losses"]
PROTOCOL = {"state_dict", "load_state_dict"}


def words(text):
    return {word for code in re.findall("`([^`]+)`", text) for word in re.findall(r"\w+", code)}


def rows_of(name):
    return "\n".join(re.findall(rf"^\| `{name}` \|.*", PAGE, re.M))


def own_methods(kind):
    """Less those that a public base class has."""
    inherited = {name for base in kind.__mro__[1:] for name in vars(base)}
    members = {name for name, value in vars(kind).items() if hasattr(type(value), "__get__")}
    return {name for name in members - inherited - PROTOCOL if not name.startswith("_")}


@pytest.mark.parametrize("path", MODULES)
def test_all_that_is_public_is_listed(path):
    module, listed = importlib.import_module(path), words(SECTIONS[path])
    assert set(module.__all__) <= listed
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value):
            assert inspect.signature(value).parameters.keys() <= listed, name
        elif inspect.isclass(value):
            assert own_methods(value) <= words(rows_of(name)), name


@pytest.mark.parametrize("path", MODULES)
def test_each_listed_member_exists(path):
    module = importlib.import_module(path)
    for name in module.__all__:
        if inspect.isclass(kind := getattr(module, name)) and not issubclass(kind, Exception):
            source = "".join(inspect.getsource(x) for x in kind.__mro__ if "flame" in x.__module__)
            for row in rows_of(name).splitlines():
                for member in words(row.split("|")[-2]):
                    assert re.search(rf"(def |self\.|^    ){member}\b", source, re.M), member
