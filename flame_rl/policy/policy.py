"""A trained policy, for one episode at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flame_rl.connectors import HideKeys, Pipelines
from flame_rl.envs.masks import MEMBERS, USUAL_KEY
from flame_rl.errors import InputError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Weights
from flame_rl.policy.spec import PolicySpec
from flame_rl.spaces import Space
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, as_reward, keep_infos


class Policy:
    """Takes raw observations and gives env actions. Made by `load_policy` and `Run.policy`."""

    def __init__(self, spec: PolicySpec, weights: Weights) -> None:
        self._spec, self._weights = spec, weights
        self._batched = BatchedPolicy(spec)
        self._batched.load(weights)
        seen = spec.observation_space
        for connector in spec.pipelines.env_to_policy[:1]:
            if isinstance(connector, HideKeys):  # What only the critic saw need not be given.
                seen = connector.setup(seen, spec.action_space)
        self._seen, self._observations = seen, SpaceChecker(seen, "observation")
        self._rng = np.random.default_rng()
        self.reset()

    @property
    def observation_space(self) -> Space:
        return self._spec.observation_space

    @property
    def action_space(self) -> Space:
        return self._spec.action_space

    @property
    def connectors(self) -> Pipelines:
        """To print, and to read each connector's `state`."""
        return self._batched.preprocessor.pipelines

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode: forgets frames and memory. `seed` seeds the sampling of actions."""
        self._history = self._batched.history(1)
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
            deterministic: Take the deterministic action instead of sampling one.
            info: What came with the observation, where the env gives action masks there.
            reward: What came with the observation, where a connector shows it to the policy.
        """
        observations = self._observations.zeros(1)
        try:
            self._observations.write(observations, 0, observation)
            self._observations.check(observations)
            needed = self._batched.preprocessor.info_keys
            if info and USUAL_KEY in info:  # It stands in for what an env's method gives.
                info = {**dict.fromkeys(set(needed) & {*MEMBERS}, info[USUAL_KEY]), **info}
            infos = keep_infos([info], needed + self._spec.info_keys, {})
            self._history.reward(np.array([as_reward(reward)]))
            if info is None and needed:
                remedy = "Call policy.act(obs, info=info)"
                raise InvalidValue(f"it needs info[{needed[0]!r}], its action mask. {remedy}")
            rng = None if deterministic else self._rng
            step = self._batched.act(self._history, observations, infos, rng)
        except InvalidValue as invalid:
            raise InputError(f"The policy cannot act: {invalid}.") from None
        return self._batched.actions.split(step["actions"])[0]

    def __repr__(self) -> str:
        return f"<Policy from {self.observation_space} to {self.action_space}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._spec, self._weights)
