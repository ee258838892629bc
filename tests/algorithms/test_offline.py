"""`bc` and `iql`: what they learn, and what other runs can start from them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from drivers import flame
from flame_rl import InputError
from flame_rl.algorithms.bc import BC
from flame_rl.connectors import FrameStack
from recording import train
from small_runs import outcome
from toy_envs import Cue, FewLegal, ImageCue, NestedCue, Recall

QUICK = {"hidden": (32,), "minibatch": 64, "lr": 0.02, "steps": 150, "eval_episodes": 20}


def fit(algorithm, env, policy, episodes=200, **changes):
    data = flame_rl.collect(env, policy, episodes, workers=0)
    return train(algorithm, env, data=data, iterations=None, **QUICK | changes)


class Lever(Cue):
    """Its bounds are neither -1 and 1 nor alike, and its last value has none."""

    action_space = spaces.Box(np.float32([10, -3, -np.inf]), np.float32([20, 5, np.inf]))
    BEST = np.float32([[10, 0, 2], [17, 5, -1]])

    def pay(self, action):
        return -float(abs(action - self.BEST[self.side]).max())


def echo(side):
    return side


def lever(side):
    return Lever.BEST[side]


def nested(obs):
    side = obs["deep"][0] + 7
    return 5 + side, (np.float32([12 + 6 * side]), np.int8([side]))


@pytest.mark.parametrize(
    ("env", "expert", "changes", "least"),
    [
        (Cue, echo, {}, 1),
        (Cue, echo, {"actor": "sac"}, 1),
        (NestedCue, nested, {}, 0.97),
        (Lever, lever, {}, -0.2),
        (Lever, lever, {"actor": "sac"}, -0.2),
        (ImageCue, lambda x: int(x[:, 6:].max() == 255), {"lr": 2e-3, "steps": 80}, 1),
    ],
    ids=["choice", "choice-sac", "nested", "bounds", "bounds-sac", "image"],
)
def test_bc_clones_every_kind_of_action_in_the_envs_units(env, expert, changes, least):
    row = fit("bc", env, expert, **changes).metrics[-1]
    assert row["eval_return_mean"] >= least
    assert row["held_out_loss"] < row["policy_loss"]  # That is the mean over the iteration.


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
@pytest.mark.parametrize("source", ["info", "observation"])
def test_masks_are_obeyed(algorithm, source):
    row = fit(algorithm, lambda: FewLegal(source), None, 10, steps=2, lr=0).metrics[-1]
    if algorithm == "bc":  # Of 1,500 actions, the loss is over the 3 that were legal.
        assert row["policy_loss"] == pytest.approx(np.log(3), abs=0.05)
    assert row["eval_length_mean"] == 4


def test_the_held_out_loss_shows_overfitting():
    class Noise(Cue):
        observation_space = spaces.Box(-9, 9, (30,), np.float64)

        def show(self):
            return self.np_random.normal(size=30)

    row = fit("bc", Noise, None, 60, held_out=0.3, steps_per_iteration=50).metrics[-1]
    assert row["policy_loss"] < 0.1 < 1 < row["held_out_loss"]


@pytest.mark.parametrize(
    "how", [{"memory": "gru", "memory_size": 8, "sequence": 8}, {"connectors": [FrameStack(8)]}]
)
def test_a_clone_can_remember(how):
    class Expert:
        def reset(self):
            self.first = None

        def __call__(self, obs):
            self.first = obs if self.first is None else self.first
            return self.first

    best = flame_rl.evaluate(Expert(), Recall, 20, workers=0).mean
    assert fit("bc", Recall, Expert(), 60, **how).metrics[-1]["eval_return_mean"] == best == 1


class Corridor(gymnasium.Env):
    """Pays 1 for four steps to the right in a row, which one random episode in 16 makes."""

    observation_space = spaces.Discrete(5)

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at += (right := bool(action > 0))
        return self.at, float(self.at == 4), self.at == 4 or not right, False, {}


@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))], ids=str)
def test_iql_does_better_than_its_data_and_than_bc(actions):
    def mostly_wrong(obs):
        right = np.random.rand() < 0.4
        return int(right) if actions.shape == () else np.float32([right - 0.5])

    runs = [fit(x, lambda: Corridor(actions), mostly_wrong, 500, steps=400) for x in ("bc", "iql")]
    assert [run.metrics[-1]["eval_return_mean"] for run in runs] == [0, 1]


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "crossq"])
def test_a_clone_starts_the_algorithm_whose_actor_it_has(algorithm):
    actor, other = ("ppo", "sac") if algorithm == "ppo" else ("sac", "ppo")
    clone = fit("bc", Lever, lever, actor=actor)
    started = train(algorithm, Lever, init=clone.folder, lr=0, horizon=2)
    for side in (0, 1):
        assert started.policy.act(side, deterministic=True) == pytest.approx(lever(side), abs=0.3)
    with pytest.raises(InputError, match=f"bc or iql with actor={actor}"):
        train(algorithm, Lever, init=fit("bc", Lever, lever, actor=other, steps=1).folder)


def test_a_start_that_does_not_fit_names_what_can_be_changed():
    clone = fit("bc", "CartPole-v1", None, 10, steps=1, eval_every=0).folder
    with pytest.raises(InputError, match="Start from a run of this algorithm"):
        train("dqn", "CartPole-v1", init=clone)
    with pytest.raises(InputError, match="Pass normalize_observations"):
        train("ppo", "CartPole-v1", init=clone, normalize_observations=False)


@pytest.mark.parametrize(("episodes", "held"), [(1, 0), (9, 0), (10, 1), (25, 2)])
def test_only_whole_episodes_are_held_out(episodes, held, caplog):
    class Probed(BC):
        def update(self, data, progress):
            return {"held": sum(len(x.samples) for x in data.held_out())}

    data = flame_rl.collect("Pendulum-v1", None, episodes, max_episode_steps=20, workers=0)
    run = train(Probed, "Pendulum-v1", data=data, hidden=(8,), eval_every=0)
    assert run.metrics[0]["held"] == 20 * held
    assert ("too few episodes" in caplog.text) == (not held)


def test_steps_are_gradient_steps_and_the_last_is_evaluated():
    rows = fit("bc", Cue, echo, steps=25, steps_per_iteration=10).metrics
    assert [row["gradient_steps"] for row in rows] == [10, 20, 25]
    assert [row["return_mean"] for row in rows] == [None, None, 1]


@pytest.mark.slow
def test_the_command_trains_and_its_config_repeats_the_run():
    flame_rl.collect("CartPole-v1", None, 5, out="my data", workers=0)
    flame("train", "bc", "--env=CartPole-v1", "--set=data=my data", "--steps=5", "--out=a")
    flame("train", "bc", "--config=a/config.toml", "--out=b")
    assert outcome("a") == outcome("b")
