"""Files of format 1 must load for ever. Fix the reader rather than make them again.

They were made by: scripts/dev python tests/storage/test_format1.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from flame_rl.connectors import FrameStack

STORED = Path(__file__).with_name("format1")


def recorded():
    return json.loads((STORED / "recorded.json").read_text())


def actions_of(policy, observations):
    return [policy.act(obs, deterministic=True).item() for obs in observations]


def summary_of(episode):
    totals = episode.observations, episode.actions, episode.rewards, episode.get_extras("log_prob")
    return [episode.seed, len(episode), episode.truncated, *(float(x.sum()) for x in totals)]


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_a_stored_policy_acts_as_recorded(checkpoint):
    policy = flame_rl.load_policy(STORED / "run", checkpoint)
    actions = actions_of(policy, recorded()["observations"])
    assert actions == pytest.approx(recorded()["actions"], abs=1e-4)


def test_a_stored_run_resumes_where_it_was():
    shutil.copytree(STORED / "run", "run")
    before = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    run = flame_rl.resume("run", iterations=3, workers=0)
    assert run.metrics[:2] == before
    assert (run.metrics[2]["iteration"], run.metrics[2]["env_steps"]) == (3, 48)
    actions = actions_of(run.policy, recorded()["observations"])
    assert actions != pytest.approx(recorded()["actions"], abs=1e-4)


def test_a_stored_dataset_reads_as_recorded():
    summaries = [summary_of(episode) for episode in flame_rl.load_episodes(STORED / "episodes")]
    np.testing.assert_allclose(summaries, recorded()["episodes"], rtol=0, atol=1e-4)


def make():
    shutil.rmtree(STORED, ignore_errors=True)
    both = {"env": "Pendulum-v1", "max_episode_steps": 6, "workers": 0}
    tiny = {"envs": 2, "groups": 1, "horizon": 8, "hidden": (4,), "iterations": 2, "lr": 0.02}
    tiny |= {"normalize_observations": True, "connectors": [FrameStack(2)], "epochs": 2}
    policy = flame_rl.train("ppo", out=STORED / "run", **both, **tiny).policy
    episodes = flame_rl.collect(policy=policy, episodes=2, out=STORED / "episodes", **both)
    observations = episodes[0].observations.tolist()
    record = {"observations": observations, "actions": actions_of(policy, observations)}
    record["episodes"] = [summary_of(episode) for episode in episodes]
    (STORED / "recorded.json").write_text(json.dumps(record) + "\n")
    for name in ("00000000", "best"):
        (STORED / f"run/checkpoints/{name}.safetensors").unlink()
    for lock in STORED.glob("*/.flame"):
        lock.unlink()


if __name__ == "__main__":
    make()
