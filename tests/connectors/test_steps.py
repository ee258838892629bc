"""Collection, the learner and a loaded policy all see the same inputs."""

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import flame_rl
from flame_rl.connectors import FrameStack, ObservationConnector, PreviousAction, PreviousReward
from recording import record
from toy_envs import Noise, collect_episode

ACTIONS = spaces.Tuple([spaces.Discrete(2, start=3), spaces.Box(0, 4, (1,))])
PIECES = [FrameStack(2), FrameStack(3), PreviousAction(), PreviousReward()]
chains = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3)


def make_env():
    return Noise(action_space=ACTIONS, masked=[2])


class Spy(ObservationConnector):
    latest = None

    def __call__(self, steps):
        Spy.latest = steps.observations()
        return Spy.latest


@settings(max_examples=15)
@given(chains, st.sampled_from([1, 2, 5, 0]), st.sampled_from([None, None, collect_episode]))
def test_the_learner_sees_what_the_policy_saw_across_fragments(chain, horizon, loop):
    how = {"horizon": horizon, "envs": 3, "episodes_per_iteration": 5, "iterations": 4}
    _, seen = record(make_env, connectors=chain, collect=loop, hidden=[8], **how)
    for got in seen:
        torch.testing.assert_close(got.log_probs_again, got.log_probs, atol=1e-4, rtol=0)


@settings(max_examples=8)
@given(chains)
def test_a_loaded_policy_sees_what_the_learner_saw(chain):
    def edit(pipelines):
        pipelines.env_to_policy[1:1] = chain
        pipelines.env_to_policy.append(Spy())

    how = {"horizon": 0, "episodes_per_iteration": 4, "iterations": 2, "checkpoint_every": 1}
    run, seen = record(make_env, connectors=edit, **how)
    policy = flame_rl.load_policy(run.folder, checkpoint=1, connectors=edit)
    # The policy remembers the actions that it chose, so these must be the recorded ones.
    chosen = iter([e.get_actions([t]) for e in seen[1].episodes for t in range(len(e))])
    policy.connectors.policy_to_env.append(lambda actions: next(chosen))
    rows = []
    for episode in seen[1].episodes:
        policy.reset()
        for t in range(len(episode)):
            info = {"action_mask": episode.get_infos("action_mask", t)}
            reward = episode.get_rewards(t - 1, back=True, fill=0)
            policy.act(episode.get_observations(t), info=info, reward=reward)
            rows.append(Spy.latest[0])
    np.testing.assert_array_equal(rows, seen[1].inputs)
