"""A trained policy, for one episode at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flame_rl.connectors import HideKeys, Pipelines
from flame_rl.envs.boundary import Boundary, Misfit, as_reward, keep_infos
from flame_rl.envs.spaces import Space
from flame_rl.errors import InputError
from flame_rl.rollout.blueprint import Blueprint
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import Weights


class Policy:
    """Takes raw observations and gives env actions. Made by `load_policy` and `Run.policy`."""

    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        self._blueprint, self._weights = blueprint, weights
        self._decider = Decider(blueprint)
        self._decider.load(weights)
        seen = blueprint.observation_space
        for connector in blueprint.pipelines.env_to_policy[:1]:
            if isinstance(connector, HideKeys):  # What only the critic saw need not be given.
                seen = connector.setup(seen, blueprint.action_space)
        self._seen, self._observations = seen, Boundary(seen, "observation")
        self._actions = Boundary(blueprint.action_space, "action")
        self._rng = np.random.default_rng()
        self.reset()

    @property
    def observation_space(self) -> Space:
        return self._blueprint.observation_space

    @property
    def action_space(self) -> Space:
        return self._blueprint.action_space

    @property
    def connectors(self) -> Pipelines:
        """To print, and to read each connector's `state`."""
        return self._decider.preprocessor.pipelines

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode: forgets frames and memory. `seed` seeds the sampling of actions."""
        self._history = self._decider.history(1)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self,
        observation: Any,
        deterministic: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        reward: float = 0.0,
    ) -> Any:
        """The action for one observation.

        Args:
            deterministic: Take the likeliest action instead of drawing one.
            info: What came with the observation, where the env gives action masks there.
            reward: What came with the observation, where a connector shows it to the policy.
        """
        observations = self._observations.zeros(1)
        try:
            self._observations.write(observations, 0, observation)
            self._observations.check(observations)
            needed = self._decider.preprocessor.info_keys
            infos = keep_infos([info], needed + self._blueprint.info_keys, {})
            self._history.reward(np.array([as_reward(reward)]))
            if info is None and needed:
                raise Misfit(f"it needs info[{needed[0]!r}]. Call policy.act(obs, info=info)")
            rng = None if deterministic else self._rng
            step = self._decider.act(self._history, observations, infos, rng)
        except Misfit as misfit:
            raise InputError(f"The policy cannot act: {misfit}.") from None
        return self._actions.split(step["actions"])[0]

    def __repr__(self) -> str:
        return f"<Policy from {self.observation_space} to {self.action_space}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._blueprint, self._weights)
