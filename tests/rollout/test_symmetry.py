"""`symmetry=True`: the learner also gets each step's mirror image."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import flame_rl
from batched_envs import Chase
from flame_rl import ContractError, InputError
from flame_rl.connectors import FrameStack
from recording import record, train
from small_runs import collect_episode, outcome


class Mirrored(Chase):
    """Its actions are centred on 2 and 0, and its mirror swaps the two axes."""

    action_space = Box(np.float32([1, -1]), np.float32([3, 1]))

    def step(self, actions):
        return super().step(actions - [2, 0])

    def mirror(self, observations, actions):
        return observations[:, ::-1], actions[:, ::-1] + [2, -2]


@pytest.mark.parametrize(
    "how", [{}, {"horizon": 0}, {"engine": "gymnasium"}, {"collect": collect_episode}]
)
def test_each_step_has_its_image_with_the_same_reward_and_log_prob(how):
    real = []
    how = how | {"connectors": [FrameStack(2)], "normalize_observations": False, "iterations": 2}
    how["callbacks"] = [lambda run, metrics, episodes: real.append(sum(map(len, episodes)))]
    run, seen = record(Mirrored, symmetry=True, episodes_per_iteration=2, **how)
    ours, theirs = seen[-1].inputs.reshape(2, -1, 2, 2)
    assert len(ours) == real[-1] == run.metrics[1]["env_steps"] - run.metrics[0]["env_steps"]
    assert theirs.tolist() == ours.flip(2).tolist()
    ours, theirs = seen[-1].samples.chunk(2)
    np.testing.assert_allclose(theirs, ours.flip(1), atol=1e-6)
    assert abs(ours).max() > 1 or len(ours) < 20
    for halves in (seen[-1].log_probs.chunk(2), np.split(seen[-1].whole.returns(0.9), 2)):
        assert halves[0].tolist() == halves[1].tolist()
    ours, theirs = seen[-1].final_critic_inputs.reshape(2, -1, 2, 2)
    assert theirs.tolist() == ours.flip(2).tolist()


def test_it_teaches_the_side_that_is_never_played():
    class OneSided(Chase):
        def reset(self, mask):
            super().reset(mask)
            self.offset[mask] = abs(self.offset[mask]) + 2

        def mirror(self, observations, actions):
            return -observations, -actions

    how = {"envs": 32, "horizon": 8, "iterations": 12, "max_episode_steps": 8, "lr": 3e-3}
    policy = train("ppo", OneSided, symmetry=True, **how).policy
    assert (policy.act(np.float32([-2.2, -2.2]), deterministic=True) < -0.3).all()


def test_a_run_with_replay_resumes_to_the_same_weights():
    how = {
        "symmetry": True,
        "warm_up": 0,
        "horizon": 4,
        "minibatch": 8,
        "intensity": 1,
        "n_step": 3,
    }
    train("sac", Mirrored, iterations=4, out="alone", hidden=(8,), **how)
    train("sac", Mirrored, iterations=2, out="run", hidden=(8,), **how)
    flame_rl.resume("run", env=Mirrored, iterations=4, workers=0, quiet=True)
    assert outcome("run") == outcome("alone")


@pytest.mark.parametrize(
    ("mirror", "words"),
    [
        (lambda self, x, a: (x[:, ::-1] * [1, -1], a), r"twice changes observations at \[0\]"),
        (lambda self, x, a: x, "it returned an array"),
        (lambda self, x, a: (x, a[:, :1]), "its actions are"),
        (lambda self, x, a: (x[:2], a), "any number of rows"),
    ],
)
def test_a_wrong_mirror_is_refused_by_training_and_by_the_check(mirror, words):
    env = type("Wrong", (Chase,), {"mirror": mirror})
    with pytest.raises(ContractError, match=words):
        train("ppo", env, symmetry=True)
    assert not flame_rl.check(env, symmetry=True).ok


@pytest.mark.parametrize(
    ("algorithm", "env", "how", "words"),
    [
        ("ppo", Chase, {}, "with the method mirror"),
        ("ppo", Mirrored, {"wrappers": ["RescaleAction(-1, 1)"]}, "no wrapper around that"),
        ("ppo", Mirrored, {"memory": "gru"}, "use the connector FrameStack"),
        ("ars", Mirrored, {}, "leave symmetry out"),
    ],
)
def test_where_it_does_not_apply_it_is_refused(algorithm, env, how, words):
    with pytest.raises(InputError, match=words):
        train(algorithm, env, symmetry=True, **how)
