"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018).

For choices, sums over every action take the place of one drawn action (Christodoulou, 2019).
With a memory, the actor and the critics share it, and the critics' loss alone trains it.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.replayed import Minibatch, Replayer, ReplaySettings
from flame_rl.algorithms.settings import setting
from flame_rl.algorithms.task import Task
from flame_rl.envs.spaces import Space, has_image
from flame_rl.envs.trees import Tree
from flame_rl.errors import InputError
from flame_rl.networks.action_values import follow, frozen_copy
from flame_rl.networks.actor import SoftActor
from flame_rl.networks.adam import FlatAdam
from flame_rl.rollout.layout import ActionLayout


def soft_values(values: Tensor, chances: Tensor, log_probs: Tensor, temperature: Tensor) -> Tensor:
    """Equation 3 [n], by the lower of twin values [2, n, k], for k actions with chances [n, k]."""
    return (chances * (values.amin(dim=0) - temperature * log_probs)).sum(dim=1)


class SAC:
    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        envs: int = 4
        groups: int = 2
        horizon: int = 16
        hidden: tuple[int, ...] = (128, 128)
        normalize_observations: bool = False
        capacity: int = 1_000_000
        intensity: float = 128.0
        lr: float = setting(1e-3, "Adam's learning rate.")
        tau: float = setting(0.01, "How far the target critics move at each step.", 0, 1)
        temperature: float = setting(0.2, "The first weight of entropy.", 1e-9)
        target_entropy: float = setting(
            -1.0, "For each continuous value; for choices, as a share of the most.", -math.inf
        )

        @classmethod
        def defaults(cls, observation_space: Space, action_space: Space) -> dict[str, Any]:
            layout = ActionLayout(action_space)
            if len(layout.counts) + bool(layout.continuous) > 1:
                raise InputError(
                    f"SAC takes Boxes or one Discrete as actions, not {action_space}. Use ppo."
                )
            found: dict[str, Any] = {}
            if layout.choices:
                found |= {"target_entropy": 0.5, "n_step": 5, "intensity": 32.0}
                found |= {"normalize_observations": True}
            if has_image(observation_space):
                found |= {"lr": 3e-4, "intensity": 8.0, "capacity": 100_000}
            return found

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings, layout = settings, task._layout
        if layout.choices and not 0 <= settings.target_entropy < 1:
            raise InputError(
                "For choices, target_entropy is a share of the most entropy. Give one from 0 to "
                f"under 1, not {settings.target_entropy}."
            )
        head, outputs = "stochastic", layout.choices
        if layout.continuous:
            head, outputs = "squashed", 2 * layout.continuous
        self.actor = task._make_policy(SoftActor, head, outputs, 0.01, layout)
        self.critics = task._make_twin_critics()
        first = torch.tensor(math.log(settings.temperature), device=task.device)
        self.log_temperature = nn.ParameterList([first])  # A module, so that init= takes it too.
        self.actor_optimizer = FlatAdam([*self.actor.body.parameters(), *self.log_temperature])
        taught = nn.ModuleDict({"critics": self.critics, "memory": self.actor.memory})  # type: ignore[dict-item]
        self.target = frozen_copy(taught)
        self.critic_optimizer = FlatAdam(taught.parameters())
        self.replay = Replayer(settings, task)

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        memory = self.actor.memory
        sources = [*self.critics.parameters(), *(memory.parameters() if memory else ())]
        targets, figures = list(self.target.parameters()), []
        if not self.replay.replayed:  # init= may have brought a memory, and no target for it.
            follow(targets, sources, 1.0)
        for steps in self.replay.minibatches(experience, progress):
            figures.append(self._descend(steps))
            follow(targets, sources, self.settings.tau)
        names = "value_loss", "policy_loss", "entropy", "temperature"
        return self.replay.report(names, figures)

    def _descend(self, steps: Minibatch) -> tuple[Tensor, ...]:
        temperature = self.log_temperature[0].detach().exp()
        now, later = steps.seen_through(self.actor.memory)
        with torch.no_grad():
            judged, judged_later = now, steps.seen_through(self.target["memory"])[1]  # type: ignore[arg-type]
            if self.settings.critic_keys:
                judged, judged_later = steps.critic_inputs
            actions, chances, log_probs = self.actor(later, steps.later_masks)
            values = self.target["critics"](judged_later, actions)
            futures = soft_values(values, chances, log_probs, temperature)
            targets = steps.returns.addcmul(steps.discounts, futures)
        value_loss = self._fit_critics(steps, judged, targets, continuous=actions is not None)
        if self.actor.memory:
            now = judged = now.detach()
        return value_loss, *self._improve_actor(now, judged, steps.masks, temperature), temperature

    def _fit_critics(
        self, steps: Minibatch, inputs: Tree, targets: Tensor, continuous: bool
    ) -> Tensor:
        values = self.critics(inputs, steps.samples if continuous else None)
        if not continuous:
            values = values.gather(2, steps.samples.long().expand(2, -1, -1))
        errors = values.squeeze(2) - targets
        loss = (errors.square() * steps.weights).mean()
        self.critic_optimizer.minimize(loss, self.settings.lr)
        steps.reprioritize(errors.detach().abs().mean(dim=0))
        return loss.detach()  # type: ignore[no-any-return]

    def _improve_actor(
        self, inputs: Tree, critic_inputs: Tree, masks: Tensor | None, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One step on equation 7 for the actor, and on equation 18 for the temperature."""
        actions, chances, log_probs = self.actor(inputs, masks)
        values = self.critics(critic_inputs, actions)
        loss = -soft_values(values, chances, log_probs, temperature).mean()
        entropy = -(chances * log_probs).detach().sum(dim=1).mean()
        unit: Any = math.log(chances.shape[1]) if actions is None else actions.shape[1]
        if masks is not None:
            unit = masks.sum(dim=1).log().mean()
        excess = entropy - self.settings.target_entropy * unit
        self.actor_optimizer.minimize(loss + self.log_temperature[0] * excess, self.settings.lr)
        return loss.detach(), entropy


class RNNSAC(SAC):
    """SAC, with other defaults."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SAC.Settings):
        memory: Literal["none", "gru", "lstm"] = "lstm"
        hidden: tuple[int, ...] = (64,)
        normalize_observations: bool = True
        capacity: int = 100_000
        minibatch: int = 256
