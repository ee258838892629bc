"""Proximal policy optimization (Schulman et al., 2017), with the clipped objective.

Advantages are estimated again before each pass, as Andrychowicz et al. (2021) advise, unless that
would take a pass of a shared image encoder. With a memory, minibatches are made of sequences, and
the critic reads the actor's memory. With `overlap`, it clips about the present policy, and weights
steps for the one that acted (Hilton et al., 2021).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms import losses
from flame_rl.algorithms.api import (
    ActionLayout,
    Experience,
    FlatAdam,
    InputError,
    Scale,
    Sequences,
    SequenceSettings,
    Task,
    TimeLimitBootstrap,
    TimeLimitDiscount,
    ValueNormalizer,
    has_image,
    setting,
    take,
    value_at,
)

_KL_SLACK = 1.5
_FEWEST_ITERATIONS = 150
_FEWEST_IN_A_SHARD = 64
_UNITS_IN_A_TILE = 2**21
"""Of the widest layer, over all rows."""
_HIGHEST_SCALED_LR, _SHORTEST_SCALED_HORIZON = 2.4e-3, 32


class PPO:
    """An actor and a critic, trained for a few epochs on each iteration's steps."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SequenceSettings):
        tolerates_lag: ClassVar[bool] = True
        _presets: ClassVar[dict[str, dict[str, Any]]] = {
            "atari": {"hidden": (), "activation": "relu", "lr": 4e-4, "epochs": 3}
            | {"standardize_pixels": True, "learner_threads": 2},
            "many_joints": {"hidden": (128, 128), "activation": "tanh", "log_std": -1.5}
            | {"desired_kl": 0.04, "gamma": 0.99, "lam": 0.9, "horizon": 128},
        }

        horizon: int = setting(
            64, "Steps of each env an iteration; 0 is whole episodes.", alias="n_steps"
        )
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        critic_hidden: tuple[int, ...] | None = setting(
            None, "Widths of the critic, if they are not those of hidden.", 1, 65_536
        )
        critic_lr_factor: float = setting(
            1.0, "The critic's learning rate, as a multiple of lr.", 1e-6
        )
        decay_lr: bool = setting(True, "Unless lr is a schedule, lower it linearly to 0.")
        epochs: int = setting(8, "Passes over each iteration's steps.", 1, alias="n_epochs")
        minibatch: int = setting(256, "About the steps in a gradient step.", 1, alias="batch_size")
        gamma: float = setting(0.99, "The discount factor.", 0, 1)
        adapt_gamma: bool = setting(
            False, "Lower gamma to suit a short time limit. On, unless gamma is given."
        )
        lam: float = setting(
            0.95, "The lambda of generalized advantage estimation.", 0, 1, alias="gae_lambda"
        )
        clip: float | str = setting(
            0.2, "How far a probability ratio may move from 1.", alias="clip_range", scheduled=True
        )
        entropy: float | str = setting(
            0.0, "The weight of the entropy bonus.", alias="ent_coef", scheduled=True
        )
        value_weight: float = setting(0.5, "The weight of the critic's loss.", alias="vf_coef")
        max_grad_norm: float = setting(0.5, "Gradients are scaled down to this; 0 is never.")
        target_kl: float = setting(
            0.0, "An update ends early past 1.5 times this KL divergence; 0 is never."
        )
        desired_kl: float | str = setting(
            0.0,
            "Steer the learning rate, from lr, to this KL divergence an update.",
            scheduled=True,
        )
        log_std: float = setting(
            -0.8, "The initial log standard deviation, where bounds are -1 and 1.", -20, 5
        )
        log_std_init: float | None = setting(
            None, "In place of log_std: the same, in the env's own units.", -50, 50
        )
        many_joints: bool = setting(
            False, "Defaults for many joints. On for 8 or more action values."
        )
        share_encoder: bool = setting(False, "The actor and the critic share one image encoder.")
        standardize_pixels: bool = setting(False, "Scale each pixel by its running statistics.")

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.desired_kl and isinstance(self.lr, str):
                raise InputError(
                    "desired_kl steers the learning rate, so lr is only its first value. Give lr "
                    "as a number, or set desired_kl=0. desired_kl may itself be a schedule."
                )
            if self.log_std_init is not None and self.log_std != type(self).log_std:
                raise InputError("log_std and log_std_init set the same thing. Give one of them.")
            is_one_minibatch = 0 < self.envs * self.horizon < 1.5 * self.minibatch
            if self.desired_kl and self.epochs == 1 and is_one_minibatch:
                raise InputError(
                    "desired_kl needs two gradient steps an update, as the second measures the "
                    "first. Raise epochs, lower minibatch, or set desired_kl=0."
                )

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            if has_image(observation_space):
                found = {"lr": 3e-4, "epochs": 4, "entropy": 0.01, "activation": "relu"}
                return found | {"share_encoder": True}
            if ActionLayout(action_space).continuous:
                return {
                    "activation": "relu",
                    "critic_lr_factor": 3.0,
                    "epochs": 6,
                    "gamma": 0.995,
                    "lr": 6e-4,
                }
            return {"entropy": 0.005}

        def for_batched_env(
            self, observation_space: Any, steps: int, given: frozenset[str]
        ) -> dict[str, Any]:
            """As many envs as leave the run enough iterations, and a few large gradient steps."""
            horizon = self.horizon if "horizon" in given else 16
            if not horizon:
                return {}
            most = max(1, steps // (horizon * _FEWEST_ITERATIONS))
            envs = self.envs if "envs" in given else min(max(1 << most.bit_length() - 1, 16), 4096)
            found = {"envs": envs, "horizon": horizon, "groups": min(max(envs // 128, 2), 16)}
            if has_image(observation_space) or self.memory != "none":
                return found | {"minibatch": max(self.minibatch, envs * horizon // 8)}
            return found | {
                "minibatch": max(128, envs * horizon // 8),
                "epochs": 3,
                "hidden": (128, 128),
                "lr": 2e-3,
                "critic_lr_factor": 1.0,
                "gamma": 0.98,
                "lam": 0.9,
            }

        def scaled(self, scale: Scale) -> dict[str, Any]:
            """Cheap steps leave the learner the bottleneck. They get shards, or else a wider batch
            and fewer gradient steps. Any other env may be slow, so its batch is only spread."""
            found = super().scaled(scale) | {"overlap": True}
            if has_image(scale.observation_space) and not scale.has_gpu:
                return found | {"learner_threads": min(scale.executors, 8)}
            if not scale.has_engine:
                return found
            if scale.may_shard:
                return self._sharded(scale)
            least = max(64, 4 * scale.executors, self.envs)
            envs = self.envs if "envs" in scale.given else scale.at_least(least)
            steps = 2048 if "envs" in scale.given else max(2048, self.envs * self.horizon)
            horizon = self.horizon if "horizon" in scale.given else max(16, steps // envs)
            found |= {"groups": min(scale.executors, envs), "envs": envs, "horizon": horizon}
            if (
                minibatch := envs * horizon // 4
            ) > self.minibatch and "minibatch" not in scale.given:
                found |= {
                    "minibatch": minibatch,
                    "epochs": round(self.epochs * 2 / 3),
                    "lr": 2 * value_at(self.lr, 0),
                }
            # Compiling takes seconds, which a few executors would not win back.
            return found | {"compile": scale.executors >= 8 and self.memory == "none"}

        def _sharded(self, scale: Scale) -> dict[str, Any]:
            """A minibatch grows only as far as gives each shard enough of it. An iteration grows
            less, since a policy needs many of them to leave a poor gait."""
            growth = math.ceil(_FEWEST_IN_A_SHARD * scale.executors / self.minibatch)
            growth = 1 if scale.given & {"envs", "minibatch"} else growth
            envs = self.envs if "envs" in scale.given else scale.at_least(self.envs * growth)
            episodes = scale.at_least(self.episodes_per_iteration * growth)
            groups = self.groups if "groups" in scale.given else scale.executors
            shards = min(scale.executors, envs, groups)
            if "episodes_per_iteration" in scale.given and not self.horizon:
                shards = min(shards, self.episodes_per_iteration)
            lr = value_at(self.lr, 0)
            horizon = max(_SHORTEST_SCALED_HORIZON, 2 * self.horizon // growth)
            return {
                "horizon": min(self.horizon, horizon),
                "shards": shards if shards > 1 else 0,
                "groups": shards,
                "envs": envs,
                "episodes_per_iteration": episodes,
                "minibatch": self.minibatch * growth,
                "lr": max(lr, min(lr * growth, _HIGHEST_SCALED_LR)),
                "compile": shards >= 8 and self.memory == "none",
            }

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings, self.has_lag = settings, task.has_lag
        log_std: Any = settings.log_std
        if settings.log_std_init is not None:
            scales = task.action_scales  # That of a value whose bounds are equal is 0.
            log_std = settings.log_std_init - np.log(np.where(scales > 0, scales, 1))
        self.actor = task.make_actor(
            log_std,
            share_encoder=settings.share_encoder,
            standardize_pixels=settings.standardize_pixels,
        )
        self.critic = task.make_critic(settings.critic_hidden)
        self.scale = ValueNormalizer()
        self.bootstrap = TimeLimitBootstrap()
        self.discount = TimeLimitDiscount()
        parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = FlatAdam(parameters, settings.max_grad_norm, eps=1e-5)
        self.optimizer.set_lr_scale(self.critic.parameters(), settings.critic_lr_factor)
        self.step = task.make_step(self._gradient_step)
        self.lr_factor = 1.0
        """What `desired_kl` has multiplied the learning rate by."""

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, memory = self.settings, self.actor.memory
        decays = settings.decay_lr and not settings.desired_kl
        lr = value_at(settings.lr, progress, decays=decays) * self.lr_factor
        clip, entropy = (value_at(x, progress) for x in (settings.clip, settings.entropy))
        sequences = Sequences(experience, memory, settings.sequence) if memory else None
        gamma = settings.gamma
        metrics: dict[str, float] = {}
        if settings.adapt_gamma:
            gamma = metrics["gamma"] = self.discount(experience, gamma)
        self.scale.update(experience.returns(gamma))
        most_kl, steps = _KL_SLACK * settings.target_kl, 0
        for minibatches in self._epochs(experience, sequences, gamma, metrics):
            reports = []  # The metrics are those of the last pass.
            for minibatch in minibatches:
                reports.append(report := self.step(lr, clip, entropy, *minibatch))
                if is_far := most_kl and losses.approximate_kl(report[-1]) > most_kl:
                    break
            steps += len(reports)
            if is_far:
                break
        policy_losses, value_losses, entropies, log_ratios = zip(*reports, strict=True)
        moved = torch.cat(log_ratios)
        metrics |= {
            "policy_loss": torch.stack(policy_losses).mean().item(),
            "value_loss": torch.stack(value_losses).mean().item(),
            "entropy": torch.cat(entropies).mean().item(),
            "kl": losses.approximate_kl(moved).item(),
            "clip_fraction": (moved.expm1().abs() > clip).float().mean().item(),
        }
        if settings.desired_kl:
            desired = value_at(settings.desired_kl, progress, decays=settings.decay_lr)
            factor = _steered(self.lr_factor, metrics["kl"], desired)
            # The divergence is measured before each step, and an early end keeps it small.
            may_rise = steps > 1 and not is_far
            self.lr_factor = factor if may_rise else min(factor, self.lr_factor)
            metrics["lr"] = lr
        return metrics | ({"minibatches": steps} if most_kl else {})

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        return self.critic(critic_inputs) * self.scale.value  # type: ignore[no-any-return]

    def _epochs(
        self,
        experience: Experience,
        sequences: Sequences | None,
        gamma: float,
        metrics: dict[str, float],
    ) -> Iterator[Any]:
        """For each pass, its minibatches as the gradient step takes them. It adds to `metrics`."""
        log_probs, weights = experience.log_probs, None
        if self.has_lag:
            log_probs = experience.log_probs_under(self._from_inputs(self.actor), sequences)
            weights = losses.lag_weights(log_probs, experience.log_probs)
        for epoch in range(self.settings.epochs):
            if epoch == 0 or not self.actor.encoder:
                advantages, targets, values = self._advantages(experience, sequences, gamma)
                if epoch == 0:
                    metrics["explained_variance"] = losses.explained_variance(*values)
                advantages = advantages if weights is None else advantages * weights
            columns = experience.samples, log_probs, advantages, targets
            yield (
                (*seen, *(x.index_select(0, rows) for x in columns))
                for rows, *seen in self._minibatches(experience, sequences)
            )

    def _advantages(
        self, experience: Experience, sequences: Sequences | None, gamma: float
    ) -> tuple[Tensor, Tensor, tuple[Any, Any]]:
        """Standardized advantages, and the critic's targets in its own units. Then its values and
        its targets in the env's."""
        critic = self._from_inputs(self.critic)
        values, finals = (x * self.scale.value for x in experience.values(critic, sequences))
        finals = self.bootstrap(experience, values, finals, gamma)
        advantages = experience.advantages(values, finals, gamma, self.settings.lam)
        returns = advantages + values
        targets = experience.tensor(returns / self.scale.value)
        return experience.tensor(losses.standardize(advantages)), targets, (values, returns)

    def _from_inputs(self, network: Callable[..., Any]) -> Callable[..., Any]:
        """The actor or the critic, behind the encoder that they may share."""
        if encoder := self.actor.encoder:
            return lambda inputs, *rest: network(encoder(inputs), *rest)
        return network

    def _gradient_step(
        self, lr: Any, clip: float, entropy: float, *minibatch: Any
    ) -> tuple[Tensor, ...]:
        tiles = len(minibatch[-1]) * max(self.settings.hidden, default=0) // _UNITS_IN_A_TILE
        if tiles > 1 and minibatch[-1].is_cpu and not (self.step.is_static or self.actor.memory):
            gradient, *report = self._tiled_gradient(tiles, clip, entropy, minibatch)
        else:
            gradient, *report = self._gradient(clip, entropy, *minibatch)
        if most_kl := _KL_SLACK * self.settings.target_kl:  # The step that ends an update is void.
            lr = lr * (losses.approximate_kl(report[-1]) <= most_kl).double()
        self.optimizer.step(gradient, lr)
        return tuple(report)

    def _tiled_gradient(
        self, tiles: int, clip: float, entropy: float, minibatch: tuple[Any, ...]
    ) -> list[Any]:
        """As `_gradient`, a tile at a time, so that a CPU's cache can hold the activations."""
        size, found = len(minibatch[-1]), []
        for first, last in itertools.pairwise(size * n // tiles for n in range(tiles + 1)):
            tile = (None if x is None else take(x, slice(first, last)) for x in minibatch)
            *means, entropies, log_ratios = self._gradient(clip, entropy, *tile)
            found.append(
                (*(mean * ((last - first) / size) for mean in means), entropies, log_ratios)
            )
        *shares, entropies, log_ratios = zip(*found, strict=True)
        return [*(sum(each) for each in shares), torch.cat(entropies), torch.cat(log_ratios)]

    def _gradient(
        self, clip: float, entropy: float, weights: Any, *minibatch: Any
    ) -> tuple[Any, ...]:
        """Also gives both losses, and each row's entropy and log ratio. `weights` leave out a
        minibatch's padding, if it has any."""
        inputs, critic_inputs, masks, samples, old_log_probs, advantages, targets = minibatch
        inputs = encoder(inputs) if (encoder := self.actor.encoder) else inputs
        log_probs, entropies = self.actor(inputs, samples, masks)
        log_ratios = log_probs - old_log_probs
        squares = (
            self.critic(inputs if critic_inputs is None else critic_inputs) - targets
        ).square()
        bonuses = entropies
        if weights is not None:
            advantages, squares, bonuses = (x * weights for x in (advantages, squares, entropies))
        policy_loss = losses.clipped_surrogate_loss(log_ratios, advantages, clip)
        loss = policy_loss.add(value_loss := squares.mean(), alpha=self.settings.value_weight)
        if self.settings.entropy:
            loss = loss - entropy * bonuses.mean()
        report = policy_loss.detach(), value_loss.detach(), entropies.detach(), log_ratios.detach()
        return self.optimizer.gradient(loss), *report

    def _minibatches(self, experience: Experience, sequences: Sequences | None) -> Iterator[Any]:
        """For each: its rows, their weights, the actor's inputs, any of the critic's, and masks."""
        steps, size, weights = experience.total_steps, self.settings.minibatch, None
        count = math.ceil(steps / size) if self.step.is_static else max(1, round(steps / size))
        for rows in experience.minibatches(count, sequences):
            if sequences:
                rows, inputs = sequences.features(rows)
            else:
                rows, weights = self.step.padded(rows, min(size, 1 << (steps - 1).bit_length()))
                inputs = _select(experience.inputs, rows)
            critic_inputs = None
            if self.settings.critic_keys:
                critic_inputs = _select(experience.critic_inputs, rows)
                critic_inputs = (
                    torch.cat([inputs, critic_inputs], 1) if sequences else critic_inputs
                )
            yield rows, weights, inputs, critic_inputs, _select(experience.masks, rows)


def _steered(factor: float, kl: float, desired: float) -> float:
    """The next factor of the learning rate. The KL divergence goes about as the rate's square."""
    change = (desired / kl) ** 0.25 if kl > 0 else math.inf
    return min(max(factor * min(max(change, 1 / 1.5), 1.5), 1e-3), 10.0)


def _select(tree: Any, rows: Tensor) -> Any:
    if type(tree) is Tensor:
        return tree.index_select(0, rows)  # Quicker than [rows].
    return None if tree is None else take(tree, rows)
