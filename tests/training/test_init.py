"""Fine-tuning: a new run starts from another's networks and normalizer."""

import shutil

import gymnasium
import pytest

import flame_rl
from faulty_envs import Match
from flame_rl.connectors import FrameStack
from flame_rl.errors import InputError
from flame_rl.storage import tensors as stored
from small_runs import outcome, resume, tensors, train

START = "checkpoints/00000000.safetensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("source")).folder


def part(found, prefix):
    chosen = {name: value for name, value in found.items() if name.startswith(prefix)}
    assert chosen
    return chosen


def test_networks_and_normalizer_are_taken_and_the_optimizer_and_counters_are_fresh(source):
    run = train(init=source, seed=1)
    start, end = tensors("run", START), tensors(source, "checkpoints/00000004.safetensors")
    for prefix in ("weights.actor.", "weights.connectors.", "learner.attributes.critic."):
        assert part(start, prefix) == part(end, prefix)
    assert stored.read(run.folder / START)["learner"]["attributes"]["optimizer"]["steps"] == 0
    assert (run.metrics[0]["iteration"], run.metrics[0]["env_steps"]) == (1, 32)


def test_a_policy_file_of_one_algorithm_starts_another(source):
    settings = {"hidden": (8,), "episodes_per_iteration": 4, "iterations": 1, "workers": 0}
    flame_rl.train("reinforce", Match, init=source / "policy.safetensors", out="run", **settings)
    assert part(tensors("run", START), "weights.") == part(tensors(source), "weights.")


def test_a_fine_tuned_run_resumes_without_its_source(source):
    shutil.copytree(source, "source")
    train(init="source", out="alone", decay_lr=False)
    train(init="source", iterations=2, decay_lr=False)
    shutil.rmtree("source")
    resume(iterations=4)
    assert outcome("run") == outcome("alone")


def test_a_requeued_run_keeps_to_the_source_that_it_started_from(source):
    train(init=source, iterations=1)
    with pytest.raises(InputError, match=r"init was .* and is now 'other'"):
        train(init="other", resume=True)
    assert len(train(init=f"{source}/", iterations=2, resume=True).metrics) == 2


def three_actions():
    env = Match()
    env.action_space = gymnasium.spaces.Discrete(3)
    return env


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "CartPole-v1"}, r"observation_space.*\(3,\).*\(4,\)"),
        ({"env": three_actions}, r"action_space.*Discrete\(2\).*Discrete\(3\)"),
        ({"hidden": (16,)}, r"hidden=\(8,\).*\(16,\)"),
        ({"connectors": [FrameStack(2)]}, "FrameStack"),
        ({"init": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_what_does_not_match_is_named(source, changes, message):
    with pytest.raises(InputError, match=message):
        train(**{"init": source} | changes)
