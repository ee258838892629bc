"""The env and the policy that a user's `collect_episode` is given."""

from collections.abc import Mapping
from typing import Any

import greenlet
import gymnasium

from flame_rl.envs.hosted import EnvFailure
from flame_rl.envs.ordinary import OrdinaryEngine, unpack_reset, unpack_step
from flame_rl.errors import ContractError


def _forwarded(name: str) -> Any:
    return property(lambda self: getattr(self.env, name))


class LoopEnv(gymnasium.Env[Any, Any]):
    """A slot's env for one episode. It checks results, applies the step cap and is never closed."""

    action_space = _forwarded("action_space")
    observation_space = _forwarded("observation_space")
    metadata = _forwarded("metadata")
    np_random = _forwarded("np_random")
    render = _forwarded("render")
    render_mode = _forwarded("render_mode")
    spec = _forwarded("spec")
    unwrapped = _forwarded("unwrapped")
    get_wrapper_attr = _forwarded("get_wrapper_attr")
    set_wrapper_attr = _forwarded("set_wrapper_attr")

    def __init__(self, engine: OrdinaryEngine, slot: int, seed: int) -> None:
        self._engine, self._slot, self._cap = engine, slot, engine.cap
        self._nested = engine.observations.is_nested
        self._seed: int | None = seed
        self._own_seed = seed
        self._steps = 0
        self._failed = False
        self._last: tuple[Any, ...] = (None, 0.0, False, False, {})
        engine.seeds[slot] = seed
        self._take_env()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The first reset has the episode's seed, even if the loop does not pass it."""
        env = self.env  # First, since a subclass may have to bring it up to date.
        seed, self._seed, self._steps = self._seed if seed is None else seed, None, 0
        extra = {} if options is None else {"options": options}
        try:
            observation, info = unpack_reset(env.reset(seed=seed, **extra))
        except Exception as error:
            raise self._locate(error) from error.__cause__
        observation = self._engine.observations.with_tuples(observation)
        self._last = observation, 0.0, False, False, info
        return observation, info

    def step(self, action: Any) -> Any:
        self._steps += 1
        try:
            if self._failed:
                raise EnvFailure
            last = self._last = unpack_step(self.env.step(action))
        except EnvFailure:  # The loop is made to end, and this step is dropped afterwards.
            self._failed = True
            return self._last[0], 0.0, False, True, self._last[4]
        except Exception as error:
            raise self._locate(error) from error.__cause__
        if self._nested:
            last = self._last = (self._engine.observations.with_tuples(last[0]), *last[1:])
        return last if self._steps < self._cap else (*last[:3], True, last[4])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def _take_env(self) -> None:
        self._engine.prepare(self._slot, self._own_seed)
        self.env = self._engine.envs[self._slot]

    def _locate(self, error: Exception) -> Exception:
        self._engine.elapsed[self._slot] = self._steps
        return self._engine.locate(error, self._slot)


class LoopPolicy:
    """`act` hands its observation to the collector, and waits for the whole group's actions."""

    def __init__(self, env: LoopEnv, takes_masks: bool) -> None:
        self.action_space = env._engine.action_space
        self.observation_space = env._engine.observation_space
        self._env, self._takes_masks = env, takes_masks
        self._collector = greenlet.getcurrent()
        self._info: Mapping[str, Any] | None = None

    def act(
        self,
        observation: Any,
        deterministic: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        reward: float = 0.0,
    ) -> Any:
        """As `Policy.act`. The reward, and the info if none is given, are the env's latest."""
        if deterministic:
            raise ContractError(
                "collect_episode called policy.act(deterministic=True), but its actions must be "
                "drawn from the policy. Leave that out, and use evaluate() for the likeliest ones."
            )
        own_mask = info and "action_mask" in info and "action_mask" not in self._env._last[4]
        if own_mask and not self._takes_masks:
            raise ContractError(
                "policy.act was given an action mask, but the env's own info has none. "
                'Pass connectors=[ActionMask("info")] to use it.'
            )
        self._info = info
        return self._collector.switch(observation)

    def reset(self, seed: int | None = None) -> None:
        """Does nothing: each episode starts with a fresh policy."""
