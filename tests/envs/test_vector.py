"""These also run under Gymnasium 0.29."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from flame_rl import VectorEnv
from flame_rl.errors import ContractError, InputError
from toy_envs import Counter, Faulty, Noise


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_slot_resets_in_the_same_step_and_keeps_its_final_observation(ending):
    with VectorEnv(Counter, 2, env_kwargs={"ending": ending}) as envs:
        first, _ = envs.reset()
        steps = [envs.step([0, 1]) for _ in range(4)]
    assert first.tolist() == [[0], [0]]
    assert [step.observations[1, 0] for step in steps] == [1, 2, 0, 1]
    assert [step.final_observations[1, 0] for step in steps] == [1, 2, 3, 1]
    assert [step.rewards[1] for step in steps] == [1, 2, 3, 1]
    assert [getattr(step, ending)[1] for step in steps] == [False, False, True, False]
    assert not any((step.terminated & step.truncated).any() for step in steps)


def test_a_slot_that_has_spent_its_budget_is_no_longer_stepped():
    with VectorEnv(lambda: Counter(1, spread=6), 5, episodes=2) as envs:
        envs.reset()
        steps = []
        while envs.active.any():
            steps.append(envs.step(np.where(envs.active, 0, 99)))
        with pytest.raises(InputError, match="Call reset"):
            envs.step([0] * 5)
        envs.reset()
        assert envs.active.all()
    assert sum(step.terminated for step in steps).tolist() == [2] * 5
    assert not steps[-1].stepped.all()
    assert all(((step.rewards > 0) == step.stepped).all() for step in steps)


@pytest.mark.parametrize("engine", ["auto", "gymnasium"])
def test_cartpole_moves_as_gymnasiums_own_does(engine):
    reference = gymnasium.make("CartPole-v1").unwrapped
    reference.reset(seed=0)
    with VectorEnv("CartPole-v1", 3, engine=engine) as envs:
        observations, _ = envs.reset(seed=1)
        endings = 0
        for _ in range(25):
            step = envs.step(np.ones(3, int))
            reference.state, reference.steps_beyond_terminated = observations[0].tolist(), None
            expected, _, terminated, *_ = reference.step(1)
            np.testing.assert_allclose(step.final_observations[0], expected, atol=1e-5)
            assert step.terminated[0] == terminated
            observations, endings = step.observations, endings + terminated
    assert endings == 2


def test_a_time_limit_truncates():
    with VectorEnv("Pendulum-v1", 1, env_kwargs={"max_episode_steps": 2}) as envs:
        envs.reset()
        steps = [envs.step([[0.5]]) for _ in range(2)]
    assert [(s.terminated[0], s.truncated[0]) for s in steps] == [(False, False), (False, True)]


def test_the_seed_fixes_every_episode_and_no_two_slots_share_one():
    def play(envs, seed):
        envs.reset(seed)
        return np.array([envs.step([0, 0]).observations for _ in range(20)])

    with VectorEnv(Noise, 2) as envs:
        first, again, other = play(envs, 1), play(envs, 1), play(envs, 2)
    assert (first == again).all()
    assert len(np.unique([first, other])) == 2 * first.size


def test_kept_infos_go_with_the_observations():
    with VectorEnv(Counter, 1, info_keys=["t"]) as envs:
        assert envs.reset()[1] == {}
        assert [envs.step([0]).infos["t"].tolist() for _ in range(4)] == [[1], [2], [0], [1]]


def test_nested_outputs_come_as_tensors_and_tensors_are_taken_as_actions():
    seen = spaces.Dict(a=spaces.Box(0, 1, (2,), np.float64), b=spaces.Tuple([spaces.Discrete(3)]))
    acts = spaces.Tuple([spaces.Discrete(2, start=4), spaces.Box(-1, 1, (2,))])
    with VectorEnv(lambda: Noise(seen, acts), 3, device="cpu") as envs:
        envs.reset()
        step = envs.step((torch.full((3,), 5), torch.zeros(3, 2, requires_grad=True)))
    assert (step.observations["a"].dtype, step.observations["a"].shape) == (torch.float32, (3, 2))
    assert step.final_observations["b"][0].dtype == torch.int64
    assert (step.rewards.dtype, step.terminated.dtype) == (torch.float32, torch.bool)


def test_outputs_are_on_the_device_that_was_asked_for():
    with VectorEnv(Counter, 2, device="meta") as envs:
        assert envs.reset()[0].device.type == envs.step([0, 0]).rewards.device.type == "meta"


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Discrete(3), [0], "Expected 2 actions"),
        (spaces.Discrete(3), 1, "Expected 2 actions"),
        (spaces.Discrete(3), [0, 3], "slot 1, at step 1 .*action is 3, outside 0 to 2"),
        (spaces.Discrete(3), [0, 0.5], "slot 1.*cannot hold"),
        (spaces.MultiBinary(1), [[0], [257]], "slot 1.*cannot hold"),
        (spaces.Box(-1, 1, (1,)), [[0], [np.nan]], r"slot 1.*action\[0\] is NaN"),
        (spaces.Box(-1, 1, (1,)), [0, 0], r"action has shape \(\)"),
    ],
)
def test_bad_actions_are_refused(space, actions, message):
    with VectorEnv(lambda: Noise(action_space=space), 2) as envs:
        envs.reset()
        with pytest.raises(InputError, match=message):
            envs.step(actions)


def test_an_env_that_breaks_the_contract_is_named_with_the_step():
    with VectorEnv(Faulty, 1, env_kwargs={"spoil": lambda *result: result[:4]}) as envs:
        envs.reset()
        for _ in range(6):
            envs.step([0])
        with pytest.raises(ContractError, match=r"Faulty .* step 7 .* returned 4 value"):
            envs.step([0])


@pytest.mark.parametrize("bad", [{"size": 0}, {"episodes": 0}, {"device": "gpu"}, {"engine": "x"}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        VectorEnv(Counter, **{"size": 1} | bad)


def test_closing_closes_every_env_once():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    with VectorEnv(Closing, 3) as envs:
        envs.reset()
    envs.close()
    assert len(closed) == len(set(closed)) == 3
    with pytest.raises(InputError, match="closed"):
        envs.reset()
