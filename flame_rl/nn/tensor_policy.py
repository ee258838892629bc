"""A whole policy in torch, from raw observations to env actions. It reads no value on the host."""

import math
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.envs.tensors.base import dtype_of
from flame_rl.nn.actors import LogitPadder, PolicyNetwork
from flame_rl.nn.tensor_connectors import TensorStep
from flame_rl.policy.distributions import LOG_SQRT_2PI, LOG_STD_RANGE, repeat_probs, with_prefix
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import PolicySpec
from flame_rl.policy.torch_networks import load_weights
from flame_rl.spaces import ActionLayout, Tree, as_tree, leaves, tree_map

_AT_BOUND = 1 - 1e-6


class Draw(NamedTuple):
    """Actions as they were drawn: `values` [n, continuous], and `choices` [n, groups]."""

    values: Tensor
    choices: Tensor
    log_probs: Tensor | None = None

    @property
    def samples(self) -> Tensor:
        return torch.cat([self.values, self.choices.float()], dim=1)


class RepeatedTensorNoise:
    """As `RepeatedNoise`. Zero its `steps_left` before each rollout."""

    def __init__(self, most: int, shape: tuple[int, int], device: torch.device) -> None:
        self._cumulative = torch.tensor(repeat_probs(most).cumsum()[:-1], device=device)
        self._noise = torch.zeros(shape, device=device)
        self.steps_left = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, fresh: Tensor) -> Tensor:
        is_due = self.steps_left == 0
        more_steps = (self._cumulative < torch.rand_like(fresh[0, 0])).sum()
        self.steps_left.copy_(more_steps.where(is_due, self.steps_left - 1))
        return self._noise.copy_(fresh.where(is_due, self._noise))


