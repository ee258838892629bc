"""A live Policy as a file, as a run's start and as its teacher."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from flame_rl import InputError
from flame_rl.connectors import FrameStack
from flame_rl.training.run_groups import read_groups
from recording import record, train

ENV = "CartPole-v1"
SMALL = {"envs": 2, "horizon": 8, "hidden": (8,), "decay_lr": False}
USES = pytest.mark.parametrize(("algorithm", "keyword"), [("ppo", "init"), ("distill", "teacher")])


def assert_same_weights(first, second):
    assert first._weights.keys() == second._weights.keys()
    for key, weights in first._weights.items():
        np.testing.assert_array_equal(weights, second._weights[key])


def test_a_saved_policy_loads_as_it_was():
    policy = train("ppo", ENV, **SMALL).policy
    flame_rl.save_policy(policy, "new/policy.safetensors")
    assert_same_weights(policy, flame_rl.load_policy("new/policy.safetensors"))
    with pytest.raises(InputError, match=r"ends in \.safetensors"):
        flame_rl.save_policy(policy, "policy.zip")
    with pytest.raises(InputError, match="takes a Policy"):
        flame_rl.save_policy("run", "policy.safetensors")


@USES
def test_a_run_keeps_a_copy_and_resumes_only_with_that_policy(algorithm, keyword):
    policy, other = (train("ppo", ENV, seed=seed, **SMALL).policy for seed in (1, 2))
    how = {keyword: policy} | SMALL
    alone = train(algorithm, ENV, iterations=3, **how)
    train(algorithm, ENV, out="run", **how)
    shutil.move("run", "moved")
    flame_rl.resume("moved", iterations=2, workers=0, quiet=True)
    with pytest.raises(InputError, match=f"another policy as its {keyword}"):
        train(algorithm, ENV, out="moved", resume=True, iterations=3, **how | {keyword: other})
    resumed = train(algorithm, ENV, out="moved", resume=True, iterations=3, **how)
    assert_same_weights(alone.policy, resumed.policy)


@USES
def test_seeds_of_one_policy_are_one_group(algorithm, keyword):
    how = {keyword: train("ppo", ENV, **SMALL).policy} | SMALL
    for seed in (0, 1):
        train(algorithm, ENV, out=f"runs/{seed}", seed=seed, **how)
    assert len(read_groups(["runs"], "policy_loss")[0]) == 1


def test_a_refused_run_leaves_no_copy():
    with pytest.raises(InputError, match="for another env"):
        train("ppo", "Acrobot-v1", out="run", init=train("ppo", ENV, **SMALL).policy)
    assert not Path("run").exists()


def test_a_start_without_a_critic_is_warned_of(caplog):
    policy = train("ppo", ENV, out="first", **SMALL).policy
    train("ppo", ENV, init="first", **SMALL)
    train("distill", ENV, init=policy, teacher=policy, **SMALL)
    assert "no critic" not in caplog.text
    train("ppo", ENV, init=policy, **SMALL)
    assert "no critic" in caplog.text
    assert flame_rl.check(ENV, init=policy).ok


def test_a_stable_baselines3_file_is_named_for_what_it_is():
    with zipfile.ZipFile("ppo.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.9.2")
    for call in (
        lambda: flame_rl.load_policy("ppo.zip"),
        lambda: train("ppo", ENV, init="ppo.zip"),
        lambda: train("distill", ENV, teacher="ppo.zip"),
    ):
        with pytest.raises(InputError, match=r"is a Stable-Baselines3 model.*from_sb3"):
            call()


def test_a_learner_sees_the_zeros_that_a_stack_acted_on():
    connectors = [FrameStack(3, zeros=True)]
    _, (seen,) = record(ENV, envs=1, connectors=connectors, normalize_observations=False)
    assert (seen.inputs[:3] == 0).sum(dim=1).tolist() == [8, 4, 0]
    np.testing.assert_allclose(seen.log_probs, seen.log_probs_again, atol=1e-5)
