"""The naive way: a new env and torch model for each episode, and one torch call for each step."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import torch
from protocol import CORES, rate, serve
from torch import nn


def build(env):
    space = env.action_space
    outputs = space.n if hasattr(space, "n") else space.shape[0]
    first = nn.Linear(env.observation_space.shape[0], 64)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def play(name, weights):
    env = gymnasium.make(name)
    model = build(env)
    model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    steps, (observation, _), done = [], env.reset(), False
    while not done:
        outputs = model(torch.as_tensor(observation, dtype=torch.float32))
        if hasattr(env.action_space, "n"):
            action = torch.distributions.Categorical(logits=outputs).sample().item()
        else:
            action = torch.distributions.Normal(outputs, 1.0).sample().clamp(-1, 1).numpy()
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward))
        observation, done = following, terminated or truncated
    env.close()
    return steps


def own_loop(env, envs, episodes):
    weights = {key: x.numpy() for key, x in build(gymnasium.make(env)).state_dict().items()}
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def collect():
            count = min(episodes, 200 if env == "CartPole-v1" else 8)  # More gain nothing.
            played = pool.map(play, [env] * count, [weights] * count, chunksize=1 + count // 40)
            return sum(map(len, played))

        rate(collect)


if __name__ == "__main__":
    serve(globals())