class TensorPolicy(nn.Module):
    """Draws as the functions of `policy.distributions` do, by the actor's present weights."""

    bounded: Tensor
    firsts: Tensor
    middles: Tensor
    radii: Tensor

    def __init__(self, spec: PolicySpec, actor: PolicyNetwork, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.actor, self._pipelines = actor, preprocessor.pipelines
        self._layout, self._actions = ActionLayout(spec.action_space), as_tree(spec.action_space)
        self._head, self._state_size = spec.network.head, spec.network.state_size
        self.repeat_noise: RepeatedTensorNoise | None = None
        self.groups, layout = LogitPadder(self._layout), self._layout
        firsts = [x for _, _, first in leaves(layout.plans) if first is not None for x in first]
        ranges = spec.action_ranges()
        low, high = torch.tensor([[-1], [1]] if ranges is None else ranges.T).float()
        self.register_buffer("bounded", torch.tensor(layout.bounded), persistent=False)
        self.register_buffer("firsts", torch.tensor(firsts, dtype=torch.int64), persistent=False)
        self.register_buffer("middles", (low + high) / 2, persistent=False)
        self.register_buffer("radii", (high - low) / 2, persistent=False)

    @classmethod
    def of(cls, policy: Policy) -> Self:
        """For its deterministic actions, with a network of its own."""
        spec, preprocessor = policy._spec, policy._batched.preprocessor
        actor = PolicyNetwork.build(spec.network, preprocessor.input_space, 1.0)
        weights = with_prefix(policy._weights, "actor.")
        load_weights(actor, {k: x for k, x in weights.items() if "." in k})  # Less its noise.
        return cls(spec, actor, preprocessor).eval()

    def act(self, step: TensorStep, head: str | None = None) -> Draw:
        """Leaves the env's actions in `step.actions`. With no `head`, they are deterministic."""
        features = step.observe(self._pipelines.env_to_policy)
        if self.actor.memory:
            before = step.carry(self._state_size, lambda: after)
            features, after = self.actor.memory.step(features, before.float())
        outputs = self.actor.body(features).float()
        draw: Draw = getattr(self, f"_{head or 'mode'}")(outputs, step.masks)
        step.actions = self._decode(draw.values, draw.choices)
        for connector in cast(Any, self._pipelines.policy_to_env):
            step.actions = connector._on_tensors(step)
        step.actions = tree_map(_cast, self._actions, step.actions)
        return draw

    def unclipped(self, samples: Tensor) -> Tree:
        """The actions of some samples, in the env's units, before they are brought in bounds."""
        split = self._layout.continuous
        values = self.middles + self.radii * samples[:, :split]
        return self._decode(values, samples[:, split:].long())

    def samples_of(self, actions: Tree, is_clipped: bool = False) -> Tensor:
        """The inverse of `unclipped`, as `Preprocessor.samples_of`."""
        pairs = zip(leaves(self._layout.plans), leaves(actions), strict=True)
        in_order = sorted(pairs, key=lambda pair: pair[0][0].start)
        columns = torch.cat([x.reshape(len(x), -1).float() for _, x in in_order], dim=1)
        split = self._layout.continuous
        values = (columns[:, :split] - self.middles) / self.radii.where(self.radii > 0, 1)
        if is_clipped:
            values = values.sign().where(self.bounded & (values.abs() >= _AT_BOUND), values)
        return Draw(values, columns[:, split:] - self.firsts).samples

    def _decode(self, values: Tensor, choices: Tensor) -> Tree:
        """Shaped like the space."""
        split = self._layout.continuous

        def leaf(plan: list[Any]) -> Tensor:
            columns, shape, first = plan
            if first is None:
                return values[:, columns].reshape(-1, *shape)
            own = slice(columns.start - split, columns.stop - split)
            return (choices[:, own] + self.firsts[own]).reshape(-1, *shape)

        return tree_map(leaf, self._layout.plans)

    def _scores(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        split = self._layout.continuous
        return self.groups(outputs[:, split : split + self._layout.choices], masks)  # type: ignore[no-any-return]

    def _mode(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        values = outputs[:, : self._layout.continuous]
        if self._head in ("squashed", "deterministic"):
            values = values.tanh().where(self.bounded, values)
        has_choices = self._layout.choices
        return Draw(
            values, self._scores(outputs, masks).argmax(2) if has_choices else values[:, :0]
        )

    def _stochastic(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        means = outputs[:, : self._layout.continuous]
        if not self._layout.continuous:
            return self._with_choices(means, means.sum(dim=1), outputs, masks)
        noise, log_std = torch.randn_like(means), cast(Tensor, self.actor.log_std)
        log_probs = _densities(noise, log_std).sum(dim=1)
        return self._with_choices(means + noise * log_std.exp(), log_probs, outputs, masks)

    def _uniform(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        count = self._layout.continuous
        values = 2 * torch.rand_like(outputs[:, :count]) - 1
        log_probs = outputs.new_full((len(outputs),), -count * math.log(2))
        return self._with_choices(values, log_probs, torch.zeros_like(outputs), masks)

    def _squashed(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        means, log_std = outputs.chunk(2, dim=1)
        noise, log_std = torch.randn_like(means), log_std.clamp(*LOG_STD_RANGE)
        noise = self.repeat_noise(noise) if self.repeat_noise else noise
        values = means + noise * log_std.exp()
        log_jacobians = 2 * (math.log(2) + values - functional.softplus(2 * values)) * self.bounded
        log_probs = (_densities(noise, log_std) - log_jacobians).sum(dim=1)
        return Draw(values.tanh().where(self.bounded, values), values[:, :0], log_probs)

    def _greedy(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        epsilon, best = cast(Tensor, self.actor.epsilon), self._mode(outputs, masks).choices
        at_random = self._uniform(outputs, masks)
        chosen = at_random.choices.where(torch.rand_like(outputs[:, :1]) < epsilon, best)
        share = cast(Tensor, at_random.log_probs).exp()
        probs = epsilon * share + (1 - epsilon) * (chosen == best)[:, 0]
        return Draw(at_random.values, chosen, probs.log())

    def _deterministic(self, outputs: Tensor, masks: Tensor | None) -> Draw:
        means, std = self._mode(outputs, masks).values, cast(Tensor, self.actor.noise_std)
        noise = torch.randn_like(means)
        values = means + std * noise
        log_probs = _densities(noise, std.log()).sum(dim=1).where(std > 0, 0)
        return Draw(values.clamp(-1, 1).where(self.bounded, values), values[:, :0], log_probs)

    def _with_choices(
        self, values: Tensor, log_probs: Tensor, outputs: Tensor, masks: Tensor | None
    ) -> Draw:
        if not self._layout.choices:
            return Draw(values, values[:, :0], log_probs)
        scores = self._scores(outputs, masks).log_softmax(dim=2)
        gumbels = -(-torch.rand_like(scores).clamp_(min=1e-10).log()).log()
        chosen = (scores + gumbels).argmax(dim=2, keepdim=True)
        return Draw(values, chosen[:, :, 0], log_probs + scores.gather(2, chosen).sum(dim=(1, 2)))


def _densities(noise: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * noise.square() - (log_std + LOG_SQRT_2PI)


def _cast(space: Any, leaf: Tensor) -> Tensor:
    rounds = leaf.is_floating_point() and space.dtype.kind != "f"
    return (leaf.round() if rounds else leaf).to(dtype_of(space))
