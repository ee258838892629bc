"""One env of tensors in each foreign convention. Like the real ones, each reuses its buffers.

Env i sees [i, episode, step], and step t pays t. Its episodes terminate after i + 1 steps, unless
the time limit of 4 comes first. They are built from what the libraries' own sources do.
"""

from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces

LIMIT = 4


class Counting:
    device, key = "cpu", "policy"
    single_action_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, num_envs):
        self.num_envs, self.extras, self.closed = num_envs, {}, 0
        self.state = torch.zeros(num_envs, 3)
        self.state[:, 0] = torch.arange(num_envs)
        self.rewards = torch.zeros(num_envs)

    def observations(self):
        return {self.key: self.state, "critic": self.state[:, 2:]}

    def advance(self, actions):
        assert actions.shape == (self.num_envs, 2)
        actions.zero_()
        self.state[:, 2] += 1
        self.rewards.copy_(self.state[:, 2])
        self.extras["log"] = {"height": torch.tensor(2.5)}
        return self.state[:, 2] == self.state[:, 0] + 1, self.state[:, 2] == LIMIT

    def restart(self, rows):
        self.state[rows, 1] += 1
        self.state[rows, 2] = 0

    def snapshot(self):
        return {key: x.clone() for key, x in self.observations().items()}

    def reset(self, *, seed=None):
        self.restart(slice(None))
        return self.observations(), self.extras

    def close(self):
        self.closed += 1


class OldIsaacLab(Counting):
    """It gives no final observation."""

    cfg = SimpleNamespace()

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        if getattr(self.cfg, "compute_final_obs", False) and (terminated | truncated).any():
            self.extras["final_obs"] = self.snapshot()
        self.restart(terminated | truncated)
        return self.observations(), self.rewards, terminated, truncated, self.extras


class IsaacLab(OldIsaacLab):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(compute_final_obs=False)


class Mjlab(Counting):
    key, single_action_space = "actor", SimpleNamespace(shape=(2,), low=-np.inf, high=np.inf)

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(auto_reset=True)

    def reset(self, *, seed=None, env_ids=slice(None)):
        self.restart(env_ids)
        return self.observations(), self.extras

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        self.restart((terminated | truncated) & self.cfg.auto_reset)
        return self.observations(), self.rewards, terminated, truncated, self.extras


class BareManiSkill(Counting):
    """As from `gymnasium.make`: it never resets by itself."""

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("env_idx", slice(None)))
        return self.observations(), {}

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        return self.observations(), self.rewards, terminated, truncated, {"success": terminated}


class _OfManiSkill:
    __module__ = "mani_skill.envs.sapien_env"


def bare_maniskill(num_envs):
    return type("Task", (BareManiSkill, _OfManiSkill), {})(num_envs)


class ManiSkill(BareManiSkill):
    """Behind its `ManiSkillVectorEnv`."""

    auto_reset = True

    def step(self, actions):
        *results, infos = super().step(actions)
        if (ended := results[2] | results[3]).any():
            infos = {"final_observation": self.snapshot(), "final_info": infos}
            self.restart(ended)
        return *results, infos


def rsl_rl(num_envs, gives_final=True):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class RslRl(Counting, VecEnv):
        num_actions, single_action_space, reset, key = 2, None, None, "joints"
        cfg = {"obs_groups": {"actor": ["joints"], "critic": ["joints", "critic"]}}

        def get_observations(self):
            return TensorDict(self.observations(), [self.num_envs])

        def step(self, actions):
            terminated, truncated = self.advance(actions)
            self.extras["time_outs"] = truncated & ~terminated
            if gives_final:
                self.extras["final_obs"] = self.get_observations().clone()
            self.restart(terminated | truncated)
            dones = (terminated | truncated).long()
            return self.get_observations(), self.rewards, dones, self.extras

    return RslRl(num_envs)


def rsl_rl_without_final(num_envs):
    return rsl_rl(num_envs, gives_final=False)
