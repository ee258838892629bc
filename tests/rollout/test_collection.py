"""What collection gives, and what it leaves alone."""

import random
import sys

import numpy as np
import pytest
import threadpoolctl
import torch

import flame_rl
from flame_rl.connectors import FrameStack
from flame_rl.errors import ContractError
from flame_sdk import Runner, TaskError
from recording import record, train
from toy_envs import Counter, Faulty, collect_episode


@pytest.mark.parametrize("how", [{"horizon": 6}, {"horizon": 0}, {"collect": collect_episode}])
def test_two_episodes_of_three_steps_are_six_transitions_and_none_spans_a_reset(how):
    run, [seen] = record(Counter, envs=1, episodes_per_iteration=2, **how)
    assert [e.observations[:, 0].tolist() for e in seen.episodes] == [[0, 1, 2, 3]] * 2
    assert (len(seen.inputs), run.metrics[0]["env_steps"]) == (6, 6)


@pytest.mark.parametrize("loop", [None, collect_episode])
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_an_ending_is_recorded_as_the_env_gave_it(ending, loop):
    [episode] = flame_rl.collect(lambda: Counter(3, ending), None, 1, collect=loop, workers=0)
    assert episode.terminated == (ending != "truncated")
    assert episode.truncated == (ending != "terminated")


def test_fragments_concatenate_to_the_whole_episode():
    how = {"envs": 1, "horizon": 2, "iterations": 3, "info_keys": ["t"]}
    run, seen = record(lambda: Counter(5), connectors=[FrameStack(2)], **how)
    first, second, third = (iteration.episodes[0] for iteration in seen)
    assert (first.done, second.start, second.lookback) == (False, 2, 1)
    assert second.get_rewards(-1, back=True) == 2
    whole = first.concatenate(second).concatenate(third)
    assert whole.observations[:, 0].tolist() == whole.get_infos("t").tolist() == list(range(6))
    assert (whole.terminated, whole.rewards.sum(), run.metrics[-1]["return_mean"]) == (True, 15, 15)


@pytest.fixture(scope="module")
def runner():
    with Runner("collection", workers=1) as runner:
        yield runner


def test_errors_of_envs_and_loops_come_back_from_an_executor(runner):
    with pytest.raises(ContractError, match=r"step 7 .* returned 4 value"):
        train("ppo", lambda: Faulty(lambda *result: result[:4]), runner=runner)
    with pytest.raises(TaskError, match=r"(?s)ZeroDivisionError.*test_collection\.py.*with seed"):
        train("reinforce", Counter, collect=lambda env, policy, seed: 1 / 0, runner=runner)


def test_executors_never_import_torch(runner):
    # Defined here, so that executors need not import this module, which imports torch.
    def make_env():
        class Tells(Counter):
            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, float("torch" in sys.modules), *rest

        return Tells()

    for algorithm, loop in (("ppo", None), ("reinforce", collect_episode)):
        how = {"collect": loop, "connectors": [FrameStack(2)], "envs": 2, "iterations": 2}
        run = train(algorithm, make_env, runner=runner, **how)
        assert run.metrics[-1]["return_mean"] == 0
    assert flame_rl.evaluate(run.policy, make_env, runner=runner).mean == 0
    assert flame_rl.evaluate(run.policy, make_env, workers=0).mean == 3


class UsesGlobals(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        draws = random.random(), np.random.rand(), torch.rand(1).item(), self.action_space.sample()
        return observation, sum(draws), *rest


def loop_without_grad(env, policy, seed):
    assert torch.get_num_threads() == 1
    with torch.no_grad():
        return collect_episode(env, policy, seed)


def surroundings():
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return generators, torch.get_rng_state().tolist(), torch.is_grad_enabled(), pools


@pytest.mark.parametrize("grad", [True, False])
def test_the_callers_generators_threads_and_grad_mode_are_left_alone(grad):
    def network(observation_space, output_space):
        return torch.nn.Linear(1, output_space.shape[0])

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with torch.set_grad_enabled(grad), threadpoolctl.threadpool_limits(2, "blas"):
            before = surroundings()
            run = train("ppo", UsesGlobals, collect=loop_without_grad, network=network)
            policy = flame_rl.load_policy(run.folder, network=network)
            policy.act([0])
            flame_rl.evaluate(policy, UsesGlobals, 2, workers=0)
            assert surroundings() == before
            assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("loop", [None, collect_episode])
def test_an_env_that_draws_from_global_generators_and_its_spaces_follows_the_seed(loop):
    def returns(seed):
        return flame_rl.collect(UsesGlobals, seed=seed, collect=loop, workers=0).returns().tolist()

    first = returns(1)
    random.random(), np.random.rand(), torch.rand(1)
    assert returns(1) == first
    assert len({*first, *returns(2)}) == 20
