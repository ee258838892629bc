"""rsl_rl's PPO, and the two envs that it is measured on beside ours."""

import contextlib
import io

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Springs(VecEnv):
    """A cheap env in plain torch, with a quadruped's 48 observations and 12 actions."""

    num_actions, max_episode_length, cfg = 12, 500, None

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.coupling = 0.1 * torch.randn(12, 48, device=device)
        self.state = torch.randn(num_envs, 48, device=device)
        self.episode_length_buf = torch.randint(500, (num_envs,), device=device)

    def get_observations(self):
        return TensorDict({"policy": self.state}, [self.num_envs])

    def step(self, actions):
        self.state = 0.98 * self.state + actions.clamp(-1, 1) @ self.coupling
        self.episode_length_buf += 1
        rewards, time_outs = -self.state.square().mean(dim=1), self.episode_length_buf >= 500
        dones = time_outs | (self.state[:, 0].abs() > 3)
        extras = {"time_outs": time_outs, "final_obs": self.get_observations()}
        self.state = torch.randn_like(self.state).where(dones[:, None], self.state)
        self.episode_length_buf *= ~dones
        return self.get_observations(), rewards, dones, extras


class TaskOnWarp(VecEnv):
    """One of our MujocoTasks, with the same simulator and settings, and Warp's own graphs."""

    cfg = None

    def __init__(self, task, num_envs, device, is_deterministic):
        from flame_rl.device.envs import open_envs
        from flame_rl.envs.spec import EnvSpec
        from flame_rl.rollout.inspection import inspect_env

        spec, self.num_envs, self.device = EnvSpec(task), num_envs, torch.device(device)
        info, physics = inspect_env(spec, 0), {"sizes": {}, "is_deterministic": is_deterministic}
        self.envs = open_envs(spec, info, num_envs, 0, self.device, **physics)
        self.num_actions, self.max_episode_length = info.action_space.shape[0], info.limit
        self.episode_length_buf = torch.randint(info.limit, (num_envs,), device=device)
        self.seen = self.envs.reset(self.episode_length_buf >= 0)

    def get_observations(self):
        return TensorDict({"policy": self.seen}, [self.num_envs])

    @torch.inference_mode(False)
    def step(self, actions):
        outcome = self.envs.step(actions.clone().clamp(-1, 1))
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= self.max_episode_length
        dones = time_outs | outcome.terminated | outcome.failed
        self.episode_length_buf *= ~dones
        self.seen = self.envs.reset(dones)
        return self.get_observations(), outcome.rewards, dones, {"time_outs": time_outs}


def iterations(env, horizon, hidden, epochs, minibatches):
    """Yields after each. The observations are normalized, as ours are, and nothing is logged."""
    model = {"class_name": "MLPModel", "hidden_dims": hidden, "obs_normalization": True}
    config = {
        "num_steps_per_env": horizon,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": epochs,
            "num_mini_batches": minibatches,
        },
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(env, config, device=str(env.device))
    while True:
        with contextlib.redirect_stdout(io.StringIO()):
            runner.learn(1)
        yield
