"""Files of format 2 must load for ever. Fix the reader rather than make them again.

They were made by: PYTHONPATH=tests scripts/dev python tests/storage/test_format2.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from flame_rl.training.config_file import merge_with_file
from small_runs import outcome

STORED = Path(__file__).with_name("format2")
TINY = {"envs": 2, "groups": 1, "hidden": (3,), "max_episode_steps": 12, "lr": 0.02}
REPLAY = {"horizon": 8, "warm_up": 0, "minibatch": 8, "intensity": 1, "capacity": 30}
MEMORY = {"memory_size": 2, "sequence": 4}
RUNS = {
    "r2d2": {"algorithm": "r2d2", "env": "CartPole-v1", **TINY, **REPLAY, **MEMORY},
    "sac": {"algorithm": "sac", "env": "Pendulum-v1", **TINY, **REPLAY},
    "pgpe": {"algorithm": "pgpe", "env": "Pendulum-v1", "population": 4, "max_episode_steps": 5},
    "league": {"algorithm": "ppo", "env": "toy_games:Nim", **TINY, "horizon": 8}
    | {"league": {"patience": 2, "league_exploiters": 0}, "policies": {"dice": "random"}},
    "guessed": {"algorithm": "ppo", "env": "guessed:Market", "network": "guessed:compiled"}
    | TINY
    | {"horizon": 8},
}


def draws(folder):
    """The policy's actions, and their log-probabilities, in one short episode."""
    policy, env = flame_rl.load_policy(folder, allow_imports=True), RUNS[Path(folder).name]["env"]
    episode, *_ = flame_rl.collect(
        env, policy, 1, max_episode_steps=6, workers=0, deterministic=True
    )
    memory = episode.get_extras("memory").ravel().tolist() if "r2d2" in str(folder) else []
    return [*episode.actions.ravel().tolist(), *episode.get_extras("log_prob").tolist(), *memory]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_policy_acts_as_recorded(name):
    recorded = json.loads((STORED / "recorded.json").read_text())[name]
    np.testing.assert_allclose(draws(STORED / name), recorded, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_where_it_was(name):
    shutil.copytree(STORED / name, name)
    before = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    run = flame_rl.resume(name, iterations=3, workers=0)
    assert (run.metrics[:2], run.metrics[2]["iteration"]) == (before, 3)
    if "replayed_steps" in before[1]:
        assert 0 < run.metrics[2]["replayed_steps"] - before[1]["replayed_steps"] < 16 + 8
    if name == "league":
        assert {"main@0", "main@2", "dice"} <= run.policies.keys()


@pytest.mark.parametrize(
    ("name", "path"), [("r2d2", "dqn:R2D2"), ("sac", "sac:SAC"), ("pgpe", "pgpe:PGPE")]
)
def test_a_run_that_names_one_of_our_modules_resumes(name, path):
    shutil.copytree(STORED / name, "plain")
    config, path = (
        Path(shutil.copytree(STORED / name, name), "config.toml"),
        f"flame_rl.algorithms.{path}",
    )
    config.write_text(config.read_text().replace(f'"{name}"', f'"{path}"'))
    flame_rl.resume(name, iterations=3, workers=0)
    flame_rl.resume(name, algorithm=name if name == "r2d2" else path, iterations=4, workers=0)
    for iterations in (3, 4):
        flame_rl.resume("plain", iterations=iterations, workers=0)
    assert outcome(name) == outcome("plain")


def test_a_run_keeps_its_guesses_when_it_is_resumed_repeated_or_started_from(caplog):
    shutil.copytree(STORED / "guessed", "run")
    runs = [flame_rl.resume("run", iterations=n, workers=0) for n in (3, 4)]
    assert "does not obey the mask in the env's action_masks" in caplog.text
    runs.append(flame_rl.train(**RUNS["guessed"], iterations=1, init=STORED / "guessed", workers=0))
    repeated = merge_with_file({"algorithm": "ppo"}, STORED / "guessed/config.toml")
    runs.append(flame_rl.train(**repeated, workers=0))
    assert [run.policy.connectors.env_to_policy for run in runs] == [[]] * 4
    new = flame_rl.train(**RUNS["guessed"], iterations=1, workers=0)
    assert len(new.policy.connectors.env_to_policy) == 2


def make():
    shutil.rmtree(STORED, ignore_errors=True)
    for name, arguments in RUNS.items():
        folder = flame_rl.train(**arguments, iterations=2, out=STORED / name, workers=0).folder
        for spare in ("checkpoints/00000000.safetensors", "checkpoints/best.safetensors", ".flame"):
            (folder / spare).unlink(missing_ok=True)
    recorded = {name: draws(STORED / name) for name in RUNS}
    (STORED / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    make()
