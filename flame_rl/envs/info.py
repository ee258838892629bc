"""What an env turns out to be like, once an executor has built and reset it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from flame_rl.envs.masks import USUAL_KEY, Mask
from flame_rl.envs.normalizers import Normalizer
from flame_rl.spaces import Space
from flame_rl.spaces.images import ImageRule


@dataclass(frozen=True, eq=False)
class EnvInfo:
    """An env's spaces, its masks, and what steps it."""

    observation_space: Space
    action_space: Space
    masks: tuple[Mask, ...]
    """All that look like an action mask, the likeliest first."""
    first_observation: Any
    """As a batch of one row, or None for an agent that was not seen."""
    engine: str
    has_torch: bool
    """Whether the executor that built it could import torch."""
    limit: int = 0
    """Its own time limit, or 0 if none is known."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    normalizers: tuple[Normalizer, ...] = ()
    blanks: dict[str, str] = field(default_factory=dict)
    """The observation's keys that are not supported, and so must be hidden, with their spaces."""
    connectors: tuple[str, ...] = ()
    """Those that a policy for it has by default, as text."""
    is_seedable: bool = True
    """Whether each episode follows from a seed of its own, as all but some vector envs' do."""
    params: dict[str, Any] | None = None
    """For a BatchedEnv: its parameters, with the values of those that are numbers."""
    setup_params: tuple[str, ...] = ()
    """Those that only its `setup` was seen to read."""
    flaws: tuple[str, ...] = ()
    """What would keep a BatchedEnv from recovering exactly."""
    has_mirror: bool = False
    asks_for_index: bool = False
    """Whether it calls `env_index` as it is built."""
    has_single_envs: bool = False
    """Whether each slot has an env of its own, which is no BatchedEnv."""
    takes_empty_mask: bool = True
    """Whether a BatchedEnv's `reset` changes nothing if its mask has no env in it."""
    is_on_device: bool = False
    """Whether it trains with `engine="device"`."""
    critic_keys: tuple[str, ...] = ()
    """The keys of the observation that it does not mean for an actor."""
    staggers: bool = True
    """Whether batches of it cut their first episodes early, by default."""
    game_length: float = 0.0
    """For a game, once some have been played at random: their mean length."""
    game_terminates: bool = False
    agents: dict[str, "EnvInfo"] = field(default_factory=dict)
    """For a game. The other fields are then those of the first agent."""
    images: ImageRule = "auto"
    dropped: Mask | None = None
    """A mask that the run's settings rule out."""

    @property
    def takes_own_step(self) -> bool:
        """Whether the env itself is stepped, and no batched engine in its place."""
        return self.engine in ("gymnasium", "PettingZoo", "its vector env")

    @property
    def is_batched(self) -> bool:
        """Whether it is a user's BatchedEnv, stepped as one."""
        return self.params is not None and not self.takes_own_step

    @property
    def mask(self) -> Mask | None:
        """The one that is obeyed."""
        usable = [mask for mask in self.masks if not mask.problem]
        return min(usable, key=lambda mask: mask.is_member or mask.key != USUAL_KEY, default=None)

    def has_normalizer(self, is_removed: bool) -> bool:
        """Whether it has, or else had, a wrapper that normalizes observations."""
        return any(x.is_of_observations and x.is_removed == is_removed for x in self.normalizers)

    def under(self, images: ImageRule, masks: str) -> Self:
        """As a run with these two settings takes it."""
        usual = tuple(m for m in self.masks if m == Mask(m.source, USUAL_KEY))
        kept = {"auto": self.masks, USUAL_KEY: usual, "none": ()}[masks]
        agents = {name: agent.under(images, masks) for name, agent in self.agents.items()}
        dropped = next((mask for mask in self.masks if not (kept or mask.problem)), None)
        return dataclasses.replace(self, images=images, masks=kept, agents=agents, dropped=dropped)
