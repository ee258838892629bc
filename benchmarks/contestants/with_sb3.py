"""Stable-Baselines3."""

import numpy as np
import torch
from protocol import HORIZON, OFF_POLICY, rate, serve
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

ZOO_NAMES = "batch_size gamma learning_rate ent_coef clip_range n_epochs gae_lambda max_grad_norm"
ZOO = {
    "HalfCheetah-v5": (64, 0.98, 2.0633e-05, 0.000401762, 0.1, 20, 0.92, 0.8, 0.58096),
    "Hopper-v5": (32, 0.999, 9.80828e-05, 0.00229519, 0.2, 5, 0.99, 0.7, 0.835671),
}
"""The tuned values of RL Baselines3 Zoo's hyperparams/ppo.yml, for ZOO_NAMES and vf_coef."""


def make(env, envs, processes, threads, seed=0):
    torch.set_num_threads(threads)
    if processes:  # Forked, since importing torch in each of them would take minutes.
        forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        return make_vec_env(env, envs, seed, **forked)
    return make_vec_env(env, envs, seed, vec_env_cls=DummyVecEnv)


def collection(env, envs, processes=False, threads=1):
    model = PPO("MlpPolicy", make(env, envs, processes, threads), n_steps=HORIZON, device="cpu")
    _, callback = model._setup_learn(10**9)

    def collect():
        model.collect_rollouts(model.env, callback, model.rollout_buffer, HORIZON)
        return HORIZON * envs

    rate(collect)


def ppo(env, processes=False, threads=1):
    envs = make(env, 16, processes, threads)
    model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=10, batch_size=64, device="cpu")
    rate(lambda: learn(model, 2048))


def atari_ppo(env, processes=False, threads=1):
    """The Nature CNN, shared by actor and critic, on SB3's own Atari preprocessing."""
    import ale_py  # noqa: F401

    torch.set_num_threads(threads)
    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = make_atari_env(f"{env.title()}NoFrameskip-v4", 16, 0, **forked if processes else {})
    work = {"n_steps": 64, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}
    model = PPO("CnnPolicy", VecFrameStack(envs, 4), device="cpu", **work)
    rate(lambda: learn(model, 1024))


def replay_work(algorithm):
    """4 envs take 16 steps each, and then a 256x256 network learns. Its DQN is the plain one."""
    minibatch, intensity = OFF_POLICY[algorithm].values()
    work = {
        "batch_size": minibatch,
        "train_freq": 16,
        "gradient_steps": 64 * intensity // minibatch,
    }
    work |= {
        "learning_starts": 0,
        "buffer_size": 100_000,
        "policy_kwargs": {"net_arch": [256, 256]},
    }
    if algorithm == "dqn":
        work["target_update_interval"] = 200
    return work


def off_policy(env, algorithm, threads=1):
    kind = {"dqn": DQN, "sac": SAC}[algorithm]
    model = kind("MlpPolicy", make(env, 4, False, threads), device="cpu", **replay_work(algorithm))
    rate(lambda: learn(model, 64))


def racer(env, seed, zoo, threads=1):
    """The Zoo normalizes under the default settings too, and they learn faster for it."""
    settings = {"gamma": 0.99}
    if zoo:
        settings = dict(zip([*ZOO_NAMES.split(), "vf_coef"], ZOO[env], strict=True), n_steps=512)
        settings["policy_kwargs"] = {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": [256, 256],
        }
    envs = VecNormalize(make(env, 1, False, threads, seed), gamma=settings["gamma"])
    return PPO("MlpPolicy", envs, seed=seed, stats_window_size=20, device="cpu", **settings)


def pace(env, zoo, threads=1):
    model = racer(env, 0, zoo, threads)
    rate(lambda: learn(model, model.n_steps))


def steps_to(env, target, seed, limit, zoo):
    """Steps until the last 20 episodes average `target`. Load does not change them."""
    model, best = racer(env, seed, zoo), -np.inf
    while best < target and model.num_timesteps < limit:
        learn(model, model.n_steps)
        if len(model.ep_info_buffer) == 20:
            best = max(best, float(np.mean([episode["r"] for episode in model.ep_info_buffer])))
    return {"steps": model.num_timesteps, "reached": best >= target, "best": best}


def learn(model, steps):
    model.set_logger(Logger(None, []))  # Else each call makes a new one, and a folder for it.
    model.learn(steps, reset_num_timesteps=False)
    return steps


if __name__ == "__main__":
    serve(globals())
