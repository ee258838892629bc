"""DQN as a plain torch loop, to hold a run with a user's network against."""

import numpy as np
import torch

import flame_rl
from flame_rl.algorithms.api import ReplayBuffer
from recording import train
from toy_envs import Noise

DQN = {"warm_up": 16, "minibatch": 16, "intensity": 4, "envs": 2, "iterations": 3}
DQN |= {"dueling": False, "compress_values": False, "decay_lr": False, "huber": 0.0}
DQN |= {"lr": 0.01, "target_every": 4, "max_grad_norm": 0, "normalize_observations": False}
POINTS = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)


def plain_dqn(build, minibatches):
    """As a careful author would write it."""
    online, target = build(), build().requires_grad_(False)
    modes = [(part, part.training) for part in online.modules()]
    optimizer = torch.optim.Adam([p for p in online.parameters() if p.requires_grad], DQN["lr"])
    for number, (rng, obs, next_obs, actions, returns, discounts) in enumerate(minibatches):
        if number % DQN["target_every"] == 0:
            target.load_state_dict(online.state_dict())
        with torch.no_grad():
            best = online.eval()(next_obs.clone()).argmax(dim=1, keepdim=True)
            targets = returns + discounts * target.eval()(next_obs.clone()).gather(1, best)[:, 0]
        for part, mode in modes:
            part.training = mode
        torch.set_rng_state(rng)
        optimizer.zero_grad()
        (0.5 * (online(obs.clone()).gather(1, actions)[:, 0] - targets).square().mean()).backward()
        for parameter in online.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        optimizer.step()
    return online.eval()


def outputs(policy):
    return policy._batched._body(POINTS)


def assert_learns_as_plain_dqn(builder, has_batch_norm, monkeypatch, **settings):
    first_build, minibatches, stacks = [], [], ReplayBuffer.stacks

    def network(*both):
        first_build[:] = first_build or (torch.get_rng_state(), both)
        return builder(*both)

    def build():
        torch.set_rng_state(first_build[0])
        return builder(*first_build[1])

    def recorded(*arguments):
        for steps in stacks(*arguments):
            columns = *steps.inputs(), steps.samples.long(), steps.returns, steps.discounts
            minibatches.append((torch.get_rng_state(), *map(torch.clone, columns)))
            yield steps

    monkeypatch.setattr(ReplayBuffer, "stacks", recorded)
    run = train("dqn", Noise, network=network, **DQN, **settings)
    with torch.random.fork_rng():
        expected, untrained = plain_dqn(build, minibatches), build().eval()
    with torch.no_grad():
        wanted, at_first = (x(torch.tensor(POINTS)).numpy() for x in (expected, untrained))
    assert abs(wanted - at_first).max() > 0.05
    loaded = flame_rl.load_policy(run.folder, network=builder)
    # Adam makes full steps of the rounding errors in a bias that batch normalization cancels.
    np.testing.assert_allclose(outputs(loaded), wanted, atol=0.02 if has_batch_norm else 1e-4)
