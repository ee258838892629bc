"""Policy networks, as the learner trains them."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flame_rl.nn.adam import split_like
from flame_rl.nn.memory import Memory
from flame_rl.policy.distributions import LOG_SQRT_2PI, LOG_STD_RANGE
from flame_rl.policy.own_network import OwnNetwork
from flame_rl.policy.spec import NetworkSpec
from flame_rl.policy.torch_networks import build_body
from flame_rl.spaces import ActionLayout, Array, Space, Tree

# Finite, so that 0 times it is 0, and no gradient is NaN.
_RULED_OUT = -1e30
_NEGLIGIBLE = -100.0
_AS_GOOD_AS_BOUND = 0.995


class PolicyNetwork(nn.Module):
    """A network that executors act with.

    If it has a `memory` or a shared `encoder`, its inputs are that one's features.
    """

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.memory: Memory | None = None
        self._shares_encoder = False

    @classmethod
    def build(
        cls, network: NetworkSpec, space: Space, gain: float, *arguments: Any, copies: Any = None
    ) -> Self:
        """For inputs of this space. `arguments` are those of a subclass, after its body."""
        actor = cls(build_body(*network.after_memory(space), gain, copies), *arguments)
        actor._shares_encoder = network.shares_encoder
        if network.memory_size:
            actor.memory = Memory(network, space, copies)
        return actor

    @property
    def encoder(self) -> nn.Module | None:
        """The part of the CNN that it shares with its critic, if it does."""
        return self.body.get_submodule("encoders") if self._shares_encoder else None

    @property
    def head(self) -> nn.Module:
        """The part that follows a memory or a shared encoder."""
        return self.body.get_submodule("mlp") if self._shares_encoder else self.body

    @property
    def own_network(self) -> OwnNetwork | None:
        """The user's, which the preprocessed observations go into."""
        first = self.memory.encoder if self.memory else self.body
        return first if isinstance(first, OwnNetwork) else None


