"""Algorithms for tests of shards. Nodes of a cluster import this too."""

import os
import signal
import time
from dataclasses import dataclass

import torch

import flame_rl
from faulty_envs import claim, note
from flame_rl.algorithms.api import FlatAdam
from flame_rl.algorithms.ppo import PPO
from flame_rl.nn.collectives import current_shard


class Stricken(PPO):
    """While the file `armed` exists, the last shard sends its process a signal, when the others
    have brought their gradients to an exchange. Or it raises, for a signal of 0."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(PPO.Settings):
        armed: str = ""
        signal: int = int(signal.SIGKILL)

    def _gradient_step(self, *arguments):
        shard, settings = current_shard(), self.settings
        if shard.index == shard.count - 1 and claim(settings.armed):
            note(f"{settings.armed}.journal", "struck")
            time.sleep(0.1)
            if not settings.signal:
                raise ZeroDivisionError("in the last shard")
            os.kill(os.getpid(), settings.signal)
        return super()._gradient_step(*arguments)


class PolicyGradient:
    """On whole episodes, with a baseline that each shard keeps for itself."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(flame_rl.Settings):
        horizon: int = 0
        episodes_per_iteration: int = 8
        optimizer: str = "flat"

    def __init__(self, settings, task):
        self.kind, self.actor, self.baseline = settings.optimizer, task.make_actor(), 0.0
        parameters = list(self.actor.parameters())
        self.optimizer = (
            FlatAdam(parameters) if self.kind != "torch" else torch.optim.Adam(parameters, 0.01)
        )

    def update(self, experience, progress):
        returns = experience.tensor(experience.returns(0.9))
        passes = experience.minibatches(2)
        if self.kind == "out of step":
            passes = torch.arange(len(experience)).split(5)
        for rows in passes:
            log_probs, _ = self.actor(experience.inputs[rows], experience.samples[rows], None)
            self.descend(-(log_probs * (returns[rows] - self.baseline)).mean())
        self.baseline += 0.5 * (returns.mean().item() - self.baseline)
        return {"baseline": self.baseline, "steps": experience.total_steps}

    def descend(self, loss):
        if self.kind == "torch":
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        else:
            self.optimizer.minimize(
                loss, 0.01 * abs(loss.item()) if self.kind == "own lr" else 0.01
            )
