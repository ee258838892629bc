"""Fine-tuning: a new run starts from another's networks and normalizer."""

import shutil

import gymnasium
import numpy as np
import pytest
import torch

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


REPLAY = {"envs": 4, "horizon": 8, "warm_up": 32, "minibatch": 16, "intensity": 2, "capacity": 500}
HERE = {"workers": 0, "quiet": True}


def fit(algorithm, env, **settings):
    return flame_rl.train(algorithm, env, **{"iterations": 2} | REPLAY | HERE | settings)


def attributes(folder, name, checkpoint=START):
    found = part(tensors(folder, checkpoint), f"learner.attributes.{name}.")
    return list(found.values())


class Motor(gymnasium.Env):
    """It pays the torque that it is given."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, low=-1.0, high=1.0):
        self.action_space = gymnasium.spaces.Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.np_random.uniform(-1, 1)]), {}

    def step(self, action):
        return np.float32([0]), float(action[0]), True, False, {}


def torque(run):
    return run.policy.act(np.float32([0.5]), deterministic=True)[0]


def test_an_action_keeps_its_value_under_other_bounds_unless_told_to_stretch():
    source = train(Motor, out="source", lr=0.02)
    assert 0.05 < torque(source) < 1
    wider = {"env_kwargs": {"low": -2.0, "high": 6.0}, "init": "source", "lr": 0, "iterations": 1}
    assert torque(train(Motor, **wider)) == pytest.approx(torque(source), abs=0.05)
    assert torque(resume(iterations=2)) == pytest.approx(torque(source), abs=0.05)
    stretched = train(Motor, **wider, action_range=[], out="stretched")
    assert torque(stretched) == pytest.approx(2 + 4 * torque(source), abs=0.1)


def test_a_squashed_policy_keeps_its_actions_within_narrower_bounds_and_refuses_wider():
    source = fit("sac", Motor, out="source", lr=0.02)
    narrower = fit("sac", Motor, env_kwargs={"low": -0.9, "high": 0.99}, init="source", lr=0)
    assert torque(narrower) == pytest.approx(torque(source), abs=0.02)
    with pytest.raises(InputError, match=r"through tanh.*action_range=\[\]"):
        fit("sac", Motor, env_kwargs={"high": 4.0}, init="source")


@pytest.mark.parametrize("given", [[[1, 0]], [0, 1], [[0, 1], [0, 1]], "wide", [[0, np.inf]]])
def test_a_range_that_is_none_is_refused(given):
    with pytest.raises(InputError, match="action_range needs a finite"):
        train(Motor, action_range=given)


def test_crossq_takes_its_critics_with_their_widths():
    fit("crossq", Motor, critic_hidden=(5,), hidden=(4,), out="source")
    fit("crossq", Motor, init="source", out="run")
    last = "checkpoints/00000002.safetensors"
    assert attributes("run", "critics") == attributes("source", "critics", last)


def test_the_critics_of_a_clone_are_left_behind():
    data = flame_rl.collect(Motor, None, 20, workers=0)
    clone = {"data": data, "actor": "sac", "steps": 3, "hidden": (8,), "eval_every": 0}
    flame_rl.train("iql", Motor, out="clone", **clone, **HERE)
    fit("sac", Motor, init="clone", out="folder")
    fit("sac", Motor, init="clone/policy.safetensors", out="file")
    assert outcome("folder") == outcome("file")


@pytest.mark.parametrize("init", ["source", "source/policy.safetensors"])
def test_dqn_acts_by_the_policy_that_it_starts_from(init):
    source = fit("dqn", Match, out="source", dueling=False, epsilon=0, iterations=4)
    agreed = []

    def compare(run, metrics, episodes):
        for episode in episodes:
            chosen = source.policy.act_batch(episode.observations[:-1], deterministic=True)
            agreed.extend(chosen == episode.actions)

    fit("dqn", Match, init=init, lr=0, epsilon=0, warm_up=50, callbacks=[compare])
    assert np.mean(agreed) > 0.9


class TwoHeads:
    """Its networks are in a list, and it has a bare parameter and a target."""

    Settings = flame_rl.Settings

    def __init__(self, settings, task):
        self.actor = task.make_actor()
        self.anchor = task.make_target(self.actor)
        self.critics = [task.make_critic(), task.make_critic()]
        self.log_alpha = torch.zeros(1, requires_grad=True)

    def update(self, experience, progress):
        for parameter in (self.log_alpha, *self.critics[1].parameters(), *self.actor.parameters()):
            parameter.data.add_(1)


def test_an_own_algorithm_takes_all_that_it_learns_and_its_targets_follow():
    how = {"iterations": 1, "horizon": 2, "hidden": (4,)} | HERE
    flame_rl.train(TwoHeads, Match, out="source", **how)
    flame_rl.train(TwoHeads, Match, init="source", seed=1, out="run", **how)
    for name in ("critics", "log_alpha"):
        assert attributes("run", name) == attributes(
            "source", name, "checkpoints/00000001.safetensors"
        )
    assert attributes("run", "anchor") == list(part(tensors("source"), "weights.actor.").values())
