"""Loops with a NumPy policy that record nothing and send nothing anywhere."""

import contextlib

import gymnasium
import mujoco
import numpy as np
from protocol import CORES, numpy_policy, rate, serve

from flame_rl.envs.engine import mujoco_untimed

HEIGHTS = {"Hopper-v5": (1, 0.7, 9, 0.2), "Walker2d-v5": (1, 0.8, 2, 1), "Ant-v5": (2, 0.2, 1, 9)}
"""Which position is the height, its range, and the largest tilt. Fallen bodies are slower to
simulate, so a fair limit has to end episodes where the task does."""


def physics_rate(name, size):
    env = gymnasium.make(name).unwrapped
    model, substeps, rng = env.model, env.frame_skip, np.random.default_rng(0)
    bodies = [mujoco.MjData(model) for _ in range(size)]
    views = [view for body in bodies for view in (body.qpos, body.qvel)]
    controls = [body.ctrl for body in bodies]
    act = numpy_policy(np.zeros(model.nq + model.nv), env.action_space)

    def step():
        states = np.concatenate(views).reshape(size, -1)
        if name in HEIGHTS:
            at, low, high, tilt = HEIGHTS[name]
            fallen = (states[:, at] < low) | (states[:, at] > high) | (abs(states[:, 2]) > tilt)
            for row in fallen.nonzero()[0]:
                mujoco.mj_resetData(model, bodies[row])
                bodies[row].qpos += rng.uniform(-1, 1, model.nq) * env._reset_noise_scale
        for body, control, action in zip(bodies, controls, act(states), strict=True):
            control[:] = action
            mujoco.mj_step(model, body, substeps)
        return size

    rate(step)


def gymnasium_rate(name, size):
    envs = [gymnasium.make(name, disable_env_checker=True) for _ in range(size)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    act = numpy_policy(envs[0].observation_space, envs[0].action_space)

    def step():
        for row, action in enumerate(act(np.array(observations))):
            observations[row], _, terminated, truncated, _ = envs[row].step(action)
            if terminated or truncated:
                observations[row] = envs[row].reset()[0]
        return size

    rate(step)


def collection(env, envs, engine="auto", untimed=False):
    """One core's share. `untimed` switches off MuJoCo's profiler, as executors do."""
    loop = physics_rate if engine == "auto" else gymnasium_rate
    with mujoco_untimed() if untimed else contextlib.nullcontext():
        loop(env, envs // CORES)


def random_atari(env, envs):
    """With ale-py's own threads, and its defaults."""
    from ale_py.vector_env import AtariVectorEnv

    games, rng = AtariVectorEnv(env, envs, num_threads=CORES), np.random.default_rng(0)
    games.reset(seed=0)
    rate(lambda: len(games.step(rng.integers(games.single_action_space.n, size=envs))[1]))


if __name__ == "__main__":
    serve(globals())
