"""A critic's values of an episode or of some observations, for `Run.values`."""

from typing import Any

import numpy as np
import torch

from flame_rl.algorithms.experience import in_chunks
from flame_rl.algorithms.task import Task
from flame_rl.data.episode import Episode
from flame_rl.data.rollout import Rows, TableReader
from flame_rl.errors import InputError
from flame_rl.policy.spec import PolicySpec
from flame_rl.policy.torch_networks import to_tensors
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker


@torch.no_grad()
def critic_values(algorithm: Any, task: Task, given: Any) -> Array:
    """What the algorithm's `state_values` gives, after the connectors and any shared network."""
    if not hasattr(algorithm, "state_values"):
        raise InputError(
            f"{type(algorithm).__name__} has no critic to read. An algorithm of your own offers "
            "one with the method state_values(inputs, critic_inputs, masks)."
        )
    actor: Any = task._actor
    try:
        if isinstance(given, Episode):
            reader = _episode_reader(given, task._spec, task._for_actor.lookback)
        else:
            reader = _first_steps_reader(given, task._spec)
        for key in (key for key in task._for_actor.info_keys if key not in reader.read("infos", 0)):
            raise InvalidValue(f"the policy needs info[{key!r}], its mask. Give an Episode with it")
        seen = {"actor": task._for_actor.inputs(reader), "critic": task._for_critic.inputs(reader)}
        if task._for_actor.has_masks:
            seen["masks"] = task._for_actor.masks(reader)
    except InvalidValue as invalid:
        raise InputError(f"run.values cannot read this: {invalid}.") from None
    seen = to_tensors(seen, task.device)
    if actor.memory:
        states = _first_states(given, len(reader.elapsed), task._spec.network.state_size)
        seen["actor"] = actor.memory(seen["actor"], to_tensors(states, task.device))[0]

    def values(part: Tree) -> torch.Tensor:
        inputs, critic_inputs = part["actor"], part["critic"]
        if actor.encoder:
            inputs = critic_inputs = actor.encoder(inputs)
        elif actor.memory and task._for_critic is task._for_actor:
            critic_inputs = inputs
        elif actor.memory:
            critic_inputs = torch.cat([inputs, critic_inputs], dim=1)
        return algorithm.state_values(inputs, critic_inputs, part.get("masks"))  # type: ignore[no-any-return]

    return in_chunks(values, seen).double().numpy(force=True)


def _first_steps_reader(observations: Any, spec: PolicySpec) -> TableReader:
    """Each observation as the first of an episode."""
    checker = SpaceChecker(spec.observation_space, "observation")
    if not isinstance(observations, list | tuple | np.ndarray) or not len(observations):
        raise InvalidValue("give an Episode, or a list of one or more observations")
    count = len(observations)
    column = checker.zeros(count)
    for row, observation in enumerate(observations):
        checker.write(column, row, observation)
    checker.check(column)
    table = {
        "observations": column,
        "actions": SpaceChecker(spec.action_space, "action").zeros(count),
        "extras": {"env_reward": np.zeros(count)},
        "infos": {},
    }
    return TableReader(Rows(table, np.zeros(count, np.int64)), np.arange(count))


def _episode_reader(episode: Episode, spec: PolicySpec, lookback: int) -> TableReader:
    """Its observations, the last included, with the steps before them."""
    if episode.lookback < min(lookback, episode.start):
        raise InvalidValue("the policy reads earlier steps than this piece has. Give a whole one")
    whole = slice(-episode.lookback, None)
    count = episode.lookback + len(episode) + 1
    observations = SpaceChecker(spec.observation_space, "observation")
    actions, rewards = SpaceChecker(spec.action_space, "action").zeros(count), np.zeros(count)
    if count > 1:
        trees.put(actions, slice(-1), episode.get_actions(whole, back=True))
        rewards[:-1] = episode.get_rewards(whole, back=True)
    table = {
        "observations": observations.cast(episode.get_observations(whole, back=True), count),
        "actions": actions,
        "extras": {"env_reward": rewards},
        "infos": {key: episode.get_infos(key, whole, back=True) for key in episode._infos},
    }
    elapsed = episode.start - episode.lookback + np.arange(count)
    return TableReader(Rows(table, elapsed), np.arange(episode.lookback, count))


def _first_states(given: Any, rows: int, size: int) -> Array:
    """Of a memory: one row for an episode, and otherwise one for each observation."""
    if not isinstance(given, Episode):
        return np.zeros((rows, size), np.float32)
    if not given.start:
        return np.zeros((1, size), np.float32)
    if "memory" not in given._extras or not len(given):
        raise InputError("This piece lacks the state of the policy's memory. Give a whole episode.")
    return given.get_extras("memory", [0])  # type: ignore[no-any-return]
