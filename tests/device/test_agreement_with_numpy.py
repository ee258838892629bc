"""Both engines give the same steps and advantages, and draw from the same distributions."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from batched_envs import Chase
from device_runs import REPLAY, episodes_of, train
from flame_rl.algorithms.api import ReplaySettings, Settings
from flame_rl.connectors import FrameStack, PreviousAction, PreviousReward

ENGINES = {"device": {}, "auto": {"groups": 1, "workers": 0}}
TD3 = Path(__file__).parents[2] / "examples/td3/td3.py"
seen = []


class Scripted(Chase):
    """Nothing is drawn, and its episodes end in both ways."""

    observation_space, max_episode_steps = None, 7

    def setup(self):
        super().setup()
        self.count = self.xp.arange(self.num_envs) * 1.0

    def reset(self, mask):
        self.count[mask] += 7.3
        self.offset[mask] = self.xp.stack(
            [self.xp.sin(self.count), self.xp.cos(2 * self.count)], 1
        )[mask]

    def observe(self):
        return {"offset": self.offset, "secret": self.xp.cos(self.count)[:, None]}

    def step(self, actions):
        terms, _ = super().step(actions + 2 * self.offset)
        return terms, terms["near"] > -0.3


class Looks:
    """It acts with no noise, learns nothing, and notes what it would learn from."""

    Settings = Settings

    def __init__(self, settings, task):
        self.actor, self.critic = task.make_actor(log_std=-30), task.make_critic()
        self.actor.body.layers[-1].weight.data *= 30

    def update(self, experience, progress):
        values, finals = experience.values(self.critic)
        columns = [experience.inputs, experience.critic_inputs, experience.samples]
        columns += [experience.advantages(values, finals, 0.9, 0.8), experience.returns(0.9)]
        pieces = experience.episodes
        columns.append(np.concatenate([piece.rewards for piece in pieces]))
        for flag in ("terminated", "truncated", "start"):
            columns.append(np.repeat([getattr(x, flag) for x in pieces], [*map(len, pieces)]))
        order = np.argsort(
            np.concatenate([x.observations["offset"][:-1] @ [1, 0.37] for x in pieces])
        )
        seen.append(np.column_stack([np.asarray(x, float) for x in columns])[order])


@pytest.mark.parametrize("connectors", [[], [FrameStack(3), PreviousAction(), PreviousReward()]])
def test_rewards_endings_inputs_and_advantages_agree(connectors):
    found = {}
    for engine, how in ENGINES.items():
        seen.clear()
        how = how | {"connectors": connectors, "critic_keys": ["secret"], "stagger_episodes": False}
        tiny = {"envs": 6, "horizon": 11, "iterations": 4, "quiet": True}
        run = flame_rl.train(Looks, Scripted, engine=engine, device="cpu", **tiny, **how)
        found[engine] = np.concatenate(seen), run.metrics[-1]
    (ours, our_row), (theirs, their_row) = found.values()
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    assert ours[:, -3].any() and ours[:, -2].any() and not ours[:, -3].all()  # noqa: PT018
    for name in ("env_steps", "episodes", "reward/near", "reward/effort"):
        assert our_row[name] == pytest.approx(their_row[name], rel=1e-4)


class Replays(Looks):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        pass

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.replay = task.make_replay()

    def update(self, experience, progress):
        for steps in self.replay.minibatches(experience, progress):
            columns = *steps.inputs(), steps.samples, steps.returns, steps.discounts
            seen.append(np.column_stack([x.numpy() for x in columns]))


def test_replay_gives_the_same_transitions():
    found = []
    for engine, how in ENGINES.items():
        seen.clear()
        how = how | {"n_step": 3, "warm_up": 0, "intensity": 60, "normalize_observations": False}
        how |= {"stagger_episodes": False, "connectors": [FrameStack(2)], "iterations": 3}
        train(Scripted, Replays, engine=engine, out=engine, **how)
        found.append(np.unique(np.concatenate(seen), axis=0))
    distances = abs(found[0][:, None] - found[1][None]).max(axis=2)
    assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) < 1e-4
    assert len(found[0]) > 3 * 48


class Still(flame_rl.BatchedEnv):
    params, max_episode_steps = {"kind": ""}, 5

    def setup(self):
        box, choice = spaces.Box(2, 6, (2,)), spaces.Discrete(3, start=1)
        mixed = spaces.Dict(choice=spaces.MultiDiscrete([2, 3]), box=box)
        self.action_space = {"box": box, "choice": choice, "mixed": mixed}[self.params["kind"]]

    def reset(self, mask):
        pass

    def observe(self):
        return self.zeros(2) + 30

    def step(self, actions):
        return self.zeros(), False


@pytest.mark.parametrize(
    ("algorithm", "kind", "more"),
    [
        ("ppo", "mixed", {}),
        ("sac", "box", REPLAY),
        ("sac", "box", REPLAY | {"warm_up": 0}),
        ("dqn", "choice", REPLAY | {"warm_up": 0, "epsilon": 0.3, "explore_for": 0.0}),
        ("td3", "box", REPLAY | {"warm_up": 0}),
    ],
)
def test_actions_are_drawn_from_the_same_distribution(algorithm, kind, more):
    algorithm = runpy.run_path(TD3)["TD3"] if algorithm == "td3" else algorithm
    moments, warm_up = [], {"warm_up": 10**4} if more.get("warm_up") else {}
    more = more | warm_up | ({"intensity": 1e-6, "capacity": 10**4} if more else {"epochs": 1})
    for engine, how in ENGINES.items():
        how = how | {"envs": 256, "iterations": 2, "lr": 1e-9, "normalize_observations": False}
        pieces, _ = episodes_of(
            Still, algorithm, engine=engine, out=engine, env_kwargs={"kind": kind}, **how, **more
        )
        actions = [x.actions for x in pieces]
        if kind == "mixed":
            actions = [np.hstack([x["box"], x["choice"]]) for x in actions]
        log_probs = np.concatenate([x.get_extras("log_prob") for x in pieces])
        columns = torch.tensor(np.column_stack([np.concatenate(actions), log_probs])[-2000:])
        moments.append(torch.std_mean(columns, dim=0))
    (std, mean), (their_std, their_mean) = moments
    assert ((mean - their_mean).abs() <= 0.15 * std + 1e-5).all()
    torch.testing.assert_close(std, their_std, rtol=0.15, atol=1e-5)
