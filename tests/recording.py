"""An algorithm that learns nothing and keeps what it was given, for tests to look at."""

import tempfile
from types import SimpleNamespace

import torch

import flame_rl

_TENSORS = ("inputs", "critic_inputs", "final_critic_inputs", "masks", "samples", "log_probs")


def record(env, **keywords):
    """The run, and for each iteration its Experience's fields and the actor's view of them."""
    seen = []

    class Recording:
        Settings = flame_rl.Settings

        def __init__(self, settings, task):
            self.actor = task.make_actor()
            with torch.no_grad():  # A new actor's outputs are all near 0, which would hide faults.
                for parameter in self.actor.parameters():
                    parameter += 0.1 * torch.randn_like(parameter)

        def update(self, experience, progress):
            fields = {name: getattr(experience, name) for name in _TENSORS}
            with torch.no_grad():
                again = self.actor(experience.inputs, experience.samples, experience.masks)
                fields["outputs"] = self.actor.body(experience.inputs)
            fields["log_probs_again"], fields["entropies"] = again
            seen.append(SimpleNamespace(whole=experience, episodes=experience.episodes, **fields))
            return {}

    return train(Recording, env, **{"envs": 2, "horizon": 8} | keywords), seen


def train(algorithm, env, **keywords):
    """One quiet iteration in this process, unless the keywords say otherwise."""
    usual = {"iterations": 1, "groups": 1, "quiet": True, "out": tempfile.mkdtemp(dir=".")}
    usual |= {} if "runner" in keywords else {"workers": 0}
    return flame_rl.train(algorithm, env, **usual | keywords)
