"""RLlib's env runners, on the cluster at RAY_ADDRESS."""

import importlib

import psutil
import ray
from protocol import CORES, HORIZON, rate, serve
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env


def env_runners(env, envs, runners, vectorize):
    ray.init(address="auto", log_to_driver=False)
    config = PPOConfig().environment(env).training(train_batch_size_per_learner=envs * HORIZON)
    config.fault_tolerance(restart_failed_env_runners=False)
    gaussian = env != "CartPole-v1"
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], free_log_std=gaussian))
    config.env_runners(
        num_env_runners=runners,
        num_envs_per_env_runner=envs // max(runners, 1),
        rollout_fragment_length=HORIZON,
        gym_env_vectorize_mode=vectorize,
    )
    return EnvRunnerGroup(config=config, local_env_runner=not runners)


def sample(group):
    local = not group.num_remote_workers()
    batches = group.foreach_env_runner(lambda runner: runner.sample(), local_env_runner=local)
    assert batches, "every env runner failed"
    return sum(len(episode) for episodes in batches for episode in episodes)


def collection(env, envs, runners=CORES, vectorize="sync"):
    group = env_runners(env, envs, runners, vectorize)
    rate(lambda: sample(group))


def many_agents(env, envs):
    """One shared policy. A step of all agents counts once, as it does for us."""
    module, _, function = env.partition(":")
    build = getattr(importlib.import_module(module), function)
    ray.init(address="auto", log_to_driver=False)
    register_env("game", lambda _: ParallelPettingZooEnv(build()))
    config = PPOConfig().environment("game").training(train_batch_size_per_learner=envs * 100)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64]))
    config.env_runners(
        num_env_runners=CORES, num_envs_per_env_runner=envs // CORES, rollout_fragment_length=100
    )
    group = EnvRunnerGroup(config=config, local_env_runner=False)
    rate(lambda: sample(group))


def memory(env, envs, iterations=5):
    group = env_runners(env, envs, CORES, "sync")
    for _ in range(iterations):
        sample(group)
    sizes = group.foreach_env_runner(
        lambda _: psutil.Process().memory_info().rss, local_env_runner=False
    )
    return max(sizes) / 2**20


if __name__ == "__main__":
    serve(globals())
