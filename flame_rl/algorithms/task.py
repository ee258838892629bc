"""What an algorithm is told of the env, and how it gets networks that fit it."""

import dataclasses
from typing import Any, TypeVar

import torch
from gymnasium import spaces
from torch import nn

from flame_rl.algorithms.settings import MemorySettings, Settings
from flame_rl.connectors.pipelines import Choice, Preprocessor, customize
from flame_rl.connectors.steps import Rows
from flame_rl.envs.spaces import Space, unbounded
from flame_rl.episodes.batch import Batch
from flame_rl.errors import ContractError, InputError
from flame_rl.networks.action_values import TwinCritics
from flame_rl.networks.actor import Acting, Actor, Critic
from flame_rl.networks.bodies import build_body
from flame_rl.rollout.blueprint import Blueprint, Network, NetworkBuilder, default_pipelines
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.layout import ActionLayout
from flame_rl.rollout.orders import Probe

AnyActing = TypeVar("AnyActing", bound=Acting)
_FEATURES = 64


class Task:
    """`observation_space` and `action_space` are the env's. Networks are put on `device`."""

    def __init__(
        self,
        probe: Probe,
        settings: Settings,
        device: Any,
        network: NetworkBuilder | None,
        connectors: Choice,
    ) -> None:
        self.observation_space, self.action_space = probe.observation_space, probe.action_space
        self.device = _find_device(device)
        self._settings, self._builder = settings, network
        self._layout = ActionLayout(self.action_space)
        self._actor: nn.Module | None = None

        def blueprint(hidden_keys: tuple[str, ...]) -> Blueprint:
            both = self.observation_space, self.action_space
            defaults = default_pipelines(
                *both,
                probe.mask,
                hidden_keys=hidden_keys,
                normalize=settings.normalize_observations,
                flatten=network is None,
            )
            pipelines = customize(defaults, connectors)
            return Blueprint(*both, defaults, pipelines, info_keys=settings.info_keys)

        self._blueprint = blueprint(settings.critic_keys)
        self._for_actor = self._blueprint.preprocessor()
        self._for_critic = blueprint(()).preprocessor() if settings.critic_keys else self._for_actor
        self._lookback = max(self._for_actor.lookback, self._for_critic.lookback)

    def make_actor(self, log_std: float = -0.5) -> Actor:
        """The policy. `actor(inputs, samples, masks)` gives log-probabilities and entropies."""
        outputs = self._layout.continuous + self._layout.choices
        return self._make_policy(Actor, "stochastic", outputs, 0.01, self._layout, log_std)

    def make_critic(self) -> Critic:
        """A value function. `critic(critic_inputs)` gives a value for each row."""
        return Critic(build_body(*self._critic_network(), 1.0)).to(self.device)

    def _make_policy(
        self, kind: type[AnyActing], head: str, outputs: int, gain: float, *arguments: Any
    ) -> AnyActing:
        """`kind(body, *arguments)`, whose outputs the head of this name turns into actions."""
        if self._actor is not None:
            raise ContractError("A task has one actor. For a second, use copy.deepcopy(actor).")
        space = self._for_actor.input_space
        network = self._blueprint.network = self._network(space, head, outputs)
        actor = self._actor = kind.build(network, space, gain, *arguments).to(self.device)
        return actor

    def _make_twin_critics(self) -> TwinCritics:
        (network, space), encoder = self._critic_network(), None
        if network.needs_torch:
            width = max(network.hidden, default=_FEATURES)
            encoder, space = build_body(network.encoder(width), space, 1.0), unbounded(width)
        assert space.shape
        sizes = space.shape[0] + self._layout.continuous, *network.hidden, self._layout.choices or 1
        return TwinCritics(encoder, sizes, network.activation).to(self.device)

    def _critic_network(self) -> tuple[Network, Space]:
        space = self._for_critic.input_space
        return self._network(space, "", 1).after_memory(space)

    def _network(self, space: Space, head: str, outputs: int) -> Network:
        settings, is_vector = (
            self._settings,
            isinstance(space, spaces.Box) and len(space.shape) == 1,
        )
        kind = "own" if self._builder else "mlp" if is_vector else "cnn"
        network = Network(kind, head, outputs, settings.hidden, settings.activation, self._builder)
        if not isinstance(settings, MemorySettings):
            return network
        return dataclasses.replace(
            network, memory=settings.memory, memory_size=settings.memory_size or 0
        )

    def _preprocessors(self) -> dict[str, Preprocessor]:
        shared = self._for_critic is self._for_actor
        return {"actor": self._for_actor} | ({} if shared else {"critic": self._for_critic})

    def _observe(self, batch: Batch) -> None:
        """Lets connectors learn from an iteration's steps."""
        for preprocessor in self._preprocessors().values():
            preprocessor.update(Rows(batch, batch.step_rows))

    def _weights(self) -> Weights:
        """A copy of all that executors and a stored policy need."""
        if self._actor is None:
            raise ContractError("The algorithm's __init__ must call task.make_actor().")
        state = self._actor.state_dict().items()
        weights = {f"actor.{key}": value.cpu().numpy().copy() for key, value in state}
        return weights | {f"connectors.{k}": v for k, v in self._for_actor.state_dict().items()}


def _find_device(device: Any) -> torch.device:
    try:
        found = torch.device(device)
        torch.zeros(1, device=found).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f'Cannot use device {device!r}: {reason:.200}. Try "cpu".') from None
    return found
