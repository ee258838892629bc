"""What an algorithm is told of the env, and how it gets networks and replay that fit it."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces
from torch import nn

from flame_rl.algorithms.experience import Preprocessing
from flame_rl.algorithms.generation import check_evolvable
from flame_rl.algorithms.offline import OfflineSettings
from flame_rl.algorithms.replay import ReplayBuffer, ReplaySettings
from flame_rl.algorithms.settings import LearningOptions, MemorySettings, Settings
from flame_rl.algorithms.teacher import Teacher
from flame_rl.connectors import HideKeys, Pipelines, RescaleActions, text
from flame_rl.connectors.pipelines import Choice, customize
from flame_rl.data.batch import Batch
from flame_rl.data.hindsight import GoalScorer
from flame_rl.data.replay import check_room
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.tensors.base import zeros_in
from flame_rl.errors import ContractError, InputError
from flame_rl.nn.actors import Actor, DeterministicActor, MeanPolicy, PolicyNetwork, SquashedActor
from flame_rl.nn.critics import (
    Critic,
    QNetwork,
    RenormCritics,
    RenormMLP,
    ResidualCritics,
    TwinCritics,
)
from flame_rl.nn.normalizers import RewardNormalizer
from flame_rl.nn.step import Step
from flame_rl.nn.tensor_connectors import TensorPreprocessor, has_tensor_form
from flame_rl.policy.spec import NetworkBuilder, NetworkSpec, PolicySpec, default_pipelines
from flame_rl.policy.torch_networks import MLP, build_body, check_memory, find_device
from flame_rl.spaces import ActionLayout, Array, Space, as_tree, tree_map, unbounded
from flame_rl.spaces.checks import SpaceChecker
from flame_rl.spaces.trees import row_bytes
from flame_sdk.internal import usable_memory

Module = TypeVar("Module", bound=nn.Module)
Network = TypeVar("Network", bound=PolicyNetwork)
_FEATURES = 64
_COPIES_OF_A_ROLLOUT = 4
"""An executor's, the one received, the joined one, and the learner's tensors."""


class Task:
    """An algorithm's view of its env. It builds the parts that fit the spaces and the settings.

    Make exactly one policy network: an actor of any kind, a Q network or a mean policy. That one
    collects and is saved.

    Attributes:
        observation_space: The env's, before any connector.
        action_space: The env's.
        action_layout: The actions as a network sees them.
        action_scales: For each continuous value, how much of the env's unit a network's 1 is.
        device: Where all networks and tensors are.
        has_lag: Whether experience comes from the weights of one update earlier, as with `overlap`.
    """

    def __init__(
        self,
        env: EnvInfo,
        settings: Settings,
        device: Any,
        network: NetworkBuilder | None,
        connectors: Choice,
        options: LearningOptions,
    ) -> None:
        self.observation_space, self.action_space = both = env.observation_space, env.action_space
        self.action_layout, self.device = ActionLayout(self.action_space), find_device(device)
        self._settings, self._builder = settings, network
        self._actor: PolicyNetwork | None = None
        self.has_lag, self._compiles = options.overlap, options.compile
        self._steps: list[Step] = []
        self._teachers: list[Teacher] = []
        self._targets: list[tuple[nn.Module, nn.Module]] = []
        """Each target network, and its source."""
        self._reward_normalizer: RewardNormalizer | None = None
        self._keeps_reward_units = options.keep_reward_units
        self._image_features = options.image_features
        self._warming_replay: ReplayBuffer | None = None
        """One that is to be filled with random actions until its `warm_up`."""
        self._noise_repeat = 1
        self._copies: dict[int, Any] = {}
        self._for_replay: tuple[Batch | None, GoalScorer | None] = None, None
        """What `demos` and `her` need, until `make_replay` takes it."""

        def spec(hidden_keys: tuple[str, ...]) -> PolicySpec:
            normalize = settings.normalize_observations or env.has_normalizer(is_removed=True)
            own = [*env.connectors]
            if options.action_range:
                ranges = RescaleActions(options.action_range)._ranges(env.action_space)
                own.append(text.to_text(RescaleActions(ranges.tolist())))
            defaults = default_pipelines(env, hidden_keys, normalize, network is None, own)
            pipelines = customize(defaults, connectors)
            _check_hidden(env, pipelines)
            made = PolicySpec(*both, defaults, pipelines, env.images, settings.info_keys)
            made.keeps_normalizers = env.has_normalizer(is_removed=False)
            return made

        _check_sizes(settings, env.observation_space)
        self._spec = spec(settings.critic_keys if settings._has_critic else env.critic_keys)
        self._for_actor = self._spec.preprocessor()
        ranges = self._spec.action_ranges()
        self.action_scales: Array = np.ones(self.action_layout.continuous)
        if ranges is not None:
            self.action_scales = (ranges[:, 1] - ranges[:, 0]) / 2
        self._for_critic = spec(()).preprocessor() if settings.critic_keys else self._for_actor
        preprocessors: Any = self._for_actor, self._for_critic
        if env.is_on_device:
            preprocessors = self._on_device()
        self._preprocessing = Preprocessing(self._spec, *preprocessors, self.device)  # type: ignore[call-arg]

    def make_actor(
        self,
        log_std: float | Array = -0.5,
        *,
        share_encoder: bool = False,
        standardize_pixels: bool = False,
    ) -> Actor:
        """A stochastic policy for any actions. `log_std` is that of its Gaussians at the start.

        `actor(inputs, samples, masks)` gives the samples' log_probs and the entropies.

        Args:
            share_encoder: If it has the built-in CNN, and sees all that the critic does, both
                take the features `actor.encoder(inputs)`. Otherwise `actor.encoder` is None.
            standardize_pixels: The built-in CNN scales each pixel by its running statistics.
        """
        layout = self.action_layout
        outputs = layout.continuous + layout.choices
        cnn = {"shares_encoder": share_encoder, "standardizes_pixels": standardize_pixels}
        actor = self._make_policy(Actor, "stochastic", outputs, 0.01, layout, log_std, **cnn)
        if own := actor.own_network:
            own.learns_in_eval_mode = not isinstance(self._settings, OfflineSettings)
        return actor

    def make_squashed_actor(self, *, share_encoder: bool = False) -> SquashedActor:
        """SAC's policy: tanh of a Gaussian whose width depends on the input, or one categorical."""
        layout = self.action_layout
        if len(layout.counts) + bool(layout.continuous) > 1:
            raise self._unsuited("Boxes or one Discrete")
        head = "squashed" if layout.continuous else "stochastic"
        outputs = 2 * layout.continuous + layout.choices
        return self._make_policy(
            SquashedActor, head, outputs, 0.01, layout, shares_encoder=share_encoder
        )

    def make_residual_actor(self, noise_repeat: int = 1) -> SquashedActor:
        """FlashSAC's policy: a squashed Gaussian, with a residual block for each of `hidden`.

        Train it through `actor.draw(actor.body(inputs, use_batch=True), None)`, and then call
        `actor.body.project()`.

        Args:
            noise_repeat: The most steps for which it holds its noise as it explores.
        """
        if (layout := self.action_layout).choices:
            raise self._unsuited("Boxes")
        self._residual_inputs(self._for_actor.input_space, "hidden", self._settings.hidden)
        self._noise_repeat, outputs = noise_repeat, 2 * layout.continuous
        return self._make_policy(SquashedActor, "squashed", outputs, 1.0, layout, is_residual=True)

    def make_residual_critics(self, hidden: tuple[int, ...], outputs: int) -> ResidualCritics:
        """Two such networks, called as `critics(inputs, actions, use_batch=True)` to train them."""
        inputs = self._residual_inputs(self._for_critic.input_space, "critic_hidden", hidden)
        inputs += self.action_layout.continuous
        return ResidualCritics(inputs, hidden, outputs).to(self.device)

    def make_renorm_body(self) -> RenormMLP | None:
        """The actor's MLP with batch renormalization, or None if the actor has another network.

        Train `body(inputs, use_batch=True)`, and after each step call `body.fold_into(actor.body)`.
        """
        plain = self._actor and self._actor.body
        return RenormMLP(plain).to(self.device) if isinstance(plain, MLP) else None

    def make_deterministic_actor(self, noise_std: float = 0.1) -> DeterministicActor:
        """DDPG's policy. `actor(inputs)` gives actions, from -1 to 1 where they are bounded.

        It explores with Gaussian noise of `actor.noise_std`, a tensor that an update may change.
        """
        if (layout := self.action_layout).choices:
            raise self._unsuited("Boxes")
        outputs = layout.continuous
        return self._make_policy(
            DeterministicActor, "deterministic", outputs, 0.01, layout, noise_std
        )

    def make_q_network(self, dueling: bool = False) -> QNetwork:
        """DQN's policy. `q(inputs)` gives each action's value, and it explores by `q.epsilon`."""
        if (layout := self.action_layout).continuous or len(layout.counts) > 1:
            raise self._unsuited("one Discrete")
        outputs = layout.choices + dueling
        return self._make_policy(QNetwork, "greedy", outputs, 0.1, dueling)

    def make_mean_policy(self, spread: float) -> MeanPolicy:
        """An evolution strategy's policy, whose outputs start at 0. It needs PopulationSettings."""
        outputs = self.action_layout.continuous + self.action_layout.choices
        policy = self._make_policy(MeanPolicy, "likeliest", outputs, 0.0, spread)
        check_evolvable(self._spec)
        return policy

    def make_critic(self, hidden: tuple[int, ...] | None = None) -> Critic:
        """A value function. `critic(critic_inputs)` gives a value for each row.

        With a memory it reads that one's features, and after them any `critic_keys`' inputs.

        Args:
            hidden: Its widths, if they are not the setting's.
        """
        network, space = self._critic_network()
        network = network if hidden is None else dataclasses.replace(network, hidden=hidden)
        return Critic(build_body(network, space, 1.0, self._copies)).to(self.device)

    def make_twin_critics(self, hidden: tuple[int, ...] | None = None) -> TwinCritics:
        """Two action-value functions in one module, called as `critics(inputs, actions)`."""
        return self._make_critics(TwinCritics, self._settings.hidden if hidden is None else hidden)

    def make_teacher(self, policy: Any) -> Teacher:
        """From a run folder, a policy file or a Policy. `teacher.samples(experience)` gives the
        actions that it would have taken."""
        self._teachers.append(teacher := Teacher(policy, self._preprocessing, self._for_actor))
        return teacher

    def make_renorm_critics(self, hidden: tuple[int, ...]) -> RenormCritics:
        """Twin critics of these widths, with batch renormalization, for continuous actions.

        They are called as `critics(inputs, actions, use_batch=True)` to train them.
        """
        if self.action_layout.choices:
            raise self._unsuited("Boxes")
        return self._make_critics(RenormCritics, hidden)

    def make_target(self, network: Module) -> Module:
        """A copy that takes no gradients, in eval mode. Move it with `polyak_update`."""
        target = copy.deepcopy(network).requires_grad_(False).eval()
        self._targets.append((target, network))
        return target

    def make_reward_normalizer(
        self, scale_values: Callable[[float], Any] | None = None
    ) -> RewardNormalizer:
        """Has minibatches give their returns in a unit that suits a critic, which is its `value`.

        Keep it as an attribute, and make it before the replay buffer.

        Args:
            scale_values: Called with the factor that all learned values need, if the unit changes.
        """
        self._reward_normalizer = RewardNormalizer(scale_values, not self._keeps_reward_units)
        return self._reward_normalizer

    def make_step(self, function: Callable[..., Any]) -> Step:
        """Wraps a gradient step, to run it eagerly, compiled or as a CUDA graph, as the run asks.

        The function takes and gives tensors, and changes its networks and optimizers in place.
        It must not read a tensor's value in Python. A float that it is given may come as a tensor.
        """
        has_memory = isinstance(self._settings, MemorySettings) and self._settings.memory != "none"
        obstacle = "the sequences of a memory vary in length" if has_memory else ""
        self._steps.append(Step(function, self.device, self._compiles, obstacle))
        return self._steps[-1]

    def make_replay(self, *, random_warm_up: bool = False) -> ReplayBuffer:
        """A replay buffer, for an algorithm with ReplaySettings. Make the policy network first.

        Args:
            random_warm_up: Until `warm_up`, actions are uniform, unless the run has an `init`.
        """
        if not (isinstance(self._settings, ReplaySettings) and self._actor):
            raise ContractError(
                "make_replay needs Settings that extend ReplaySettings, and comes after the call "
                "that makes the actor or the Q network."
            )
        more, self._for_replay = self._for_replay, (None, None)
        replay = ReplayBuffer(self._settings, self._preprocessing, *more, self._reward_normalizer)
        if random_warm_up and self._settings.warm_up:
            self._warming_replay = replay
        return replay

    def _on_device(self) -> tuple[TensorPreprocessor, TensorPreprocessor]:
        pipelines = self._for_actor.pipelines
        for connector in (*pipelines.env_to_policy, *pipelines.policy_to_env, *pipelines.learner):
            if not has_tensor_form(connector) or getattr(connector, "source", "") == "info":
                raise InputError(
                    f'The connector {connector!r} does not run with engine="device". Do its work '
                    "in the env or in the network."
                )
        space = as_tree(self.observation_space)
        example = tree_map(lambda leaf: zeros_in(leaf, 1, self.device), space)
        actor = TensorPreprocessor(self._for_actor, "actor_history", example)
        if self._for_critic is self._for_actor:
            return actor, actor
        return actor, TensorPreprocessor(self._for_critic, "critic_history", example)

    def _residual_inputs(self, space: Space, name: str, widths: tuple[int, ...]) -> int:
        """How many there are."""
        if self._network(space, "", 1).kind != "mlp" or not space.shape:
            raise InputError("Residual networks take no images and no network=. Use sac or crossq.")
        if len(set(widths)) != 1:
            raise InputError(
                f"{name} gives a residual network's width once for each block, as in 128,128. So "
                f"its values must be equal, unlike {list(widths)}."
            )
        check_memory([widths[0], 4 * widths[0]] * len(widths))
        return space.shape[0]

    def _unsuited(self, needed: str) -> InputError:
        return InputError(
            f"This algorithm takes {needed} as actions, not {self.action_space}. Use ppo."
        )

    def _make_policy(
        self,
        kind: type[Network],
        head: str,
        outputs: int,
        gain: float,
        *arguments: Any,
        is_residual: bool = False,
        **cnn: Any,
    ) -> Network:
        """`kind(body, *arguments)`, whose outputs the distribution `head` turns into actions."""
        if self._actor is not None:
            raise ContractError("A task has one actor. For a second, use task.make_target(actor).")
        space = self._for_actor.input_space
        network = self._network(space, head, outputs)
        if is_residual:
            network = dataclasses.replace(network, kind="residual")
        if network.kind == "cnn" and not network.memory_size:
            cnn |= {"shares_encoder": False} if self._settings.critic_keys else {}
            network = dataclasses.replace(network, **cnn)
        self._spec.network = network
        actor = kind.build(network, space, gain, *arguments, copies=self._copies).to(self.device)
        self._actor = actor
        return actor

    def _make_critics(self, kind: type[Module], hidden: tuple[int, ...]) -> Module:
        (network, space), encoder, layout = self._critic_network(), None, self.action_layout
        if network.needs_torch:
            width = max(network.hidden, default=_FEATURES)
            encoder = build_body(network.encoder(width), space, 1.0, self._copies)
            space = unbounded(width)
        assert space.shape
        sizes = space.shape[0] + layout.continuous, *hidden, layout.choices or 1
        return kind(encoder, sizes, network.activation).to(self.device)

    def _critic_network(self) -> tuple[NetworkSpec, Space]:
        space = self._for_critic.input_space
        if self._actor and (encoder := cast(Any, self._actor.encoder)):
            space = unbounded(encoder.size)
        whole = self._network(space, "", 1)
        network, seen = whole.after_memory(space)
        if not (whole.memory_size and self._settings.critic_keys):
            return network, seen
        if whole.needs_torch:
            raise InputError(
                "With a memory, a critic takes critic_keys as one vector, so they go with neither "
                "images nor network=. Use FrameStack in place of memory."
            )
        assert seen.shape
        assert space.shape
        return network, unbounded(seen.shape[0] + space.shape[0])

    def _network(self, space: Space, head: str, outputs: int) -> NetworkSpec:
        given, is_vector = self._settings, isinstance(space, spaces.Box) and len(space.shape) == 1
        kind = "own" if self._builder else "mlp" if is_vector else "cnn"
        memory: Any = (given.memory, given.memory_size) if isinstance(given, MemorySettings) else ()
        network = NetworkSpec(
            kind, head, outputs, given.hidden, given.activation, self._builder, *memory
        )
        if kind == "cnn":
            return dataclasses.replace(network, image_features=self._image_features)
        return network


def _check_hidden(env: EnvInfo, pipelines: Pipelines) -> None:
    hidden = {key for c in pipelines.env_to_policy if isinstance(c, HideKeys) for key in c.keys}
    if keys := [key for key in env.blanks if key not in hidden]:
        raise InputError(
            f"observation_space[{keys[0]!r}] is {env.blanks[keys[0]]}, which is not supported. "
            f"Hide it with the connector HideKeys({keys}), or have a wrapper turn it into a Box, "
            "Discrete, MultiDiscrete or MultiBinary."
        )


def _check_sizes(settings: Settings, space: Space) -> None:
    """Before any network is built, since those for large observations are large too."""
    row = SpaceChecker(space, "").zeros(0)
    if isinstance(settings, ReplaySettings):
        check_room(settings.capacity, row)
    needed = _COPIES_OF_A_ROLLOUT * settings.envs * settings.horizon * row_bytes(row)
    if needed > (room := usable_memory()):
        raise InputError(
            f"An iteration of {settings.envs:,} envs and {settings.horizon:,} steps needs about "
            f"{needed / 1e9:,.1f} GB, at {row_bytes(row):,} bytes an observation, and this machine "
            f"has {room / 1e9:,.1f} GB. Lower envs or horizon, or the observation's size."
        )
