"""The description of a policy: its spaces, connectors and network, without weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
    text,
)
from flame_rl.connectors.pipelines import Preprocessor, customize
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import USUAL_KEY
from flame_rl.spaces import Array, Space, as_tree, leaves, unbounded
from flame_rl.spaces.images import ImageRule, interpret, needs_normalizing

NetworkBuilder = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class NetworkSpec:
    """Which network maps the preprocessed observation to `outputs` numbers, and what they mean."""

    kind: str = "none"
    """"mlp" and "residual" act in NumPy. "cnn" and "own" act in torch. "none" has no outputs."""
    head: str = "uniform"
    outputs: int = 0
    hidden: tuple[int, ...] = ()
    activation: str = "tanh"
    builder: NetworkBuilder | None = None
    memory: str = "none"
    """With "gru" or "lstm", `kind` is that of an encoder, and an MLP follows the memory."""
    memory_size: int = 0
    shares_encoder: bool = False
    """Whether the critic reads the features of this CNN's encoders."""
    standardizes_pixels: bool = False
    image_features: int = 0
    """Unless 0, an image has just the convolutions of Mnih et al., and this many features."""

    @property
    def state_size(self) -> int:
        return self.memory_size * (2 if self.memory == "lstm" else 1)

    def encoder(self, outputs: int) -> "NetworkSpec":
        """This kind of network, with no hidden layers of ours, to put in front of others."""
        bare = NetworkSpec(self.kind, "", outputs, (), self.activation, self.builder)
        return replace(bare, image_features=self.image_features)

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
    images: ImageRule = "none"
    info_keys: tuple[str, ...] = ()
    """The keys of `info` that were kept in training, which connectors may read."""
    network: NetworkSpec = field(default_factory=NetworkSpec)
    keeps_normalizers: bool = False
    """Whether it may have learned from a wrapper's normalized observations, and so needs that."""
    is_converted: bool = False
    """Whether another library trained it, so that no run has the settings that it needs."""

    def action_ranges(self) -> Array | None:
        """[values, 2]: the actions that -1 and 1 stand for. None if nothing rescales them."""
        rescalers = (x for x in self.pipelines.policy_to_env if isinstance(x, RescaleActions))
        return next((x._ranges(self.action_space) for x in rescalers), None)

    def preprocessor(self) -> Preprocessor:
        """A new one, whose connectors are its own."""
        pipelines = customize(self.pipelines, None)
        return Preprocessor(pipelines, self.observation_space, self.action_space, self.images)


def default_pipelines(
    env: EnvInfo,
    hidden_keys: Sequence[str] = (),
    normalize: bool = False,
    flatten: bool = False,
    own: Sequence[str] = (),
) -> Pipelines:
    """`own` are the env's own connectors, as text."""
    pipelines = Pipelines()
    if hidden_keys:
        pipelines.env_to_policy.append(HideKeys(list(hidden_keys)))
    if mask := env.mask:
        key = {} if mask.key == USUAL_KEY else {"key": mask.key}
        pipelines.env_to_policy.append(ActionMask(mask.source, **key))
    seen = leaves(as_tree(interpret(env.observation_space, env.images)))
    if normalize and any(map(needs_normalizing, seen)):
        pipelines.env_to_policy.append(NormalizeObservations())
    if flatten:
        pipelines.env_to_policy.append(Flatten())
    if any(isinstance(leaf, spaces.Box) for leaf in leaves(as_tree(env.action_space))):
        pipelines.policy_to_env += [RescaleActions(), ClipActions()]
    return customize(pipelines, [text.from_text(line) for line in own])


def random_policy_spec(env: EnvInfo) -> PolicySpec:
    """Of a policy that takes any allowed action with equal probability. It has no weights."""
    pipelines = default_pipelines(env)
    return PolicySpec(env.observation_space, env.action_space, pipelines, pipelines)
