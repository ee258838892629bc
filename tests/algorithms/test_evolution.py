"""ES, ARS and PGPE, and the population rollouts that they share."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl.algorithms.ars import shares_of_best
from flame_rl.algorithms.es import ES
from flame_rl.algorithms.losses import centred_ranks
from flame_rl.algorithms.pgpe import clip_up
from flame_rl.connectors import ClipRewards, FrameStack
from flame_rl.policy.policy import Policy
from flame_rl.rollout.worker import RolloutWorker
from flame_rl.seeding import EpisodeSeeds, Purpose
from recording import train
from toy_envs import Counter, Cue, FewLegal, ImageCue, collect_episode

ALL = ["es", "ars", "pgpe"]


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.slow
def test_cartpole_is_solved(algorithm):
    run = train(algorithm, "CartPole-v1", iterations=60, eval_every=3, stop_return=500)
    policy = flame_rl.load_policy(run.folder)
    assert flame_rl.evaluate(policy, "CartPole-v1", 100, seed=1, workers=0).mean >= 475


def generations(env, **settings):
    """The first centre, as a policy, and what the algorithm was told of the first generation."""
    seen = []

    class Watching(ES):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            weights = self.actor.flat_weights()
            weights += 0.1 * torch.randn_like(weights)

        def update(self, generation, progress):
            seen.append(generation)

    run = train(Watching, env, **settings)
    return run, seen[0]


@pytest.mark.parametrize(
    "network", [{}, {"hidden": [5, 4]}, {"memory": "gru"}, {"memory": "lstm", "hidden": [3]}]
)
def test_each_candidate_scores_what_it_would_alone(network):
    how = {"population": 6, "episodes_per_candidate": 2, "envs": 5, "groups": 2, "sigma": 0.5}
    how |= {"normalize_observations": False, "survival_bonus": 0.25, "connectors": [FrameStack(2)]}
    run, generation = generations("CartPole-v1", **how, **network)
    env, seeds = (
        gymnasium.make("CartPole-v1"),
        EpisodeSeeds(0, Purpose.TRAINING, range(6)).take(6).tolist(),
    )
    for (direction, side), fitness in np.ndenumerate(generation.fitness):
        step, weights = (0.5 - side) * generation.noise[direction], {}
        for name, centre in run.policy._weights.items():
            if name != "actor.spread":
                part, step = np.split(step, [centre.size])
                weights[name] = centre + part.reshape(centre.shape)
        lengths = [
            len(collect_episode(env, Policy(run.policy._spec, weights), seed))
            for seed in seeds[2 * direction : 2 * direction + 2]
        ]
        assert fitness == 0.75 * np.mean(lengths)
    assert len(set(generation.fitness.flat)) > 1


def test_finished_slots_count_towards_nothing():
    """The env refuses a step after its end, and shows 0, 1, ... for 1 to 9 steps."""
    env = functools.partial(Counter, 1, spread=8)
    run, generation = generations(env, population=20, groups=3)
    lengths = ((np.sqrt(8 * generation.fitness + 1) - 1) / 2).astype(int).ravel()
    seen = np.concatenate([np.arange(length) for length in lengths])
    state = run.policy.connectors.env_to_policy[0].state
    assert run.metrics[0]["env_steps"] == state["count"] == len(seen)
    np.testing.assert_allclose(
        [state["mean0"][0], state["variance0"][0]], [seen.mean(), seen.var()]
    )


def test_traffic_does_not_grow_with_population_times_parameters(monkeypatch):
    sizes, collect = [], RolloutWorker.collect

    def weighing(self, *arguments):
        result = collect(self, *arguments)
        sizes.append(len(pickle.dumps((arguments, result))))
        return result

    monkeypatch.setattr(RolloutWorker, "collect", weighing)
    for population in (8, 408):
        train("pgpe", "CartPole-v1", population=population, hidden=[64, 64], max_episode_steps=5)
    assert 0 < sizes[1] - sizes[0] < 400 * 32


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 1)])
def test_equal_returns_leave_the_weights_where_they_were(algorithm, space):
    class Flat(Cue):
        action_space = space

        def pay(self, action):
            return 0.1

    run = train(algorithm, Flat, iterations=3, population=12)
    assert not any(x.any() for name, x in run.policy._weights.items() if ".body." in name)
    assert np.isfinite(list(run.metrics[-1].values())).all()


def test_candidates_obey_masks():
    assert train("ars", FewLegal, population=8).metrics[0]["env_steps"] == 32


def test_ranks_are_centred_and_equals_share_one():
    ranks = centred_ranks(np.array([[9.0, -1], [3, 3]]))
    assert ranks.tolist() == [[0.5, -0.5], [0, 0]]


def test_ars_keeps_the_best_directions_and_scales_by_their_deviation():
    shares = shares_of_best(np.array([[1.0, 2], [9, 5], [5, 9]]), top=2)
    assert shares.tolist() == [0, 4 / (2 * 2), -4 / (2 * 2)]


def test_clipup_takes_steps_of_one_length_up_to_a_top_speed():
    still, ascent = torch.zeros(2), torch.tensor([300.0, 400])
    first = clip_up(still, ascent, 0.1, 0.9, 0.15)
    assert first.tolist() == pytest.approx([0.06, 0.08])
    assert clip_up(first, ascent, 0.1, 0.9, 0.15).tolist() == pytest.approx([0.09, 0.12])


def test_pgpe_narrows_about_a_peak():
    class Peak(Cue):
        action_space = spaces.Box(-1, 1)

        def pay(self, action):
            return -abs(action[0])

    rows = train("pgpe", Peak, iterations=10, sigma_lr=1.0).metrics
    assert rows[-1]["sigma_mean"] < 0.8 * rows[0]["sigma_mean"]


def test_another_strategy_starts_from_the_centre_with_its_own_spread():
    first = train("pgpe", "CartPole-v1", iterations=2)
    second = train("ars", "CartPole-v1", init=first.folder, lr=0, sigma=0.25).policy._weights
    name = "actor.body.layers.0.weight"
    assert (second["actor.spread"], second[name].tolist()) == (
        0.25,
        first.policy._weights[name].tolist(),
    )


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Cue, {"population": 9}, "make population even"),
        (Cue, {"population": 4}, "Lower top, or raise population"),
        (Cue, {"horizon": 8}, "Use population"),
        (Cue, {"collect": collect_episode}, "take no collect="),
        (Cue, {"connectors": [ClipRewards()]}, "in an env wrapper"),
        (ImageCue, {}, "Use ppo"),
        ("brax:ant", {}, r'pip install "flame-rl\[brax\]"'),
    ],
)
def test_what_does_not_apply_is_refused(env, settings, message):
    with pytest.raises(ValueError, match=message):
        train("ars", env, **settings)
