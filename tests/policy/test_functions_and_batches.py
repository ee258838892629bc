"""Functions as policies, `success_rate`, and a loaded policy's batches and probabilities."""

import json
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
import small_runs
from drivers import flame
from flame_rl.connectors import FrameStack
from flame_rl.spaces import trees
from toy_envs import Cue, FewLegal, NestedCue, Noise
from toy_games import Sides


class Judged(Cue):
    """With `always` off, it tells only of a success."""

    def __init__(self, key="is_success", always=True):
        self.key, self.always = key, always

    def step(self, action):
        observation, reward, *ending, _ = super().step(action)
        return (
            observation,
            reward,
            *ending,
            {self.key: np.float32(reward)} if self.always or reward else {},
        )


def judged_vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Judged] * num_envs, autoreset_mode="SameStep")


@pytest.mark.parametrize(
    ("env", "how"),
    [
        (Judged, {"horizon": 2}),
        (Judged, {"env_kwargs": {"key": "success", "always": False}, "horizon": 1}),
        (Judged, {"collect": small_runs.collect_episode}),
        (judged_vector, {"engine": "vector"}),
    ],
)
def test_the_success_rate_covers_the_episodes_of_the_mean_return(env, how):
    rows = small_runs.train(env, iterations=8, eval_every=4, eval_episodes=30, **how).metrics
    assert [row.get("success_rate", 0) for row in rows] == pytest.approx(
        [row["return_mean"] for row in rows]
    )
    assert 0 < rows[-1]["eval_success_rate"] == rows[-1]["eval_return_mean"]


def test_evaluation_gives_the_success_rate_only_where_the_env_tells():
    result = flame_rl.evaluate(lambda obs: 0, Judged, 40, workers=0)
    assert 0 < result.success_rate == result.mean < 1
    assert flame_rl.evaluate(None, Cue, workers=0).success_rate is None
    assert "success_rate" not in small_runs.train(Cue).metrics[-1]


def test_flame_eval_gives_it(monkeypatch):
    with open("judged.py", "w") as file:
        file.write("""
import gymnasium
class Judged(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": True}
""")
    small_runs.train("CartPole-v1", iterations=1)
    flags = "eval", "run", "--wrapper=judged:Judged", "--workers=0"
    assert json.loads(flame(*flags, "--json").stdout)["success_rate"] == 1
    assert "success rate 100.0%" in flame(*flags).stdout


class Alternating:
    def reset(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return (self.steps + (np.random.random() < 0.1)) % 2


def test_a_function_with_state_plays_each_episode_in_turn_on_any_executors():
    here, there = (flame_rl.collect("CartPole-v1", Alternating(), 20, workers=n) for n in (0, 2))
    np.testing.assert_equal(here.to_data(), there.to_data())
    wrong = np.concatenate([x.actions != np.arange(1, len(x) + 1) % 2 for x in here])
    assert 0 < wrong.mean() < 0.2


def test_copies_of_a_function_do_not_repeat_its_generators_draws():
    space = spaces.Discrete(2, seed=0)
    first, again = (flame_rl.collect(Cue, lambda obs: space.sample(), 80, workers=0) for _ in "ab")
    assert len({x.tobytes() for x in first.table["actions"].reshape(8, -1)}) > 5
    np.testing.assert_equal(first.to_data(), again.to_data())


def test_a_seed_that_never_succeeds_counts_as_0():
    how = small_runs.TINY | {"iterations": 1, "envs": 1, "horizon": 1, "workers": 0, "quiet": True}
    how |= {"env_kwargs": {"always": False}, "objective": "success_rate"}
    scores = [x.score for x in flame_rl.sweep("ppo", Judged, seeds=6, out="s", **how).trials]
    assert set(scores) == {0, 1}
    assert flame_rl.compare("s", metric="success_rate").groups[0]["scores"] == scores


def test_a_function_that_cannot_be_pickled_plays_in_this_process():
    lock, seen = threading.Lock(), []

    def act(observation):
        seen.append(lock)
        return observation

    assert flame_rl.evaluate(act, Cue, 5).mean == 1
    assert len(seen) == 5
    with pytest.raises(flame_rl.FlameError, match="Cannot pickle"):
        flame_rl.evaluate(act, Cue, workers=1)


def test_functions_play_games_and_own_loops_and_are_held_to_the_space():
    players = {"same": lambda obs: obs, "other": lambda obs: 1 - obs}
    assert flame_rl.evaluate(players, Sides, workers=0).mean == 1
    loop = small_runs.collect_episode
    assert flame_rl.collect(Cue, abs, 3, collect=loop, workers=0).returns().tolist() == [1] * 3
    with pytest.raises(flame_rl.ContractError, match=r"the policy's action is 7.*Discrete"):
        flame_rl.evaluate(lambda obs: 7, Cue, workers=0)


@pytest.mark.parametrize(
    ("env", "how"),
    [(NestedCue, {}), ("Pendulum-v1", {"memory": "gru", "connectors": [FrameStack(2)]})],
)
def test_a_batch_gets_the_actions_of_its_rows_alone(env, how):
    run = small_runs.train(env, lr=0.05, **how)
    together, *alone = (flame_rl.load_policy(run.folder) for _ in range(4))
    (space := together.observation_space).seed(0)
    for step in range(4):
        rows, starts = [space.sample() for _ in alone], [step == 2, False, False]
        stacked = trees.tree_map(lambda *parts: np.array(parts), *rows)
        actions = together.act_batch(stacked if step % 2 else rows, True, starts=starts)
        if starts[0]:
            alone[0].reset()
        for row, policy in enumerate(alone):
            both = trees.take(actions, row), policy.act(rows[row], True)
            trees.tree_map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), *both)
    with pytest.raises(flame_rl.InputError, match="cannot read this as a batch"):
        together.act_batch(rows[0])


@pytest.mark.parametrize(
    ("algorithm", "how"),
    [("ppo", {"memory": "gru"}), ("dqn", {"epsilon": 0.3}), ("es", {"population": 4})],
)
def test_probabilities_are_how_often_each_action_is_drawn(algorithm, how):
    how = how | {"iterations": 2, "envs": 2, "lr": 0.02, "workers": 0, "quiet": True}
    policy = flame_rl.train(algorithm, lambda: FewLegal("info"), **how).policy
    observation, info = FewLegal("info").reset(seed=0)
    probs = policy.probs(observation, info)
    assert not probs[np.asarray(info["action_mask"]) == 0].any()
    batch = {"observations": [observation] * 4000, "info": [info] * 4000}
    np.testing.assert_allclose(policy.probs(*batch.values())[-1], probs, atol=1e-6)
    policy.act(observation, info=info)
    np.testing.assert_allclose(policy.probs(observation, info, starts=[True]), probs, atol=1e-6)
    policy.reset(seed=0)
    drawn = policy.act_batch(**batch) - policy.action_space.start
    np.testing.assert_allclose(np.bincount(drawn, minlength=len(probs)) / 4000, probs, atol=0.03)


def test_each_part_of_an_action_has_its_own_and_continuous_ones_have_none():
    def env():
        return Noise(spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 3]))

    probs = small_runs.train(env).policy.probs([0.5, 0.5])
    assert (len(probs), probs[:2].sum(), probs[2:].sum()) == pytest.approx((5, 1, 1))
    with pytest.raises(flame_rl.InputError, match="density"):
        small_runs.train("Pendulum-v1", out="box").policy.probs([0, 0, 0])