class Actor(PolicyNetwork):
    """A stochastic policy: Gaussians for continuous values, and categoricals for choices."""

    log_std: Tensor
    bounded: Tensor

    def __init__(self, body: nn.Module, layout: ActionLayout, log_std: float | Array) -> None:
        super().__init__(body)
        self.register_buffer("bounded", torch.tensor(layout.bounded), persistent=False)
        self.groups = LogitPadder(layout)
        self._continuous, self._has_choices = layout.continuous, bool(layout.choices)
        if layout.continuous:
            self.log_std = nn.Parameter(
                torch.zeros(layout.continuous) + torch.tensor(log_std).float()
            )

    def forward(
        self, inputs: Tree, samples: Tensor, masks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The log-probability [n] of each sample, and the entropy [n] of its distribution."""
        outputs, split = self.head(inputs), self._continuous
        if not self._has_choices:
            return self._gaussian(outputs, samples)
        chosen, entropy = self._categoricals(outputs, samples, masks)
        if not split:
            return chosen, entropy
        density, more = self._gaussian(outputs[:, :split], samples[:, :split])
        return chosen + density, entropy + more

    def log_likelihood(
        self, inputs: Tree, samples: Tensor, masks: Tensor | None, min_std: float
    ) -> Tensor:
        """[n]: of recorded actions, which were clipped to their bounds. See `clipped_log_probs`."""
        outputs, split = self.head(inputs), self._continuous
        total: Any = self._categoricals(outputs, samples, masks)[0] if self._has_choices else 0
        if split:
            values = samples[:, :split]
            at_bound = self.bounded & (values.abs() >= 1)
            means = outputs[:, :split]
            total = total + clipped_log_probs(means, self.log_std, values, at_bound, min_std)
        return total  # type: ignore[no-any-return]

    def _categoricals(
        self, outputs: Tensor, samples: Tensor, masks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        log_probs = self.groups(outputs[:, self._continuous :], masks).log_softmax(dim=2)
        chosen = log_probs.gather(2, samples[:, self._continuous :, None].long()).sum(dim=(1, 2))
        return chosen, -(log_probs.exp() * log_probs).sum(dim=(1, 2))

    def _gaussian(self, means: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        noise = (values - means) / self.log_std.exp()
        constant = self.log_std.sum() + self._continuous * LOG_SQRT_2PI
        density = torch.add(-constant, noise.square().sum(dim=1), alpha=-0.5)
        return density, (constant + self._continuous / 2).expand(len(means))


class SquashedActor(PolicyNetwork):
    """Squashed Gaussians whose standard deviations depend on the input, or one categorical."""

    bounded: Tensor

    def __init__(self, body: nn.Module, layout: ActionLayout) -> None:
        super().__init__(body)
        self.register_buffer("bounded", torch.tensor(layout.bounded), persistent=False)
        self._all_bounded = bool(layout.bounded.all())

    def forward(self, inputs: Tree, masks: Tensor | None) -> tuple[Tensor | None, Tensor, Tensor]:
        """Actions to average over, and their probs and log_probs [n, k].

        That is one drawn action [n, values], which gradients pass through, or None for all choices.
        """
        return self.draw(self.head(inputs), masks)

    def deterministic(self, inputs: Tree, masks: Tensor | None) -> Tensor:
        """The squashed means [n, values], or the index [n, 1] of the likeliest choice."""
        outputs: Tensor = self.head(inputs)
        if not len(self.bounded):
            return self.draw(outputs, masks)[1].argmax(dim=1, keepdim=True)
        means = outputs.chunk(2, dim=1)[0]
        return means.tanh().where(self.bounded, means)

    def draw(self, outputs: Tensor, masks: Tensor | None) -> tuple[Tensor | None, Tensor, Tensor]:
        """As `forward`, from the outputs of a network."""
        if not len(self.bounded):
            logits = outputs if masks is None else outputs.where(masks, _RULED_OUT)
            log_probs = logits.log_softmax(dim=1)
            return None, log_probs.exp(), log_probs.clamp(min=_NEGLIGIBLE)
        means, log_std = outputs.chunk(2, dim=1)
        noise, log_std = torch.randn_like(means), log_std.clamp(*LOG_STD_RANGE)
        values = means.addcmul(noise, log_std.exp())
        actions = values.tanh()
        log_jacobians = 2 * (math.log(2) + values - functional.softplus(2 * values))
        if not self._all_bounded:
            actions = actions.where(self.bounded, values)
            log_jacobians = log_jacobians * self.bounded
        densities = -0.5 * noise.square() - LOG_SQRT_2PI - log_std - log_jacobians
        return actions, outputs.new_ones(1, 1), densities.sum(dim=1, keepdim=True)

    def log_likelihood(
        self, inputs: Tree, samples: Tensor, masks: Tensor | None, min_std: float
    ) -> Tensor:
        """[n]: of recorded actions, before tanh, which never reaches the bounds that they can."""
        if not len(self.bounded):
            return self(inputs, masks)[2].gather(1, samples.long()).squeeze(1)  # type: ignore[no-any-return]
        means, log_std = self.head(inputs).chunk(2, dim=1)
        at_bound = self.bounded & (samples.abs() >= _AS_GOOD_AS_BOUND)
        inside = samples.clamp(-_AS_GOOD_AS_BOUND, _AS_GOOD_AS_BOUND)
        # Past its range, a plain clamp would leave it with no gradient to come back by.
        log_std = log_std + (log_std.clamp(*LOG_STD_RANGE) - log_std).detach()
        values = inside.atanh().where(self.bounded, samples)
        return clipped_log_probs(means, log_std, values, at_bound, min_std)


class DeterministicActor(PolicyNetwork):
    """One action for each input. Executors add Gaussian noise of `noise_std` to explore."""

    bounded: Tensor
    noise_std: Tensor

    def __init__(self, body: nn.Module, layout: ActionLayout, noise_std: float) -> None:
        super().__init__(body)
        self.register_buffer("bounded", torch.tensor(layout.bounded), persistent=False)
        self.register_buffer("noise_std", torch.tensor(float(noise_std)))

    def forward(self, inputs: Tree) -> Tensor:
        """Actions [n, values], through tanh where a value has both bounds."""
        outputs: Tensor = self.body(inputs)
        return outputs.tanh().where(self.bounded, outputs)

    def clip(self, actions: Tensor) -> Tensor:
        """Brings actions back within their bounds, as after adding noise."""
        return actions.clamp(-1, 1).where(self.bounded, actions)


class MeanPolicy(PolicyNetwork):
    """The mean of a search distribution, with the standard deviation `spread` in each weight."""

    spread: Tensor
    _flat: Tensor | None = None

    def __init__(self, body: nn.Module, spread: float) -> None:
        super().__init__(body)
        self.register_buffer("spread", torch.tensor(float(spread)))

    def flat_weights(self) -> Tensor:
        """One tensor, of which all the parameters become views. Change it in place."""
        if self._flat is None:
            parameters = list(self.parameters())
            self._flat = torch.cat([p.detach().reshape(-1) for p in parameters])
            for parameter, part in zip(parameters, split_like(self._flat, parameters), strict=True):
                parameter.data = part
        return self._flat


def clipped_log_probs(
    means: Tensor, log_stds: Tensor, values: Tensor, at_bound: Tensor, min_std: float
) -> Tensor:
    """[n]: the log-likelihood of values [n, k] under Gaussians that are clipped to bounds.

    A value at a bound has all the probability beyond it (Fujita and Maeda, 2018). Any other counts
    as if it had noise of `min_std`, so that a controller with no noise leaves a policy with some.
    """
    inverse_stds = (-log_stds).exp()
    noise = (values - means) * inverse_stds
    densities = -0.5 * (noise.square() + (min_std * inverse_stds).square()) - log_stds
    tails = torch.special.log_ndtr(-noise * values.sign())
    return tails.where(at_bound, densities - LOG_SQRT_2PI).sum(dim=1)  # type: ignore[no-any-return]


class LogitPadder(nn.Module):
    """Turns scores [n, choices] into [n, groups, widest], very low where no choice is allowed."""

    places: Tensor
    real: Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.register_buffer("places", torch.tensor(layout.places), persistent=False)
        self.register_buffer("real", torch.tensor(layout.real), persistent=False)

    def forward(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        if masks is not None:
            scores = scores.where(masks, _RULED_OUT)
        if len(self.places) == 1:
            return scores[:, None]
        return scores[:, self.places].where(self.real, _RULED_OUT)
