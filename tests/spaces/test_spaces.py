import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings

import flame_rl
from flame_rl.errors import InputError
from flame_rl.spaces.trees import tree_map
from recording import train
from space_strategies import any_space
from toy_envs import Noise, collect_episode

BOX = spaces.Box(-1, 1, (2,))
HOLLOW = spaces.Dict(a=spaces.Tuple([]), b=spaces.Box(0, 1, (0,)), c=spaces.Discrete(2))


@settings(max_examples=30)
@given(any_space, any_space)
@example(BOX, spaces.Tuple([spaces.Discrete(3), spaces.Tuple([BOX, spaces.Box(5, 6, (1, 2))])]))
@example(spaces.Discrete(3, start=2, dtype=np.uint8), spaces.Discrete(3, start=-1, dtype=np.int8))
@example(spaces.Box(0, 1, ()), spaces.Box(0, 1, ()))
@example(HOLLOW, HOLLOW)
def test_any_spaces_train_and_load_and_every_action_is_in_its_space(seen, acts):
    env = Noise(seen, acts)
    run = train("ppo", lambda: Noise(seen, acts), iterations=2, envs=2, horizon=4, epochs=1)
    policy = flame_rl.load_policy(run.folder)
    assert (policy.observation_space, policy.action_space) == (seen, acts)
    assert acts.contains(policy.act(env.reset(seed=0)[0]))
    for player in (policy, None):
        how = {"episodes": 2, "collect": collect_episode, "workers": 0}
        for episode in flame_rl.collect(lambda: Noise(seen, acts), player, **how):
            assert episode.terminated
            assert acts.contains(tree_map(np.asarray, episode.get_actions(0)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_box_without_bounds_is_not_scaled_to_the_limits_of_its_dtype(dtype):
    acts = spaces.Box(-np.inf, np.inf, (2,), dtype)
    episodes = flame_rl.collect(lambda: Noise(action_space=acts), workers=0)
    assert {int(value) for e in episodes for value in e.actions.ravel()} == {-1, 0, 1}


def test_values_need_not_have_the_exact_types_of_their_space():
    class Loose(Noise):
        def observe(self, space):
            return {"pair": [np.int8(1), [0.25, 1]], "unlisted": "text"}

    seen = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(2), BOX]))
    for loop in (None, collect_episode):
        episode = flame_rl.collect(lambda: Loose(seen), episodes=1, collect=loop, workers=0)[0]
        choice, values = episode.get_observations(-1)["pair"]
        assert (choice, values.tolist(), values.dtype) == (1, [0.25, 1], np.float32)


class NeverReset(gymnasium.Env):
    def __init__(self, **both):
        self.observation_space = self.action_space = BOX
        vars(self).update(both)

    def reset(self, *, seed=None, options=None):
        raise AssertionError("Collection has started.")


@pytest.mark.parametrize("which", ["observation_space", "action_space"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(5), " is Text.*not supported"),
        (spaces.Graph(BOX, None), " is Graph.*not supported"),
        (spaces.Dict(a=spaces.Tuple([BOX, spaces.Sequence(BOX)])), r"\['a'\]\[1\] is Sequence"),
        (spaces.Box(0, 1, (0,)), " is .*empty"),
    ],
)
def test_other_spaces_are_refused_before_collection(which, space, message):
    with pytest.raises(InputError, match=which + message):
        train("ppo", lambda: NeverReset(**{which: space}))


def test_a_policy_is_refused_an_env_with_other_spaces():
    policy = train("ppo", Noise, envs=1, horizon=2).policy
    with pytest.raises(InputError, match=r"action_space is Discrete\(3\) in the policy and Disc"):
        flame_rl.evaluate(policy, lambda: Noise(action_space=spaces.Discrete(4)), workers=0)
