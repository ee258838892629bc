"""The quadruped's task with nothing randomized, and a plain PPO loop for it on `mujoco.batch`.

The loop has the usual recipe for legged robots, at a size that suits two cores.
"""

from pathlib import Path

import numpy as np

import flame_rl

EXAMPLE = Path(__file__).parents[2] / "examples/quadruped"
STANDING, LIMIT = np.tile([0.0, 0.8, -1.6], 4), 500


def to_body(xp, quaternion, vector):
    w, axis = quaternion[:, :1], -quaternion[:, 1:]
    twice = 2 * xp.cross(axis, vector)
    return vector + w * twice + xp.cross(axis, twice)


class PlainWalk(flame_rl.MujocoTask):
    """It sees its velocity, and its reward is never negative."""

    xml = EXAMPLE / "quadruped.xml"
    keyframe, substeps, max_episode_steps = "standing", 4, LIMIT

    def setup(self):
        self.command, self.action, self.jerk = self.zeros(3), self.zeros(12), self.zeros()

    def reset(self, mask):
        draws = self.uniform(-1, 1, 15)[mask]
        self.data.qpos[mask, 7:] = STANDING + 0.1 * draws[:, 3:]
        self.command[mask], self.action[mask] = draws[:, :3] * [1, 0.5, 1], 0

    def control(self, actions):
        self.data.ctrl[:] = STANDING + 0.5 * actions
        self.jerk[:], self.action[:] = self.xp.square(actions - self.action).sum(axis=1), actions

    def observe(self):
        xp, qpos, qvel = self.xp, self.data.qpos, self.data.qvel
        gravity = to_body(xp, qpos[:, 3:7], xp.asarray([0.0, 0.0, -1.0]))
        body = to_body(xp, qpos[:, 3:7], qvel[:, :3]), qvel[:, 3:6], gravity, self.command
        joints = qpos[:, 7:] - STANDING, qvel[:, 6:], self.action
        return xp.concatenate([*body, *joints], axis=1).astype(xp.float32)

    def reward(self):
        xp, seen = self.xp, self.observe()
        squares = xp.square(seen)
        reward = xp.exp(-4 * tracking_errors(seen, xp) ** 2)
        reward += 0.5 * xp.exp(-4 * xp.square(seen[:, 5] - seen[:, 11]))
        reward -= 0.5 * squares[:, 2] + 0.01 * squares[:, 3:5].sum(axis=1)
        reward -= squares[:, 6:8].sum(axis=1) + 0.05 * squares[:, 12:24].sum(axis=1)
        return xp.maximum(reward - 0.01 * self.jerk, 0)

    def terminated(self):
        qpos = self.data.qpos
        upright = 1 - 2 * self.xp.square(qpos[:, 4:6]).sum(axis=1)
        return (qpos[:, 2] < 0.18) | (upright < 0.5)


def tracking_errors(observations, xp=np):
    return xp.linalg.norm(observations[:, :2] - observations[:, 9:11], axis=1)


class BareWalk(PlainWalk):
    """The same hooks straight on a Batch, with nothing of flame-rl's in between."""

    data = None

    def __init__(self, size, threads, seed):
        import mujoco
        from mujoco.batch import Batch

        self.data = Batch(mujoco.MjModel.from_xml_path(str(self.xml)), size, threads)
        self.num_envs, rng = size, np.random.default_rng(seed)
        self.uniform = lambda low, high, width: rng.uniform(low, high, (size, width))
        self.setup()
        self.restart(np.ones(size, bool))

    def restart(self, mask):
        self.data.reset(mask, stage=0)
        self.reset(mask)

    def step(self, actions):
        self.control(actions.clip(-1, 1))
        self.data.step(nstep=self.substeps)
        return self.reward(), self.terminated()


def mean_error(act):
    """In m/s, over 64 fresh episodes, after their first second. A fallen robot stands still."""
    walk, fallen, errors = BareWalk(64, 1, 99), np.zeros(64, bool), []
    for _ in range(LIMIT):
        fallen |= walk.step(act(walk.observe()))[1]
        still = np.linalg.norm(walk.command[:, :2], axis=1)
        errors.append(np.where(fallen, still, tracking_errors(walk.observe())))
    return float(np.mean(errors[50:]))


def plain_loop(steps, seed, envs=256, horizon=24, threads=2, gamma=0.97, lam=0.9):
    """Returns the deterministic policy."""
    import torch
    from torch import nn

    def network(outputs):
        layers = nn.Linear(48, 128), nn.ELU(), nn.Linear(128, 128), nn.ELU()
        return nn.Sequential(*layers, nn.Linear(128, outputs))

    def log_prob(inputs, actions):
        return (-0.5 * ((actions - actor(inputs)) / log_std.exp()).square() - log_std).sum(-1)

    def normalized(observations):
        return (torch.as_tensor(observations) - mean) / std

    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    actor, critic, log_std = network(12), network(1), nn.Parameter(torch.full((12,), -0.8))
    parameters = [*actor.parameters(), *critic.parameters(), log_std]
    optimizer = torch.optim.Adam(parameters, fused=True)
    walk, mean, std = BareWalk(envs, threads, seed), torch.zeros(48), torch.ones(48)
    ages, iterations = (
        np.random.default_rng(seed).integers(LIMIT, size=envs),
        steps // envs // horizon,
    )
    observations = walk.observe()
    for iteration in range(iterations):
        optimizer.param_groups[0]["lr"], rollout = 2e-3 * (1 - iteration / iterations), []
        with torch.no_grad():
            for _ in range(horizon):
                actions = actor(normalized(observations)) + log_std.exp() * torch.randn(envs, 12)
                rewards, terminated = walk.step(actions.numpy())
                ages, after = ages + 1, walk.observe()
                ended = terminated | (ages >= LIMIT)
                rollout.append((observations, actions.numpy(), after, rewards, terminated, ended))
                if ended.any():
                    walk.restart(ended)
                    ages[ended], after = 0, walk.observe()
                observations = after
            raw, actions, afters, rewards, terminated, ended = (
                torch.from_numpy(np.stack(column)).float() for column in zip(*rollout, strict=True)
            )
            inputs = normalized(raw)
            values, next_values = critic(inputs)[..., 0], critic(normalized(afters))[..., 0]
            advantages = (1 - gamma) * rewards + gamma * (1 - terminated) * next_values - values
            for step in reversed(range(horizon - 1)):
                advantages[step] += gamma * lam * (1 - ended[step]) * advantages[step + 1]
            standardized = (advantages - advantages.mean()) / advantages.std()
            columns = inputs, actions, log_prob(inputs, actions), standardized, advantages + values
            columns = [column.flatten(0, 1) for column in columns]
        for _ in range(4):
            for rows in torch.randperm(envs * horizon).chunk(4):
                inputs, actions, before, weights, targets = (column[rows] for column in columns)
                ratios = (log_prob(inputs, actions) - before).exp()
                gain = torch.minimum(ratios * weights, ratios.clamp(0.8, 1.2) * weights).mean()
                optimizer.zero_grad()
                ((critic(inputs)[:, 0] - targets).square().mean() - gain).backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
        mean.lerp_(raw.mean((0, 1)), 1 / (iteration + 1))
        std.lerp_(raw.std((0, 1)) + 0.01, 1 / (iteration + 1))
    return lambda observations: actor(normalized(observations)).detach().numpy()
