"""Every mode's losses and returns stay near recorded ones. Unlike bits, these hold on any CPU.

After a change that is meant to alter them, record them again:

    PYTHONPATH=tests scripts/dev python tests/training/test_traces.py
"""

import json
import tempfile
from pathlib import Path

import pytest

from flame_rl.algorithms import ALGORITHMS
from training_modes import MODES, train

RECORDED = Path(__file__).with_name("traces.json")


def trace(mode, folder, lr_factor=1.0):
    rows = train(mode, folder, lr_factor)
    names = {key for row in rows for key in row if key.endswith(("_loss", "return_mean"))}
    return {
        name: [row[name] for row in rows if row.get(name) is not None] for name in sorted(names)
    }


def recorded(mode):
    columns = json.loads(RECORDED.read_text())[mode]
    return {name: pytest.approx(values, rel=1e-3, abs=1e-5) for name, values in columns.items()}


@pytest.mark.parametrize("mode", MODES)
def test_losses_and_returns_follow_the_recorded_trace(mode):
    assert trace(mode, "run") == recorded(mode)


@pytest.mark.parametrize("mode", ["ppo", "dqn", "sac"])
def test_another_learning_rate_leaves_the_trace(mode):
    assert trace(mode, "run", lr_factor=1.05) != recorded(mode)


def test_every_algorithm_has_a_mode():
    assert {settings["algorithm"] for settings in MODES.values()} == set(ALGORITHMS)


if __name__ == "__main__":
    lines = []
    for mode in MODES:
        with tempfile.TemporaryDirectory() as folder:
            columns = trace(mode, folder)
        rounded = {k: [float(f"{x:.6g}") for x in values] for k, values in columns.items()}
        lines.append(f'"{mode}": {json.dumps(rounded)}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
