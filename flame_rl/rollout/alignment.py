"""Checks that a loop's episodes match what the policy did, and joins the two records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch
from flame_rl.data.episode import Episode, LookbackBuffer
from flame_rl.errors import ContractError
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, check_finite

_PLAIN_LOOP = (
    "A loop starts with `obs, info = env.reset(seed=seed)` and `Episode(obs)`, and goes on with "
    "`episode.add(action, obs, reward, terminated, truncated)`."
)


def breach(seed: int, step: int, problem: str) -> ContractError:
    return ContractError(
        f"collect_episode broke its contract at step {step} of the episode with seed {seed}: "
        f"{problem}. It must make one policy.act for each episode.add, on the observation last "
        "recorded, and record that action unchanged. Action repeat and changes to actions belong "
        "in an env wrapper."
    )


def lost_ending(seed: int, step: int) -> ContractError:
    return ContractError(
        f"The env terminated at step {step} of the episode with seed {seed}, but collect_episode "
        f"recorded no ending, so the learner would expect more rewards to follow. {_PLAIN_LOOP}"
    )


def as_episode(returned: Any, seed: int) -> Episode:
    if not isinstance(returned, Episode):
        raise ContractError(
            f"collect_episode returned {returned!r:.60} for seed {seed}, not a flame_rl.Episode. "
            "End it with `return episode`."
        )
    return returned


def complete(batch: Batch, episodes: Sequence[Episode], checker: SpaceChecker, env: str) -> None:
    """Adds to the batch what only the episodes have, such as rewards and final observations."""
    table, steps = batch.table, batch.step_rows
    table["rewards"] = np.zeros(batch.steps + len(batch))
    try:
        observations = trees.concatenate([episode.observations for episode in episodes])
        actions = trees.concatenate([episode.actions for episode in episodes])
        aligned = (
            [len(episode) for episode in episodes] == batch.lengths.tolist()
            and _same(trees.take(table["observations"], steps), trees.take(observations, steps))
            and _same(trees.take(table["actions"], steps), actions)
        )
        for row in batch.final_rows.tolist() if aligned else ():
            checker.write(table["observations"], row, trees.take(observations, row))
    except (ValueError, TypeError, KeyError, IndexError, InvalidValue):
        aligned = False
    if not aligned:
        for seed, episode in zip(batch.seeds.tolist(), episodes, strict=True):
            _check_observations(episode, checker, env, seed)
        raise next(filter(None, map(_first_breach, batch, episodes)), _ragged())
    table["rewards"][steps] = np.concatenate([episode.rewards for episode in episodes])
    extras = _theirs([e._extras for e in episodes], table["extras"], batch.lengths, "extras")
    table["extras"] |= _spread(batch, extras)
    infos = [episode._infos for episode in episodes]
    table["infos"] |= _theirs(infos, table["infos"], batch.lengths + 1, "kept infos")
    for column, check, shift in (
        (table["observations"], checker.check, 0),
        (table["rewards"], lambda rewards: check_finite(rewards, "reward"), 1),
    ):
        try:
            check(column)
        except InvalidValue as invalid:
            seed = batch.seeds[np.searchsorted(batch.final_rows, invalid.row)]
            raise ContractError(
                f"In {env}, at step {batch.elapsed[invalid.row] + shift} of the episode with seed "
                f"{seed}, {invalid}. Fix the env, or collect_episode if it changes that."
            ) from None


def _theirs(tracks: list[dict[str, LookbackBuffer]], ours: Tree, sizes: Array, name: str) -> Tree:
    """Columns for the keys that only the episodes have, with zeros for those that lack one."""
    try:
        parts = [{k: x.array() for k, x in own.items() if k not in ours} for own in tracks]
        return trees.concatenate(parts, sizes.tolist())
    except (ValueError, TypeError, KeyError):
        raise ContractError(
            f"collect_episode recorded {name} that change shape. Give each key one shape."
        ) from None


def _spread(batch: Batch, values: Tree) -> Tree:
    """From a row for each step to the table's rows."""
    column = trees.zeros_like(values, batch.steps + len(batch))
    trees.put(column, batch.step_rows, values)
    return column


def _check_observations(episode: Episode, checker: SpaceChecker, env: str, seed: int) -> None:
    row = checker.zeros(1)
    for step in range(len(episode) + 1):
        try:
            checker.write(row, 0, episode._observations.as_given(episode.lookback + step))
        except InvalidValue as error:
            raise ContractError(
                f"In {env}, at step {step} of the episode with seed {seed}, the recorded {error}. "
                f"If the env gave that, fix the env. {_PLAIN_LOOP}"
            ) from None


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
        f"collect_episode recorded observations or actions that change shape. {_PLAIN_LOOP}"
    )
