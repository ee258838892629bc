"""Files of format 3 must load for ever. Fix the reader rather than make them again.

They were made by: PYTHONPATH=examples/td3:tests scripts/dev python tests/storage/test_format3.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import flame_rl
from toy_envs import ImageCue, Line

STORED = Path(__file__).with_name("format3")
TINY = {"envs": 2, "groups": 1, "hidden": (3,), "max_episode_steps": 12, "lr": 0.02, "horizon": 8}
REPLAY = {"warm_up": 0, "minibatch": 8, "intensity": 1, "capacity": 30}


def actions(folder):
    policy = flame_rl.load_policy(folder)
    return [policy.act([0.6, 0.8, speed], deterministic=True).item() for speed in (-1.0, 0.0, 1.0)]


def test_a_deterministic_policy_acts_as_recorded():
    recorded = json.loads((STORED / "recorded.json").read_text())
    np.testing.assert_allclose(actions(STORED / "td3"), recorded, atol=1e-5)


def test_a_run_that_stopped_in_evaluation_finishes_that_iteration(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/td3")
    shutil.copytree(STORED / "td3", "run")
    steps = []
    count = [lambda run, metrics, episodes: steps.append(sum(map(len, episodes)))]
    run = flame_rl.resume("run", eval_env="Pendulum-v1", callbacks=count, workers=0)
    assert [row["iteration"] for row in run.metrics] == [1, 2, 3]
    assert {"value_loss", "eval_return_mean"} <= run.metrics[1].keys()
    assert steps == [16, 16]


class TinyImageCue(ImageCue):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 1), np.uint8)

    def show(self):
        return super().show()[2:10, 2:10, :1]


def log_probs_of_pixels():
    policy = flame_rl.load_policy(STORED / "pixels.safetensors")
    return flame_rl.collect(TinyImageCue, policy, 4, workers=0).table["extras"]["log_prob"].tolist()


def test_a_shared_encoder_with_standardized_pixels_acts_as_recorded():
    recorded = json.loads((STORED / "pixels.json").read_text())
    np.testing.assert_allclose(log_probs_of_pixels(), recorded, atol=1e-4)


FROM_DATA = {
    "iql": {"data": "", "steps_per_iteration": 2, "minibatch": 8, "eval_every": 0},
    "crossq": REPLAY | {"demos": "", "her": True, "critic_hidden": (3,)},
}


def with_data(settings, data):
    return {name: data for name in ("data", "demos") if name in settings}


@pytest.mark.parametrize("name", FROM_DATA)
def test_a_run_that_learned_from_a_dataset_knows_it_again_and_continues(name):
    shutil.copytree(STORED / name, "run")
    given = with_data(FROM_DATA[name], STORED / "line")
    row = flame_rl.resume("run", iterations=3, **given, workers=0).metrics[-1]
    recorded = json.loads((STORED / f"{name}.json").read_text())
    assert (row["iteration"], row["value_loss"]) == (3, pytest.approx(recorded, rel=1e-3))


def test_an_overlapped_run_on_cartpole_finishes_the_episodes_that_were_in_flight(caplog):
    shutil.copytree(STORED / "overlap", "run")
    row = flame_rl.resume("run", iterations=4, workers=0).metrics[-1]
    recorded = json.loads((STORED / "overlap.json").read_text())
    assert {key: row[key] for key in recorded} == pytest.approx(recorded, rel=1e-3)
    assert "could not be rebuilt" not in caplog.text


class Interrupting(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action):
        raise KeyboardInterrupt


def make():
    shutil.rmtree(STORED, ignore_errors=True)
    how = {"iterations": 3, "eval_env": Interrupting, "eval_every": 2, "eval_episodes": 1}
    try:
        flame_rl.train(
            "td3:TD3", "Pendulum-v1", **TINY, **REPLAY, **how, out=STORED / "td3", workers=0
        )
    except KeyboardInterrupt:
        for spare in ("checkpoints/00000000.safetensors", ".flame"):
            (STORED / "td3" / spare).unlink()
    (STORED / "recorded.json").write_text(json.dumps(actions(STORED / "td3")) + "\n")


def make_pixels():
    how = TINY | {"iterations": 2, "standardize_pixels": True, "lr": 0.003, "workers": 0}
    with tempfile.TemporaryDirectory() as out:
        flame_rl.train("ppo", TinyImageCue, out=out, **how)
        shutil.copy(Path(out, "policy.safetensors"), STORED / "pixels.safetensors")
    (STORED / "pixels.json").write_text(json.dumps(log_probs_of_pixels()) + "\n")


def make_from_data():
    env = {"env": Line, "env_kwargs": {"continuous": True}, "workers": 0}
    data = list(flame_rl.collect(**env, episodes=3, out=STORED / "line"))
    for name, settings in FROM_DATA.items():
        given, out = with_data(settings, data), STORED / name
        flame_rl.train(name, **env, **TINY, **settings | given, iterations=2, out=out)
        for spare in ("checkpoints/00000000.safetensors", ".flame"):
            (out / spare).unlink()
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(out, copy, dirs_exist_ok=True)
            row = flame_rl.resume(copy, iterations=3, **given, workers=0).metrics[-1]
        (STORED / f"{name}.json").write_text(json.dumps(row["value_loss"]) + "\n")


def make_overlap():
    how = TINY | REPLAY | {"overlap": True, "workers": 0}
    flame_rl.train("dqn", "CartPole-v1", **how, iterations=2, out=STORED / "overlap")
    for spare in ("checkpoints/00000000.safetensors", ".flame"):
        (STORED / "overlap" / spare).unlink()
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(STORED / "overlap", copy, dirs_exist_ok=True)
        row = flame_rl.resume(copy, iterations=4, workers=0).metrics[-1]
    kept = {key: row[key] for key in ("episodes", "return_mean", "value_loss")}
    (STORED / "overlap.json").write_text(json.dumps(kept) + "\n")


def make_sweeps():
    """tests/experiments continues them."""
    how = TINY | {"iterations": 3, "horizon": 32, "seeds": 1, "workers": 0}
    grid = {"vary": {"epochs": [1]}, "eval_env": "CartPole-v1", "eval_episodes": 1}
    flame_rl.sweep("ppo", "CartPole-v1", **how, **grid, out=STORED / "grid")
    search = {"vary": {"epochs": [1, 2]}, "trials": 2}
    flame_rl.sweep("ppo", "CartPole-v1", **how, **search, out=STORED / "search")
    for name in ("grid", "search"):
        for lock in (STORED / name).glob("**/.flame"):
            for spare in [lock, *sorted(lock.parent.glob("checkpoints/0*"))[:-1]]:
                spare.unlink()


if __name__ == "__main__":
    make()
    make_pixels()
    make_from_data()
    make_overlap()
    make_sweeps()
