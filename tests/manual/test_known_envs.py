"""`check` passes on every env of Gymnasium, PettingZoo and MPE that can be built here."""

import importlib
import pkgutil
import warnings

import gymnasium
import pytest

import flame_rl

FAMILIES = ["mpe2", *(f"pettingzoo.{name}" for name in ("butterfly", "classic", "sisl"))]
GAMES = [
    f"{family}.{module.name}:{maker}"
    for family in FAMILIES
    for module in pkgutil.iter_modules(importlib.import_module(family).__path__)
    for maker in ("env", "parallel_env")
    if module.name.rpartition("_v")[2].isdigit()
]
IDS = [
    name
    for name, spec in gymnasium.registry.items()
    if str(spec.entry_point).startswith("gymnasium.")
]


@pytest.mark.parametrize("name", IDS + GAMES)
def test_it_passes(name):
    module, _, maker = name.rpartition(":")
    try:
        with warnings.catch_warnings(action="ignore"):
            (
                getattr(importlib.import_module(module), maker)()
                if module
                else gymnasium.make(name)
            ).close()
    except (ImportError, AttributeError, gymnasium.error.DependencyNotInstalled) as error:
        pytest.skip(f"It cannot be built: {error}")
    report = flame_rl.check(name)
    assert report.ok, report
