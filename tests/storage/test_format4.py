"""Files of format 4 must load for ever. Fix the reader rather than make them again.

They were made by: PYTHONPATH=tests scripts/dev python tests/storage/test_format4.py
"""

import json
import shutil
from pathlib import Path

import pytest

import flame_rl
from batched_envs import Gusty, widen

STORED = Path(__file__).with_name("format4")
TINY = {"envs": 2, "groups": 1, "hidden": (3,), "horizon": 8, "overlap": True, "eval_every": 1}
ON_A_DEVICE = {
    "sac": {"warm_up": 8, "minibatch": 4, "intensity": 1, "connectors": ["FrameStack(2)"]}
}


def continued(folder):
    row = flame_rl.resume(folder, iterations=5, workers=0).metrics[-1]
    return {key: row[key] for key in ("iteration", "reward/near", "eval_return_mean")}


def test_a_batched_run_goes_on_from_its_arrays_parameters_and_calls():
    shutil.copytree(STORED / "gusty", "run")
    recorded = json.loads((STORED / "gusty.json").read_text())
    assert continued("run") == pytest.approx(recorded, rel=1e-3)


def test_the_stored_env_has_the_curriculums_parameters():
    env = flame_rl.make_env(STORED / "gusty", allow_imports=True)
    assert max(abs(env.reset(seed=seed)[0]).max() for seed in range(30)) > 1.3


@pytest.mark.parametrize("algorithm", ON_A_DEVICE)
def test_a_run_on_a_device_goes_on_from_its_tensors_and_its_replay(algorithm):
    shutil.copytree(STORED / f"device_{algorithm}", "run")
    recorded = json.loads((STORED / f"device_{algorithm}.json").read_text())
    assert continued("run") == pytest.approx(recorded, rel=1e-3)


def make(name, algorithm, **settings):
    if (STORED / name).exists():
        return
    how = {"iterations": 3, "eval_episodes": 2, "callbacks": [widen]}
    flame_rl.train(algorithm, Gusty, **TINY | settings, **how, out=STORED / name, workers=0)
    for spare in ("checkpoints/00000000.safetensors", ".flame"):
        (STORED / name / spare).unlink()
    shutil.copytree(STORED / name, STORED / "copy")
    (STORED / f"{name}.json").write_text(json.dumps(continued(STORED / "copy")) + "\n")
    shutil.rmtree(STORED / "copy")


if __name__ == "__main__":
    make("gusty", "ppo")
    for algorithm, own in ON_A_DEVICE.items():
        make(f"device_{algorithm}", algorithm, engine="device", device="cpu", overlap=False, **own)
