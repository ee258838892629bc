"""The description of a policy: its spaces, connectors and network, without weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from flame_rl.connectors import (
    ActionMask,
    ClipActions,
    Flatten,
    HideKeys,
    NormalizeObservations,
    Pipelines,
    RescaleActions,
)
from flame_rl.connectors.pipelines import Preprocessor, customize
from flame_rl.envs.spec import EnvInfo
from flame_rl.spaces import Space, as_tree, is_image, leaves, unbounded

NetworkBuilder = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class NetworkSpec:
    """Which network maps the preprocessed observation to `outputs` numbers, and what they mean."""

    kind: str = "none"
    """"mlp" acts in NumPy. "cnn" and "own" act in torch. "none" has no outputs."""
    head: str = "uniform"
    outputs: int = 0
    hidden: tuple[int, ...] = ()
    activation: str = "tanh"
    builder: NetworkBuilder | None = None
    memory: str = "none"
    """With "gru" or "lstm", `kind` is that of an encoder, and an MLP follows the memory."""
    memory_size: int = 0

    @property
    def state_size(self) -> int:
        return self.memory_size * (2 if self.memory == "lstm" else 1)

    def encoder(self, outputs: int) -> "NetworkSpec":
        """This kind of network, with no hidden layers of ours, to put in front of others."""
        return NetworkSpec(self.kind, "", outputs, (), self.activation, self.builder)

    def after_memory(self, space: Space) -> tuple["NetworkSpec", Space]:
        """The part that gives the outputs, and what that part sees."""
        if not self.memory_size:
            return self, space
        rest = NetworkSpec("mlp", self.head, self.outputs, self.hidden, self.activation)
        return rest, unbounded(2 * self.memory_size)

    @property
    def needs_torch(self) -> bool:
        return self.kind in ("cnn", "own")


@dataclass
class PolicySpec:
    """All of a policy but its weights."""

    observation_space: Space
    action_space: Space
    defaults: Pipelines
    """What the user's `connectors=` was applied to."""
    pipelines: Pipelines
    network: NetworkSpec = field(default_factory=NetworkSpec)
    info_keys: tuple[str, ...] = ()
    """The keys of `info` that were kept in training, which connectors may read."""

    def preprocessor(self) -> Preprocessor:
        """A new one, whose connectors are its own."""
        pipelines = customize(self.pipelines, None)
        return Preprocessor(pipelines, self.observation_space, self.action_space)


def default_pipelines(
    observation_space: Space,
    action_space: Space,
    mask: str,
    hidden_keys: Sequence[str] = (),
    normalize: bool = False,
    flatten: bool = False,
) -> Pipelines:
    """`mask` is where the env gives an action mask: "observation", "info" or ""."""
    pipelines = Pipelines()
    if hidden_keys:
        pipelines.env_to_policy.append(HideKeys(list(hidden_keys)))
    if mask:
        pipelines.env_to_policy.append(ActionMask(mask))
    boxes = [leaf for leaf in leaves(as_tree(observation_space)) if isinstance(leaf, spaces.Box)]
    if normalize and not all(map(is_image, boxes)):
        pipelines.env_to_policy.append(NormalizeObservations())
    if flatten:
        pipelines.env_to_policy.append(Flatten())
    if any(isinstance(leaf, spaces.Box) for leaf in leaves(as_tree(action_space))):
        pipelines.policy_to_env += [RescaleActions(), ClipActions()]
    return pipelines


def random_policy_spec(env: EnvInfo) -> PolicySpec:
    """Of a policy that takes any allowed action with equal probability. It has no weights."""
    pipelines = default_pipelines(env.observation_space, env.action_space, "")
    pipelines.env_to_policy += [ActionMask(env.mask)] if env.mask else []
    return PolicySpec(env.observation_space, env.action_space, pipelines, pipelines)
