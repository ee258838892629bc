"""Other libraries' envs of tensors: rsl_rl's VecEnv, Isaac Lab, mjlab and ManiSkill."""

import dataclasses
import inspect
import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from flame_rl.envs import masks
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import EnvSpec, close_env
from flame_rl.envs.tensors.base import TensorEnvs, TensorTransition, zeros_in
from flame_rl.envs.tensors.graphs import outside
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import (
    Array,
    Space,
    Tree,
    as_tree,
    check_supported,
    from_tree,
    plain,
    trees,
    unbounded,
)
from flame_rl.spaces.checks import described
from flame_rl.spaces.infos import flattened

_ACTOR_KEYS = ("actor", "policy")
_FINAL_KEYS = ("final_obs", "final_observation")


class ForeignEnvs(TensorEnvs):
    """They start their own episodes, in the step that ends one, and may reuse their buffers."""

    resets_itself = True

    def __init__(self, spec: EnvSpec, size: int, seed: int, device: torch.device) -> None:
        self.name, self._size, self._device = spec.name, size, device
        self._info_keys, self._totals = spec.info_keys, dict[str, list[Tensor]]()
        self._env = env = spec.make_foreign(size, seed)
        try:
            if not hasattr(env, "step") or _attribute(env, "num_envs") != size:
                raise InputError(
                    f'For engine="device", {self.name}(num_envs={size}) must give a vector env of '
                    f"that many, and gave {env!r:.80}. Pass num_envs on, or set envs to its number."
                )
            self._learn_convention()
            first = self._restart(seed)
            self.observation_space = from_tree(trees.tree_map(self._space_of, first))
            self.action_space = self._find_action_space()
            self._allocate()
            self._write(self._now, first)
        except BaseException:
            self.close()
            raise
        self._is_fresh = True

    def describe(self) -> EnvInfo:
        both = self.observation_space, self.action_space
        first = trees.tree_map(lambda x: x[:1].numpy(force=True).copy(), self._now)
        found = tuple(masks.in_values(*both, trees.take(first, 0), {}))
        info = EnvInfo(*both, found, first, "its own tensors", has_torch=True, is_seedable=False)
        hidden = (key for key in self._critic_keys() if not (info.mask and info.mask.key == key))
        note = (
            f"{self.name} does not give its state. So after a crash or a resume its episodes start "
            "afresh, and the weights differ from an unbroken run's."
        )
        return dataclasses.replace(
            info, critic_keys=tuple(hidden), notes=(note,), staggers=self._is_of_a_lab
        )

    def start(self, seed: int, staggers: bool) -> bool:
        if not self._is_fresh:
            self._write(self._now, self._restart(seed))
        self._is_fresh = False
        lengths = _attribute(self._env, "episode_length_buf")
        limit = _attribute(self._env, "max_episode_length")
        if not (staggers and isinstance(lengths, Tensor) and limit is not None):
            return False
        lengths.copy_(torch.rand(lengths.shape, device=lengths.device) * limit)
        return True

    def reset(self, mask: Tensor) -> Tree:
        return self._now

    def step(self, actions: Tree) -> TensorTransition:
        trees.tree_map(Tensor.copy_, self._actions, actions)
        outside(self._step)
        return self._transition

    def take_info_totals(self) -> dict[str, Array]:
        totals, self._totals = self._totals, {}
        return {
            name: np.array([torch.stack(means).sum().item(), len(means)]) * self._size
            for name, means in totals.items()
        }

    def close(self) -> None:
        close_env(self._env)

    def _learn_convention(self) -> None:
        env, inner = self._env, getattr(self._env, "unwrapped", self._env)
        config = getattr(inner, "cfg", None)
        self._is_rsl_rl = hasattr(type(env), "get_observations") and hasattr(env, "num_actions")
        self._is_of_a_lab = hasattr(inner, "max_episode_length_s")
        if hasattr(config, "compute_final_obs"):  # Isaac Lab
            config.compute_final_obs = True  # type: ignore[union-attr]
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        mode = getattr(mode, "value", mode)
        is_maniskill = any(x.__module__.startswith("mani_skill.") for x in type(inner).__mro__)
        self._reset_some: Any = None
        """Resets the envs in a mask, unless they do so themselves."""
        if self._is_rsl_rl:
            return
        if hasattr(config, "auto_reset") and _takes_env_ids(inner):  # mjlab
            config.auto_reset = False  # type: ignore[union-attr]
            self._reset_some = lambda mask: env.reset(env_ids=mask.nonzero()[:, 0])
        elif is_maniskill and not _attribute(env, "auto_reset"):
            self._reset_some = lambda mask: env.reset(options={"env_idx": mask.nonzero()[:, 0]})
        elif mode == "Disabled":
            self._reset_some = lambda mask: env.reset(options={"reset_mask": mask})
        elif mode == "NextStep":
            raise InputError(
                f'{self.name} resets an env a step after its episode ends. For engine="device", '
                'make it with the autoreset mode SAME_STEP or DISABLED. Or use engine="vector".'
            )

    def _restart(self, seed: int) -> Tree:
        if not self._is_rsl_rl:
            return self._as_tree(self._first_of(self._env.reset, seed=seed % 2**31))
        if callable(reset := getattr(self._env, "reset", None)):
            reset()
        observations = self._env.get_observations()
        if isinstance(observations, tuple):
            raise InputError(
                f"{self.name}'s get_observations gives a tuple, as before rsl_rl 3. Have it and "
                "step give a dict of the observation's groups."
            )
        return self._as_tree(observations)

    def _first_of(self, reset: Any, **options: Any) -> Any:
        try:
            inspect.signature(reset).bind(**options)
        except TypeError:
            raise InputError(f"{self.name}'s reset takes no seed. Give it that keyword.") from None
        if not (isinstance(returned := reset(**options), tuple) and len(returned) == 2):
            raise ContractError(
                f"{self.name}'s reset returned {described(returned)}. Return (observations, info)."
            )
        return returned[0]

    def _step(self) -> None:
        device, now = _attribute(self._env, "device") or self._given_on, self._transition
        returned = self._env.step(trees.tree_map(lambda x: x.to(device, copy=True), self._actions))
        if not isinstance(returned, tuple) or len(returned) != (4 if self._is_rsl_rl else 5):
            raise ContractError(
                f"{self.name}'s step returned {described(returned)}. Return Gymnasium's five "
                "values, or as a VecEnv of rsl_rl's does, four."
            )
        observations, rewards, *endings, extras = returned
        extras = extras or {}
        terminated, truncated = self._endings(endings, extras)
        ended = terminated | truncated
        now.rewards.copy_(self._column(rewards, "rewards"))
        trees.tree_map(Tensor.copy_, (now.terminated, now.truncated), (terminated, truncated))
        self._write(now.observations, observations)
        trees.tree_map(Tensor.copy_, self._now, now.observations)
        self._note_infos(extras)
        final = next((extras[key] for key in _FINAL_KEYS if extras.get(key) is not None), None)
        now.lacks_final.copy_(ended & (final is None and not self._reset_some))  # type: ignore[union-attr]
        if self._reset_some and ended.any():
            self._write(self._now, self._reset_some(ended.to(device))[0], ended)
            self._note_infos(extras, only_new=True)
        elif final is not None and not self._reset_some:
            self._write(now.observations, final, ended)

    def _endings(self, endings: list[Any], extras: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        first = self._column(endings[0], "endings").bool()
        if not self._is_rsl_rl:
            return first, self._column(endings[1], "endings").bool()
        timed_out = self._column(extras.get("time_outs", ~first & first), "time_outs").bool()
        return first & ~timed_out, first & timed_out

    def _note_infos(self, extras: Mapping[str, Any], only_new: bool = False) -> None:
        """mjlab logs its episodes' figures in the reset, over those of the step."""
        if not only_new:
            success: Any = (extras.get("final_info") or extras).get("success")
            is_told = isinstance(success, Tensor) and success.shape == (self._size,)
            self._transition.successes[:] = success if is_told else -1  # type: ignore[index]
            self._noted: set[str] = set()
        totals = defaultdict(list, self._totals)
        for key in set(self._info_keys) & extras.keys():
            for name, value in flattened(extras[key], f"info/{key}"):
                if isinstance(value, Tensor | numbers.Real) and name not in self._noted:
                    totals[name].append(torch.as_tensor(value, device=self._device).float().mean())
                    self._noted.add(name)
        self._totals = dict(sorted(totals.items()))

    def _allocate(self) -> None:
        def zeros(space: Space) -> Tree:
            return trees.tree_map(lambda x: zeros_in(x, self._size, self._device), as_tree(space))

        def column(dtype: torch.dtype) -> Tensor:
            return torch.zeros(self._size, dtype=dtype, device=self._device)

        self._now, self._actions = zeros(self.observation_space), zeros(self.action_space)
        self._transition = TensorTransition(
            zeros(self.observation_space),
            column(torch.float32),
            column(torch.bool),
            column(torch.bool),
            lacks_final=column(torch.bool),
            successes=column(torch.int8),
        )

    def _write(self, buffers: Tree, observations: Any, rows: Tensor | None = None) -> None:
        given = dict(trees.named_leaves(self._as_tree(observations), "observation"))
        for name, buffer in trees.named_leaves(buffers, "observation"):
            values = given.get(name)
            if values is None and rows is not None:  # rsl_rl asks only for the groups in use.
                continue
            if not isinstance(values, Tensor) or values.shape != buffer.shape:
                raise ContractError(
                    f"{self.name} gave {described(values)} as {name}, which had the shape "
                    f"{tuple(buffer.shape)} at first. Give a row for each env, in every step."
                )
            if rows is not None:
                chosen = rows.reshape(-1, *[1] * (buffer.ndim - 1))
                values = values.to(buffer).where(chosen, buffer)
            buffer.copy_(values)

    def _as_tree(self, observations: Any) -> Tree:
        """A TensorDict becomes a dict."""
        if hasattr(observations, "keys"):
            return {key: self._as_tree(observations[key]) for key in observations.keys()}  # noqa: SIM118
        return observations

    def _space_of(self, values: Any) -> Space:
        if not isinstance(values, Tensor) or values.shape[:1] != (self._size,):
            raise InputError(
                f'For engine="device", {self.name} must give tensors with a row for each env, and '
                f'gave {described(values)}. A vector env of NumPy arrays takes engine="vector".'
            )
        self._given_on, shape = values.device, tuple(values.shape[1:])
        if values.dtype == torch.bool:
            return spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
        if values.dtype == torch.uint8:
            return spaces.Box(0, 255, shape, np.uint8)
        declared = _attribute(self._env, "single_observation_space")
        is_choice = isinstance(declared, spaces.Discrete | spaces.MultiDiscrete)
        return plain(declared) if is_choice else unbounded(*shape)

    def _find_action_space(self) -> Space:
        space = _attribute(self._env, "single_action_space")
        if space is None and self._is_rsl_rl:
            return unbounded(int(self._env.num_actions))
        if not isinstance(space, spaces.Space) and hasattr(space, "low"):  # mjlab has its own.
            low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
            return spaces.Box(low, high)
        check_supported(space, f"{self.name}'s single_action_space")
        return plain(space)

    def _critic_keys(self) -> list[str]:
        """Those that are not the actor's, if the env says which are."""
        if not isinstance(self._now, dict):
            return []
        config = _attribute(self._env, "cfg")
        groups = config.get("obs_groups") if isinstance(config, Mapping) else None
        groups = _attribute(self._env, "obs_groups") or getattr(config, "obs_groups", groups) or {}
        named = next((groups[name] for name in _ACTOR_KEYS if name in groups), None)
        seen = named or [key for key in _ACTOR_KEYS if key in self._now][:1]
        return [key for key in self._now if seen and key not in seen]

    def _column(self, values: Any, name: str) -> Tensor:
        if not isinstance(values, Tensor) or values.numel() != self._size:
            raise ContractError(
                f"{self.name}'s step gave {described(values)} as its {name}. Give a tensor with "
                "one value for each env."
            )
        return values.reshape(-1).to(self._device, copy=True)


def _takes_env_ids(env: Any) -> bool:
    return "env_ids" in inspect.signature(env.reset).parameters


def _attribute(env: Any, name: str) -> Any:
    """Gymnasium's wrappers do not pass attributes on."""
    return getattr(env, name, getattr(getattr(env, "unwrapped", env), name, None))


class HostVectorEnv:
    """Foreign envs as a Gymnasium vector env of NumPy arrays, for whole episodes."""

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        self._envs = envs = ForeignEnvs(spec, size, seed, torch.device("cpu"))
        self.num_envs = size
        self.single_observation_space = envs.observation_space
        self.single_action_space = envs.action_space

    def reset(self, *, seed: int | None = None) -> tuple[Tree, dict[str, Any]]:
        self._envs.start(seed or 0, staggers=False)
        return self._arrays(self._envs._now), {}

    @torch.no_grad()
    def step(self, actions: Tree) -> tuple[Any, ...]:
        before = self._arrays(self._envs._now)
        step = self._envs.step(trees.tree_map(torch.tensor, actions))
        lacks_final, successes = self._arrays((step.lacks_final, step.successes))
        finals = trees.where(lacks_final, before, self._arrays(step.observations))
        infos = [{"final_obs": trees.take(finals, row)} for row in range(self.num_envs)]
        for row in np.flatnonzero(successes >= 0):
            infos[row]["success"] = bool(successes[row])
        columns = self._envs._now, step.rewards, step.terminated, step.truncated
        return *self._arrays(columns), infos

    def close(self) -> None:
        self._envs.close()

    def _arrays(self, tensors: Tree) -> Tree:
        return trees.tree_map(lambda x: x.numpy().copy(), tensors)
