"""SBX, which is Stable-Baselines3 in JAX."""

from flax import linen
from protocol import OFF_POLICY, rate, serve
from sbx import DQN, PPO, SAC
from with_sb3 import learn, make, replay_work


def default_ppo(env, processes=False):
    """With the batch sizes and the network of flame-rl's defaults for continuous actions."""
    network = {"net_arch": [64, 64], "activation_fn": linen.relu}
    work = {"n_steps": 64, "n_epochs": 6, "batch_size": 256, "policy_kwargs": network}
    model = PPO("MlpPolicy", make(env, 16, processes, 1), **work)
    learn(model, 2048)  # It compiles, which is left out.
    rate(lambda: learn(model, 1024))


def off_policy(env, algorithm):
    kind = {"dqn": DQN, "sac": SAC}[algorithm]
    model = kind("MlpPolicy", make(env, 4, False, 1), **replay_work(algorithm))
    learn(model, 2 * OFF_POLICY[algorithm]["minibatch"])
    rate(lambda: learn(model, 64))


if __name__ == "__main__":
    serve(globals())
