"""Plays a few steps of a BatchedEnv in NumPy and on tensors, with the same draws and actions."""

from typing import Any, NamedTuple

import numpy as np
import torch

from flame_rl.envs.batched import Draws
from flame_rl.envs.batched_trial import SIZE
from flame_rl.envs.env_batch import EnvBatch
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.tensors.batched import TensorBatchedEnv
from flame_rl.errors import ContractError
from flame_rl.policy.torch_networks import to_tensors
from flame_rl.rollout.inspection import any_actions
from flame_rl.seeding import isolated
from flame_rl.spaces import Array, Tree, trees

_STEPS, _TOLERANCE = 6, 0.02


class _Step(NamedTuple):
    """The envs that were reset, the actions that followed, and what came of them."""

    mask: Array
    actions: Tree
    results: dict[str, Tree]


def check_same_on_tensors(spec: EnvSpec, info: EnvInfo) -> None:
    """Refuses an env that gives other values there, unless it does not even repeat in NumPy."""
    script = _play_in_numpy(spec, info)
    difference = _difference(script, _play_on_tensors(spec, info, script))
    if difference and not _difference(script, [x.results for x in _play_in_numpy(spec, info)]):
        raise ContractError(
            f"{spec.name} gives other {difference} on tensors than in NumPy. Look for arrays "
            "in lists or dicts, a view or a second name of an array that is rebound, and values "
            'that need float64. Or leave out engine="device".'
        )


def _play_in_numpy(spec: EnvSpec, info: EnvInfo) -> list[_Step]:
    script, mask, elapsed = [], np.ones(SIZE, bool), np.zeros(SIZE, int)
    with isolated(0):
        envs = EnvBatch(spec.build(), SIZE, 0)
        envs.draws.shared = np.random.default_rng(1)
        for _ in range(_STEPS):
            if mask.any():
                seen = envs.reset(mask.copy())
            actions, elapsed = any_actions(info, seen), elapsed * ~mask + 1
            outcome = envs.step(actions)
            script.append(_Step(mask, actions, _results(outcome)))
            seen, mask = outcome.observations, outcome.terminated | (elapsed == envs.limit)
    return script


def _play_on_tensors(spec: EnvSpec, info: EnvInfo, script: list[_Step]) -> list[dict[str, Tree]]:
    draws, results = Draws(SIZE, np.random.default_rng(0)), []

    def take(shape: tuple[int, ...], is_normal: bool) -> Any:
        return to_tensors(draws.normal(shape) if is_normal else draws.uniform(0, 1, shape))

    with isolated(0), torch.no_grad():
        envs = TensorBatchedEnv(spec.build(), info, SIZE, 0, torch.device("cpu"), {}, take)
        draws.shared = np.random.default_rng(1)
        for mask, actions, _ in script:
            if mask.any():
                envs.reset(torch.tensor(mask))
            results.append(
                trees.tree_map(torch.Tensor.numpy, _results(envs.step(to_tensors(actions))))
            )
    return results


def _results(outcome: Any) -> dict[str, Tree]:
    return {
        "observations": outcome.observations,
        "rewards": outcome.rewards,
        "endings": outcome.terminated,
    }


def _difference(script: list[_Step], others: list[dict[str, Tree]]) -> str:
    """What first differs in most envs, or "". Rounding may tip a branch in a few."""
    for step, other in zip(script, others, strict=True):
        for name, values in step.results.items():
            pairs = zip(trees.leaves(values), trees.leaves(other[name]), strict=True)
            if any(_differing_rows(*pair) > SIZE // 2 for pair in pairs):
                return name
    return ""


def _differing_rows(values: Array, others: Array) -> int:
    ours, theirs = (x.reshape(SIZE, -1).astype(float) for x in (values, others))
    slack = _TOLERANCE * abs(ours).max(axis=0) + 1e-4 * max(abs(ours).max(initial=0), 1e-2)
    return int((~(abs(ours - theirs) <= slack)).any(axis=1).sum())
