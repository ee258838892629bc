"""Each built-in connector, by what the learner and the env are given."""

import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl import Episode
from flame_rl.connectors import (
    ActionMask,
    ClipActions,
    ClipRewards,
    FrameStack,
    HideKeys,
    NormalizeObservations,
    PreviousAction,
    PreviousReward,
    RescaleActions,
    ScaleRewards,
)
from flame_rl.errors import InputError
from recording import record
from toy_envs import Counter, Noise, collect_episode

RAW = {"normalize_observations": False, "envs": 1}


class Fixed(Noise):
    def observe(self, space):
        return {"box": [[1, 2], [3, 4]], "choices": (0, [1, 5]), "bits": [1, 0]}


CHOICES = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 2], start=[0, 5])])
FIXED = spaces.Dict(
    [("box", spaces.Box(0, 9, (2, 2), int)), ("choices", CHOICES), ("bits", spaces.MultiBinary(2))]
)


def test_flatten_joins_boxes_one_hot_choices_and_bits():
    _, [seen] = record(lambda: Fixed(FIXED), **RAW)
    assert seen.inputs[0].tolist() == [1, 2, 3, 4, 0, 1, 0, 0, 1, 1, 0, 1, 0]


def test_hide_keys_drops_them():
    _, [seen] = record(lambda: Fixed(FIXED), connectors=[HideKeys(["box", "choices"])], **RAW)
    assert seen.inputs[0].tolist() == [1, 0]


def test_frames_of_every_kind_of_space_are_stacked():
    _, [seen] = record(lambda: Fixed(FIXED), connectors=[FrameStack(2)], **RAW)
    parts = [1, 2, 3, 4], [0, 1, 0], [0, 1, 1, 0], [1, 0]
    assert seen.inputs[0].tolist() == [value for part in parts for value in 2 * part]


@pytest.mark.parametrize("horizon", [1, 2, 6])
def test_a_stack_repeats_the_first_frame_and_leaks_nothing_into_the_next_episode(horizon):
    how = {"connectors": [FrameStack(3)], "horizon": horizon, "iterations": 6 // horizon}
    _, seen = record(lambda: Counter(first=5), **how, **RAW)
    rows = [row for iteration in seen for row in iteration.inputs.tolist()]
    assert rows == [[5, 5, 5], [5, 5, 6], [5, 6, 7]] * 2
    assert seen[-1].final_critic_inputs[-1].tolist() == [6, 7, 8]


def test_the_previous_action_and_reward_are_zeros_at_each_start():
    connectors = [PreviousAction(), PreviousReward(), ScaleRewards(100)]
    _, [seen] = record(Counter, connectors=connectors, horizon=6, **RAW)
    for episode, rows in zip(seen.episodes, seen.inputs.split(3), strict=True):
        first, second = np.eye(2)[episode.actions[:2]].tolist()
        assert rows.tolist() == [[0, 0, 0, 0], [1, *first, 1], [2, *second, 2]]


def test_the_previous_reward_is_the_envs_whatever_the_loop_records():
    def reshaping(env, policy, seed):
        episode = collect_episode(env, policy, seed)
        episode.set_rewards([0, 0, 0])
        return episode

    _, [seen] = record(Counter, connectors=[PreviousReward()], collect=reshaping, **RAW)
    assert seen.inputs[:3, 1].tolist() == [0, 1, 2]


def test_the_normalizer_counts_each_observation_once_and_evaluation_changes_nothing():
    run, seen = record(Noise, envs=20, groups=4, horizon=50, iterations=5, eval_every=2)
    parts = [[episode.observations[:-1] for episode in s.episodes] for s in seen]
    rounds = [np.concatenate(part).astype(float) for part in parts]
    policy = flame_rl.load_policy(run.folder)
    flame_rl.evaluate(policy, Noise, workers=0)
    policy.act([5, 5, 5])
    state = policy.connectors.env_to_policy[0].state
    assert state["count"] == 5000
    np.testing.assert_allclose(state["mean0"], np.concatenate(rounds).mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(state["variance0"], np.concatenate(rounds).var(axis=0))
    earlier = np.concatenate(rounds[:4])
    expected = (rounds[4] - earlier.mean(axis=0)) / earlier.std(axis=0)
    np.testing.assert_allclose(seen[4].inputs, expected, atol=1e-5)


def test_normalized_values_are_clipped_and_one_that_has_not_varied_is_0():
    how = {"connectors": [NormalizeObservations(clip=2)], "envs": 1, "horizon": 1, "iterations": 3}
    _, seen = record(lambda: Counter(first=-50), **how)
    assert [iteration.inputs.item() for iteration in seen] == [-2, 0, 2]


def test_reward_connectors_change_what_is_learned_from_but_not_what_is_reported():
    connectors = [ScaleRewards(-0.5), ClipRewards(-1.2, -0.6)]
    run, [seen] = record(Counter, connectors=connectors, horizon=3)
    assert seen.episodes[0].rewards.tolist() == [-0.6, -1, -1.2]
    assert run.metrics[0]["return_mean"] == 6


def test_reward_connectors_also_rewrite_plain_episodes():
    episode = Episode(0)
    episode.add(0, 0, 5)
    ScaleRewards(3)([episode])
    ClipRewards(high=12)([episode])
    assert episode.rewards.tolist() == [12]


def test_rescaling_maps_onto_each_values_own_bounds():
    low, high = np.float32([[10, -np.inf, 2, -np.inf], [20, np.inf, np.inf, -3]])
    space = spaces.Tuple([spaces.Discrete(5), spaces.Box(low, high)])
    rescale, clip = RescaleActions(), ClipActions()
    rescale.setup(space)
    clip.setup(space)
    choices, values = clip(rescale((np.array([4, 4, 4]), np.outer([-3, 0, 0.5], np.ones(4)))))
    assert choices.tolist() == [4, 4, 4]
    assert values.tolist() == [[10, -3, 2, -6], [15, 0, 2, -3], [17.5, 0.5, 2.5, -3]]


def test_the_env_gets_the_clipped_action_and_the_learner_the_drawn_one():
    _, [seen] = record(lambda: Noise(action_space=spaces.Box(0, 10, (2,))), horizon=30)
    actions = np.concatenate([episode.actions for episode in seen.episodes])
    assert seen.samples.abs().max() > 1
    np.testing.assert_allclose(actions, 5 + 5 * seen.samples.clamp(-1, 1), atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: FrameStack(0),
        lambda: FrameStack(2.5),
        lambda: ClipRewards(1, -1),
        lambda: ScaleRewards(np.nan),
        lambda: NormalizeObservations(clip=0),
        lambda: ActionMask("obs"),
        lambda: HideKeys([]),
    ],
)
def test_a_senseless_argument_is_refused(build):
    with pytest.raises(InputError):
        build()


@pytest.mark.parametrize(
    ("env", "connector", "message"),
    [
        (Counter, HideKeys("x"), "Only a Dict observation"),
        (lambda: Fixed(FIXED), HideKeys("bxo"), "Did you mean 'box'"),
        (lambda: Fixed(FIXED), HideKeys(list(FIXED)), "would see nothing"),
        ("Pendulum-v1", ActionMask("info"), "no choices to mask"),
    ],
)
def test_a_connector_that_does_not_fit_the_env_is_refused(env, connector, message):
    with pytest.raises(InputError, match=message):
        record(env, connectors=[connector])
