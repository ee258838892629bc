"""After a rollout on a device: checks its steps, and sorts them into episodes there."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flame_rl.data.tensor_batch import TensorBatch
from flame_rl.device.stepping import Stepper
from flame_rl.errors import ContractError
from flame_rl.policy.spec import PolicySpec
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult
from flame_rl.spaces import Tree, as_tree, categories, trees

_OF_A_PIECE = (
    *("is_over", "terminated", "truncated", "failed", "is_void", "is_staggered", "successes"),
    *("elapsed", "returns", "episodes"),
)
_MOST_GROUPS = 64


def sort_into_episodes(
    stepper: Stepper, spec: PolicySpec, request: RolloutRequest
) -> RolloutResult:
    """Rows go env after env. Only a few numbers for each piece of an episode reach the host."""
    steps, horizon, envs = stepper.steps, request.horizon, request.slots
    closes = steps["is_over"].T.clone(memory_format=torch.contiguous_format)
    closes[:, -1] = True
    slots, lasts = closes.nonzero().T
    ends = {k: steps[k][lasts, slots].numpy(force=True) for k in _OF_A_PIECE if k in steps}
    slots, lasts = slots.numpy(force=True), lasts.numpy(force=True)
    taken = np.diff(slots * horizon + lasts, prepend=-1)
    starts, lengths = ends["elapsed"] - taken, taken - ends["is_void"]
    # Odd seeds are left to mirrored episodes.
    seeds = 2 * ((ends["episodes"] * envs + slots) * _MOST_GROUPS + request.group)
    pieces = np.zeros_like(lengths), lengths, starts, seeds, ends["terminated"], ends["truncated"]
    spaces = spec.observation_space, spec.action_space
    batch = TensorBatch(_table(stepper, closes), *trees.take(pieces, lengths > 0), spaces=spaces)

    is_over, failures = ends["is_over"], int(ends["failed"].sum())
    cut = ~(ends["terminated"] | ends["truncated"]) | ends["is_staggered"]
    ended = trees.take((ends["returns"], ends["elapsed"] - ends["failed"], cut), is_over)
    result = RolloutResult({SOLE_POLICY: batch} if len(batch) else {}, 0, *ended)
    result.steps, result.failures = horizon * envs - failures, failures
    result.ages = -(-starts[is_over] // horizon)
    result.reward_terms = {k: x.sum(dtype=torch.float64).item() for k, x in steps["terms"].items()}
    if "successes" in ends and (ends["successes"][is_over] >= 0).any():
        result.successes = ends["successes"][is_over] > 0
    is_last = lasts == horizon - 1
    result.state = {"open": ~is_over[is_last], "elapsed": ends["elapsed"][is_last]}
    return result


def _table(stepper: Stepper, closes: Tensor) -> Tree:
    """Each step's row, and after a piece's last, that of its final observation.

    A void step's own row is the final one, unless its piece has no other.
    """
    steps, (envs, horizon) = stepper.steps, closes.shape
    is_void, opens = steps["is_void"].T, closes.roll(1, dims=1)
    kept = torch.stack([~(is_void & opens), closes & ~is_void], dim=2)
    slots, places = kept.reshape(envs, 2 * horizon).nonzero().T
    times, is_after = places // 2, places % 2 == 1
    step_rows = times * envs + slots

    def rows(buffer: Tensor, index: Tensor) -> Tensor:
        return buffer.flatten(0, 1).index_select(0, index)

    # Where an env has hidden its final observation, the one before stands in. It gets no value.
    places = places - (is_after & rows(steps["lacks_final"], step_rows)).long()
    table = trees.tree_map(lambda x: rows(x, places * envs + slots), stepper.views)
    finals = (is_after | rows(steps["is_void"], step_rows)).nonzero()[:, 0]
    own = {name: steps[name] for name in ("actions", "rewards", "extras")}
    own = trees.tree_map(lambda x: rows(x, step_rows).index_fill_(0, finals, 0), own)
    return table | own | {"extras": table["extras"] | own["extras"], "infos": {}}


def check_rollout(stepper: Stepper, spec: PolicySpec, name: str) -> None:
    """Raises for the earliest value that cannot be learned from."""
    steps, faults = stepper.steps, []
    horizon = len(steps["rewards"])

    def look(is_bad: Tensor, order: int, problem: str) -> None:
        """`order` is its place within a step."""
        if is_bad.any():
            time, slot = is_bad.nonzero()[0].tolist()
            faults.append((time, order, slot, problem))

    def look_at_numbers(values: Tensor, order: int, what: str, ignored: Tensor | None) -> None:
        if values.is_floating_point() and not values.sum().isfinite():
            is_bad = ~values.isfinite().reshape(horizon, values.shape[1], -1).all(dim=2)
            look(
                is_bad if ignored is None else is_bad & ~ignored,
                order,
                f"{what} is NaN or infinite",
            )

    space = trees.leaves(as_tree(spec.observation_space))
    named = trees.named_leaves(stepper.views["observations"], "observation")
    for leaf, (path, values) in zip(space, named, strict=True):
        unused = steps["failed"] | steps["lacks_final"]
        for order, part, ignored in ((0, values[::2], None), (3, values[1::2], unused)):
            look_at_numbers(part, order, path, ignored)
            if not hasattr(leaf, "low"):
                look(_out_of_range(part, leaf), order, f"{path} is outside {leaf}")
    if "is_stuck" in steps:
        look(steps["is_stuck"], 1, "the action mask allows no action")
    look_at_numbers(steps["extras"]["log_prob"], 2, "the network's output", None)
    look_at_numbers(steps["extras"]["sample"], 2, "the network's output", None)
    for term, values in steps["terms"].items():
        look_at_numbers(values, 4, f"the reward term {term!r}", None)
    look_at_numbers(steps["rewards"], 5, "the reward", None)
    if faults:
        time, order, slot, problem = min(faults)
        step = int(steps["elapsed"][time, slot]) - (order < 3)
        when = f"after step {step}" if step else "after a reset"
        remedy = "Look at the network." if order == 2 else "Have the env give values that fit."
        raise ContractError(f"In env {slot} of {name}, {when}, {problem}. {remedy}")


def _out_of_range(choices: Tensor, space: Any) -> Tensor:
    first, counts = (torch.tensor(x, device=choices.device) for x in categories(space))
    indices = choices.reshape(*choices.shape[:2], -1) - first
    return ((indices < 0) | (indices >= counts)).any(dim=2)
