"""The ARS of sb3-contrib."""

import torch
from protocol import CORES, POPULATION, rate, serve
from sb3_contrib import ARS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def evolution(env):
    """Its quickest way: candidates are shared out among one process for each core."""

    def make():
        return VecNormalize(make_vec_env(env, 1), norm_reward=False)

    torch.set_num_threads(1)
    model = ARS("LinearPolicy", make(), n_delta=POPULATION // 2, n_top=4, device="cpu")
    processes = AsyncEval([make] * CORES, model.policy)

    def generation():
        before = model.num_timesteps
        model.learn(1, reset_num_timesteps=False, async_eval=processes)
        return model.num_timesteps - before

    close, processes.close = processes.close, lambda: None  # `learn` would close them.
    rate(generation)
    close()


if __name__ == "__main__":
    serve(globals())
