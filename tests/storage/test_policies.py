import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import flame_rl
from drivers import drive
from flame_rl.connectors import FrameStack
from flame_rl.errors import InputError
from flame_rl.storage import tensors
from small_runs import train

ACT = """
import json, sys, flame_rl
policy = flame_rl.load_policy("run")
print([policy.act(obs, deterministic=True).tolist() for obs in json.load(sys.stdin)])
assert "torch" not in sys.modules
"""
NETWORK = """
import pathlib, torch
pathlib.Path("imported").touch()
def build(observation_space, output_space):
    return torch.nn.Linear(observation_space.shape[0], output_space.shape[0])
"""


def test_a_new_process_gives_the_trainers_own_actions_for_raw_observations():
    run = train("Pendulum-v1", connectors=[FrameStack(3)], lr=0.1)
    observations = np.random.default_rng(0).uniform(-1, 1, (6, 3)).tolist()
    expected = [run.policy.act(obs, deterministic=True).tolist() for obs in observations]
    printed = subprocess.check_output(
        [sys.executable, "-c", ACT], input=json.dumps(observations), text=True
    )
    assert json.loads(printed) == expected
    assert len({action for (action,) in expected}) > 1


def test_a_checkpoint_is_chosen_by_its_iteration():
    settings = {"decay_lr": False, "checkpoint_every": 1, "keep_checkpoints": 3}
    train("Pendulum-v1", **settings)
    short = train("Pendulum-v1", **settings, iterations=2, out="short").policy
    second, last = (flame_rl.load_policy("run", n).act([1, 0, 0], True) for n in (2, "latest"))
    assert second == short.act([1, 0, 0], True) != last
    with pytest.raises(InputError, match=r"no checkpoint 1\. Choose from: 2, 3, 4"):
        flame_rl.load_policy("run", 1)


def test_loading_imports_no_module_that_the_file_names_unless_allowed(monkeypatch, tmp_path):
    Path("own_network.py").write_text(NETWORK)

    def main():
        sys.path.append(str(tmp_path))
        train(network="own_network:build")

    assert drive(main).stderr == ""
    Path("imported").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"own_network:build.*network=.*allow_imports"):
        flame_rl.load_policy("run")
    assert not Path("imported").exists()
    assert flame_rl.load_policy("run", allow_imports=True).act([1, 0, 0]) in (0, 1)


def test_a_network_without_an_import_path_must_be_passed_again():
    def build(observation_space, output_space):
        return torch.nn.Linear(3, output_space.shape[0])

    run = train(network=build)
    with pytest.raises(InputError, match="Pass network="):
        flame_rl.load_policy("run", allow_imports=True)
    policies = run.policy, flame_rl.load_policy("run", network=build)
    for policy in policies:
        policy.reset(seed=0)
    ours, loaded = ([policy.act([1, step, 0]) for step in range(30)] for policy in policies)
    assert ours == loaded


@pytest.mark.parametrize("part", ["defaults", "connectors"])
@pytest.mark.parametrize("pipeline", ["env_to_policy", "policy_to_env", "learner"])
def test_no_part_of_a_policy_file_imports_a_module_unasked(part, pipeline, monkeypatch):
    content = tensors.read(train().folder / "policy.safetensors")
    content["blueprint"][part][pipeline].append("planted:Connector()")
    tensors.write(Path("planted.safetensors"), content)
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    if (part, pipeline) == ("connectors", "learner"):  # Acting needs none of those.
        flame_rl.load_policy("planted.safetensors")
    else:
        with pytest.raises(InputError, match="allow_imports"):
            flame_rl.load_policy("planted.safetensors")
    assert not Path("imported").exists()
