"""Envs that break the Gymnasium contract, under the built-in collector and a user's loop."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import ActionConnector, ObservationConnector
from flame_rl.errors import ContractError
from flame_sdk import TaskError
from recording import train
from toy_envs import FAULTS, Counter, Faulty, Noise, collect_episode, replacing

either_collector = pytest.mark.parametrize("loop", [None, collect_episode], ids=["ours", "theirs"])


@either_collector
@pytest.mark.parametrize("length", [7, 10], ids=["last", "midway"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_step_is_named_with_its_env_step_seed_and_field(message, length, loop):
    how = {"episodes": 1, "workers": 0}
    seed = flame_rl.collect(Counter, **how)[0].seed
    arguments = {"spoil": FAULTS[message], "length": length}
    with pytest.raises(ContractError, match=message) as caught:
        flame_rl.collect(Faulty, collect=loop, env_kwargs=arguments, **how)
    assert "Faulty" in str(caught.value)
    assert f"step 7 of the episode with seed {seed}" in str(caught.value)


@either_collector
def test_an_old_step_is_recognized_beneath_a_wrapper(loop):
    def old():
        return gymnasium.wrappers.TimeLimit(Faulty(lambda *result: result[:4]), 50)

    with pytest.raises(ContractError, match=r"step 7 .* returned 4 value"):
        flame_rl.collect(old, collect=loop, workers=0)


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (lambda self, seed=None: np.zeros(1), r"not \(observation, info\)"),
        (lambda self, seed=None: (np.zeros(3), {}), r"observation has shape \(3,\)"),
    ],
)
def test_a_bad_reset_is_named(reset, message):
    with pytest.raises(ContractError, match=f"Old .* at the reset .*{message}"):
        flame_rl.collect(type("Old", (Counter,), {"reset": reset}), workers=0)


def test_a_reset_that_takes_no_seed_is_told_its_signature():
    class Old(Counter):
        def reset(self):
            return super().reset()

    with pytest.raises(ContractError, match=r"reset\(self, \*, seed=None"):
        flame_rl.collect(Old, workers=0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": (5,)}, r"observation\['a'\]\[0\] is 5, outside 1 to 2"),
        ({"a": (1.5,)}, r"observation\['a'\]\[0\] is 1.5, which its space's int64 cannot hold"),
        ({"a": (1, 1)}, r"observation\['a'\] is not a tuple of 1"),
        ({"a": np.array(1)}, r"observation\['a'\] is not a tuple of 1"),
        ({"b": (1,)}, "observation is not a dict with the key 'a'"),
    ],
)
def test_a_nested_field_is_named_by_its_path(value, message):
    class Nested(Noise):
        def observe(self, space):
            return value

    seen = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2, start=1)]))
    with pytest.raises(ContractError, match=message):
        flame_rl.collect(lambda: Nested(seen), workers=0)


@either_collector
def test_a_kept_info_key_must_hold_numbers(loop):
    with pytest.raises(ContractError, match=r"step 1 .*info\['note'\] is not numbers"):
        flame_rl.collect(lambda: Counter(1), collect=loop, info_keys=["note"], workers=0)


@either_collector
def test_an_exception_in_the_env_comes_with_its_traceback_and_step(loop):
    with pytest.raises(TaskError) as caught:
        flame_rl.collect(lambda: Faulty(lambda *_: 1 / 0), collect=loop, workers=0)
    assert "ZeroDivisionError" in str(caught.value)
    assert "step 7 of the episode with seed" in str(caught.value)
    assert "toy_envs.py" in caught.value.remote_traceback


class NanAtSeventhCall(ActionConnector):
    calls = 0

    def __call__(self, actions):
        self.calls += 1
        return actions * np.nan if self.calls == 7 else actions


def test_a_nan_action_never_reaches_the_env():
    connectors = [NanAtSeventhCall()]
    with pytest.raises(ContractError, match=r"step 7 of the episode with seed \d+, action\[0\] is"):
        train("ppo", "Pendulum-v1", envs=1, connectors=connectors, collect=collect_episode)


@either_collector
def test_a_nan_in_the_network_never_becomes_a_choice(loop):
    class NanAtStepSeven(ObservationConnector):
        def __call__(self, steps):
            return np.where(steps.elapsed[:, None] == 6, np.nan, steps.observations())

    with pytest.raises(ContractError, match=r"step 7 of the episode with seed \d+, the network's"):
        train("ppo", lambda: Counter(9), envs=2, connectors=[NanAtStepSeven()], collect=loop)


@pytest.mark.parametrize("field", [0, 1])
def test_a_nan_leaves_the_weights_and_the_normalizer_untouched(field):
    spoil = replacing(field, np.array([np.nan]))
    clean = train("ppo", Counter, env_kwargs={"length": 10}, envs=1, horizon=4).policy
    how = {"envs": 1, "horizon": 4, "recovery_steps": 0}  # A trial would meet it first.
    with pytest.raises(ContractError, match="NaN"):
        train("ppo", lambda: Faulty(spoil), iterations=3, out="run", **how)
    kept = flame_rl.load_policy("run")
    assert kept.connectors.env_to_policy[0].state["count"] == 4
    played = [flame_rl.collect(Counter, policy, 1, workers=0)[0] for policy in (clean, kept)]
    assert played[0].get_extras("log_prob").tolist() == played[1].get_extras("log_prob").tolist()


@either_collector
def test_rewards_and_flags_may_be_tensors(loop):
    def in_torch():
        return Faulty(lambda o, r, *rest: (o, *map(torch.tensor, (r, *rest[:2])), {}), length=7)

    [episode] = flame_rl.collect(in_torch, episodes=1, collect=loop, workers=0)
    assert (episode.rewards[-1], episode.terminated, episode.truncated) == (7, True, False)


@either_collector
def test_a_kept_info_that_changes_shape_is_named_with_its_step(loop):
    how = {"episodes": 1, "info_keys": ["t"], "collect": loop, "workers": 0}
    with pytest.raises(ContractError, match=r"step 7 .*\['t'\] has shape \(2,\), but it had \(\)"):
        flame_rl.collect(lambda: Faulty(replacing(4, {"t": [1, 2]})), **how)
