"""Gymnasium-Robotics' goal interface: an env's own rewards and endings for other goals."""

import inspect
from typing import Any

import numpy as np

from flame_rl.envs.wrappers import layers_of
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import Array, Space, Tree, as_tree, difference, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, as_flag, as_reward

_KEYS = ("achieved_goal", "desired_goal")
_METHODS = {"compute_reward": "a step's reward", "compute_terminated": "whether the episode ends"}


def check_goal_space(space: Any) -> None:
    if not (isinstance(tree := as_tree(space), dict) and tree.keys() >= set(_KEYS)):
        raise InputError(
            f"her needs a Dict observation with the keys achieved_goal and desired_goal, not "
            f"{space!r:.100}. Add them in a wrapper, or leave her out."
        )
    achieved, desired = (space[key] for key in _KEYS)
    if difference(achieved, desired, "", bounds=False):
        raise InputError(
            f"her puts an achieved_goal in the place of the desired_goal, but one is "
            f"{achieved!r:.80} and the other {desired!r:.80}. Give both the same space."
        )


def score_goals(
    space: Space, achieved: Tree, desired: Tree, infos: dict[str, Array], env: Any
) -> tuple[Array, Array | None] | Exception:
    """As a GoalScorer. A fault is returned, as one that is raised would count as the env's failure.

    Each row has a call of its own, as in the env's `step`: some of these methods take a batch
    without an error, and give one answer for all of it.
    """
    goals = [SpaceChecker(space, "").split(x) for x in (achieved, desired)]
    rewards, ends = np.zeros(len(goals[0])), np.zeros(len(goals[0]), bool)
    has_endings = any("compute_terminated" in dir(layer) for layer in layers_of(env))
    try:
        reward_of = _method(env, "compute_reward")
        ends_at: Any = has_endings and _method(env, "compute_terminated")
        for row, pair in enumerate(zip(*goals, strict=True)):
            info = trees.take(infos, row) if infos else {}
            reward, end = reward_of(*pair, info), False
            try:
                end = ends_at(*pair, info) if has_endings else False
            except NotImplementedError:  # As GoalEnv's does, where a subclass has none.
                has_endings = False
            rewards[row] = reward if isinstance(reward, float) else as_reward(reward)
            ends[row] = end if type(end) is bool else as_flag(end, "terminated")
        if not np.isfinite(rewards).all():
            raise InvalidValue("reward is NaN or infinite")
    except InputError as error:
        return error
    except InvalidValue as invalid:
        return ContractError(f"From {' and '.join(_METHODS)}, {invalid}. Fix the env.")
    except KeyError as error:
        return InputError(
            f"The env's {' or '.join(_METHODS)} reads the key {error}. If that is in info, put "
            "it in info_keys."
        )
    except np.exceptions.AxisError as error:
        return ContractError(
            f"The env's {' or '.join(_METHODS)} raised {error!r:.200}. Each is called with one "
            "step's goals, and not a batch: reduce over axis=-1."
        )
    return rewards, ends if has_endings else None


def _method(env: Any, name: str) -> Any:
    """That of the outermost layer that has it."""
    method = next((getattr(layer, name) for layer in layers_of(env) if name in dir(layer)), None)
    try:
        inspect.signature(method).bind(*_KEYS, "info")  # type: ignore[arg-type]
    except TypeError:
        raise InputError(
            f"her needs the env's {name}(achieved_goal, desired_goal, info), which gives "
            f"{_METHODS[name]}. Add that method, in a wrapper if the env is not yours."
        ) from None
    return method
