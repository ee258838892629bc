"""Checks that a loop's episodes match what the policy did, and joins the two records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.boundary import Boundary, Misfit, check_finite
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.episode import Episode
from flame_rl.errors import ContractError


def breach(seed: int, step: int, problem: str) -> ContractError:
    return ContractError(
        f"collect_episode broke its contract at step {step} of the episode with seed {seed}: "
        f"{problem}. It must make one policy.act for each episode.add, on the observation last "
        "recorded, and record that action unchanged. Action repeat and changes to actions belong "
        "in an env wrapper."
    )


def as_episode(returned: Any, seed: int) -> Episode:
    if not isinstance(returned, Episode):
        raise ContractError(
            f"collect_episode returned {returned!r:.60} for seed {seed}, not a flame_rl.Episode. "
            "End it with `return episode`."
        )
    return returned


def complete(batch: Batch, episodes: Sequence[Episode], boundary: Boundary, env: str) -> Batch:
    """Adds the rewards and final observations, which only the episodes have, to the batch."""
    table, steps = batch.table, batch.step_rows
    try:
        observations = trees.concatenate([episode.observations for episode in episodes])
        actions = trees.concatenate([episode.actions for episode in episodes])
        aligned = (
            [len(episode) for episode in episodes] == batch.lengths.tolist()
            and _same(trees.take(table["observations"], steps), trees.take(observations, steps))
            and _same(trees.take(table["actions"], steps), actions)
        )
    except (ValueError, TypeError, KeyError, IndexError):
        aligned = False
    if not aligned:
        raise next(filter(None, map(_first_breach, batch, episodes)), _ragged())
    trees.put(table["observations"], batch.final_rows, trees.take(observations, batch.final_rows))
    table["rewards"] = _spread(batch, [episode.rewards for episode in episodes])
    for key in sorted(episodes[0]._extras.keys() - table["extras"].keys()):
        table["extras"][key] = _spread(batch, [episode.get_extras(key) for episode in episodes])
    for column, check, shift in (
        (table["observations"], boundary.check, 0),
        (table["rewards"], lambda rewards: check_finite(rewards, "reward"), 1),
    ):
        try:
            check(column)
        except Misfit as misfit:
            seed = batch.seeds[np.searchsorted(batch.final_rows, misfit.row)]
            raise ContractError(
                f"In {env}, at step {batch.elapsed[misfit.row] + shift} of the episode with seed "
                f"{seed}, {misfit}. Mend the env, or collect_episode if it changes that."
            ) from None
    return batch


def _spread(batch: Batch, parts: list[Array]) -> Tree:
    values = trees.concatenate(parts)
    column = trees.zeros_like(values, batch.steps + len(batch))
    trees.put(column, batch.step_rows, values)
    return column


def _same(ours: Tree, theirs: Tree) -> bool:
    def equal(leaf: Array, other: Any) -> bool:
        other = np.asarray(other, leaf.dtype if leaf.dtype.kind == "f" else None)
        return np.array_equal(leaf, other)

    try:
        return all(trees.leaves(trees.tree_map(equal, ours, theirs)))
    except (ValueError, TypeError, KeyError, IndexError):
        return False


def _first_breach(acted: Episode, recorded: Episode) -> ContractError | None:
    assert acted.seed is not None
    try:
        for step in range(min(len(acted), len(recorded))):
            if not _same(acted.get_observations(step), recorded.get_observations(step)):
                problem = "the policy did not act on the observation that the episode recorded"
                return breach(acted.seed, step + 1, problem)
            ours, theirs = acted.get_actions(step), recorded.get_actions(step)
            if not _same(ours, theirs):
                problem = f"the policy chose {ours!s:.60}, but the episode recorded {theirs!s:.60}"
                return breach(acted.seed, step + 1, problem)
    except (ValueError, TypeError, KeyError):
        return _ragged()
    if len(acted) != len(recorded):
        problem = f"it made {len(acted)} act(s) and {len(recorded)} add(s)"
        return breach(acted.seed, min(len(acted), len(recorded)) + 1, problem)
    return None


def _ragged() -> ContractError:
    return ContractError(
        "collect_episode recorded observations or actions that change shape. Start with "
        "`obs, info = env.reset(seed=seed)` and `Episode(obs)`, and go on with "
        "`episode.add(action, obs, reward, terminated, truncated)`."
    )
