"""A critic with keys and widths of its own, also beside a memory."""

import pytest
from gymnasium.spaces import Box

import flame_rl
from flame_rl.connectors import FrameStack
from recording import record, train


class Secret(flame_rl.BatchedEnv):
    """Each episode is one step, which pays what only the key "secret" tells."""

    action_space = Box(-1, 1, (1,))

    def reset(self, mask):
        self.secret = self.xp.where(mask[:, None], self.normal(1), getattr(self, "secret", 0.0))

    def observe(self):
        return {"plain": self.zeros(2), "secret": self.secret}

    def step(self, actions):
        return self.secret[:, 0], self.zeros() == 0


@pytest.mark.parametrize(
    ("algorithm", "how"),
    [
        ("ppo", {"activation": "elu"}),
        ("ppo", {"memory": "gru"}),
        ("rnnsac", {"warm_up": 0, "intensity": 4, "minibatch": 64, "sequence": 1, "burn_in": 0}),
    ],
)
def test_only_the_critic_learns_from_its_keys(algorithm, how):
    how = how | {"envs": 32, "horizon": 4, "iterations": 8, "lr": 0.01, "hidden": (4,)}
    run = train(algorithm, Secret, critic_keys=["secret"], critic_hidden=(24,), **how)
    assert run.metrics[-1]["value_loss"] < 0.1
    assert run.policy.act({"plain": [0, 0]}).shape == (1,)
    learner = run._learner._algorithm
    critic = learner.critic if algorithm == "ppo" else learner.critics
    assert any(24 in parameter.shape for parameter in critic.parameters())
    assert not any(24 in parameter.shape for parameter in learner.actor.parameters())


def test_frames_are_stacked_only_for_the_chosen_keys():
    _, [seen] = record(Secret, connectors=[FrameStack(3, keys=["plain"])])
    assert seen.inputs.shape[1] == 3 * 2 + 1
    with pytest.raises(flame_rl.InputError, match=r"no key 'plane'\. Did you mean 'plain'"):
        record(Secret, connectors=[FrameStack(3, keys=["plane"])])
