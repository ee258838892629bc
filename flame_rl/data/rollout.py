"""Fixed-length rollouts as `[T, N]` arrays: T steps of each of a group's N envs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from flame_rl.data.batch import Batch, Table
from flame_rl.data.episode import Episode
from flame_rl.spaces import Array, Tree, trees


class Pieces(NamedTuple):
    """The pieces of episodes in a Rollout, in the order of their opening."""

    slots: Array
    firsts: Array
    """The step of the rollout at which each begins."""
    lengths: Array
    starts: Array
    """How many steps of its episode came before it."""
    seeds: Array
    terminated: Array
    truncated: Array


class Rows(NamedTuple):
    """Some observations, and how many steps of its episode came before each."""

    table: Table
    elapsed: Array


@dataclass(eq=False)
class Rollout:
    """One group's steps of an iteration. A step that no piece covers, as a failed one, is void.

    Like a Batch, it has a flat `table`, whose `step_rows` go episode after episode.
    """

    steps_by_time: Table
    """The columns of a Batch, each [T, N, ...]."""
    pieces: Pieces
    finals: Table
    """The "observations" and "infos" that each piece ends in."""
    earlier: list[Table]
    """The steps just before the first, each [N, ...], for connectors that look back."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps_by_time["rewards"].shape  # type: ignore[no-any-return]

    @property
    def steps(self) -> int:
        return int(self.pieces.lengths.sum())

    @functools.cached_property
    def table(self) -> Table:
        """A view, with a row for each of the T * N steps."""
        rows = self.shape[0] * self.shape[1]
        return trees.tree_map(lambda x: x.reshape(rows, *x.shape[2:]), self.steps_by_time)  # type: ignore[no-any-return]

    @functools.cached_property
    def step_rows(self) -> Array:
        pieces, envs = self.pieces, self.shape[1]
        return trees.ranges(pieces.firsts * envs + pieces.slots, pieces.lengths, envs)

    @functools.cached_property
    def elapsed(self) -> Array:
        """For each row, how many steps of its episode came before it."""
        elapsed = np.zeros(len(self.table["rewards"]), np.int64)
        elapsed[self.step_rows] = trees.ranges(self.pieces.starts, self.pieces.lengths)
        return elapsed

    def returns(self) -> Array:
        """The sum of each piece's own rewards."""
        return trees.sums(self.table["rewards"][self.step_rows], self.pieces.lengths)

    def nonempty(self) -> "Rollout":
        """Without the pieces of no steps, as an env leaves that fails at its first."""
        pieces, finals = trees.take((self.pieces, self.finals), self.pieces.lengths > 0)
        return Rollout(self.steps_by_time, Pieces(*pieces), finals, self.earlier)

    def advantages(self, values: Array, final_values: Array, gamma: float, lam: float) -> Array:
        """What `losses.gae` gives, bit for bit, by a scan over all envs at once."""
        pieces, (horizon, envs) = self.pieces, self.shape
        padded = np.zeros((horizon + 1, envs))
        padded.reshape(-1)[self.step_rows] = values
        lasts = pieces.firsts + pieces.lengths - 1, pieces.slots
        errors = gamma * padded[1:]
        errors[lasts] = gamma * np.where(pieces.terminated, 0.0, final_values).astype(np.float64)
        errors += self.steps_by_time["rewards"]
        errors -= padded[:-1]
        decays = np.full(self.shape, gamma * lam)
        decays[lasts] = 0.0
        for step in reversed(range(horizon - 1)):
            errors[step] += decays[step] * errors[step + 1]
        return errors.take(self.step_rows)

    def to_batch(self) -> Batch:
        """A copy, sorted into episodes."""
        pieces, (horizon, envs), depth = self.pieces, self.shape, len(self.earlier)
        sizes = [envs] * depth + [horizon * envs, len(pieces.slots)]
        table = trees.concatenate([*self.earlier, self.table, self.finals], sizes)
        lookbacks = np.minimum(pieces.starts, depth)
        counts = lookbacks + pieces.lengths + 1
        rows = trees.ranges((depth + pieces.firsts - lookbacks) * envs + pieces.slots, counts, envs)
        rows[np.cumsum(counts) - 1] = (depth + horizon) * envs + np.arange(len(counts))
        return Batch(trees.take(table, rows), lookbacks, *pieces[2:])


class Rollouts(Sequence[Episode]):
    """Every group's Rollout of an iteration. It becomes a Batch only once an episode is read.

    Attributes:
        parts: The Rollouts, or from then on that Batch, since episodes may be written to.
    """

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        self.parts: Sequence[Rollout | Batch] = rollouts
        pieces = Pieces(*trees.concatenate([rollout.pieces for rollout in rollouts]))
        self.lengths, self.starts = pieces.lengths, pieces.starts
        self.terminated, self.truncated = pieces.terminated, pieces.truncated
        self.steps = int(pieces.lengths.sum())

    def to_batch(self) -> Batch:
        batch = Batch.join([part.to_batch() for part in self.parts])
        self.parts = [batch]
        return batch

    def advantages(self, values: Array, final_values: Array, gamma: float, lam: float) -> Array:
        """While its parts are Rollouts."""
        found, step, piece = [], 0, 0
        for part in cast(Sequence[Rollout], self.parts):
            steps, pieces = part.steps, len(part.pieces.slots)
            given = values[step : step + steps], final_values[piece : piece + pieces]
            found.append(part.advantages(*given, gamma, lam))
            step, piece = step + steps, piece + pieces
        return np.concatenate(found)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        return self.to_batch()[index]


def join(parts: Sequence[Any]) -> Batch | Rollouts:
    """The steps of several groups, which are all Batches or all Rollouts."""
    return Rollouts(parts) if isinstance(parts[0], Rollout) else type(parts[0]).join(parts)


class RolloutBuilder:
    """Writes a Rollout a step at a time, into arrays that it allocates once."""

    def __init__(self, horizon: int, envs: int, earlier: list[Table]) -> None:
        self._horizon, self._envs, self._earlier = horizon, envs, earlier
        self._step = self._opened = 0
        self._columns: Table = {}
        self._infos: list[dict[str, Array]] = []
        self._openings: list[tuple[int, Array, Array]] = []
        self._closings: list[tuple[int, tuple[Any, ...]]] = []
        self._voids: list[Array] = []

    def open(self, seeds: Array, slots: Array) -> Array:
        """Starts a piece in each slot, and returns their numbers."""
        self._openings.append((self._step, slots, seeds))
        self._opened += len(slots)
        return np.arange(self._opened - len(slots), self._opened)

    def add(self, step: Table) -> None:
        values = (step["observations"], step["actions"], step["rewards"], step["extras"])
        if not self._step:
            shaped = dict(
                zip(("observations", "actions", "rewards", "extras"), values, strict=True)
            )
            self._columns = trees.tree_map(self._allocate, shaped)
            self._leaves = trees.leaves(self._columns)
        for column, value in zip(self._leaves, trees.leaves(values), strict=True):
            column[self._step] = value
        self._infos.append(step["infos"])
        self._step += 1

    def void_last_step(self, pieces: Array) -> None:
        self._voids.append(pieces)

    def close(self, *closing: Any) -> None:
        """Takes pieces, and their final observations, infos, `terminated` and `truncated`."""
        self._closings.append((self._step, closing))

    def finish(self, starts: Array) -> Rollout:
        """All pieces must have been closed. `starts` is for the first ones, which were resumed."""
        times, slots, seeds = zip(*self._openings, strict=True)
        firsts = np.repeat(times, list(map(len, slots)))
        times, closings = zip(*self._closings, strict=True)
        counts = [len(closing[0]) for closing in closings]
        numbers, *endings = trees.concatenate(closings, counts)
        ends, observations, infos, terminated, truncated = trees.take(
            (np.repeat(times, counts), *endings), np.argsort(numbers)
        )
        for pieces in self._voids:
            ends[pieces] -= 1
        starts = np.pad(starts, (0, self._opened - len(starts)))
        places = np.concatenate(slots), firsts, ends - firsts, starts, np.concatenate(seeds)
        # Joined, so that a key that only some infos have is in all.
        steps = self._horizon * self._envs
        infos = trees.concatenate([*self._infos, infos], [self._envs] * self._step + [len(ends)])
        self._columns["infos"] = {
            key: x[:steps].reshape(self._horizon, self._envs, *x.shape[1:])
            for key, x in infos.items()
        }
        finals = {"observations": observations, "infos": trees.take(infos, slice(steps, None))}
        return Rollout(self._columns, Pieces(*places, terminated, truncated), finals, self._earlier)

    def _allocate(self, example: Array) -> Array:
        return np.empty((self._horizon, *example.shape), example.dtype)


class TableReader:
    """Some rows of a table, as a StepReader for connectors. Only a Batch can be read back in."""

    def __init__(self, source: Batch | Rollout | Rows, rows: Any) -> None:
        self._source, self._rows = source, rows

    @functools.cached_property
    def elapsed(self) -> Array:
        return self._source.elapsed[self._rows]  # type: ignore[no-any-return]

    def read(self, column: str, back: int) -> Tree:
        table = self._source.table
        rows = self._rows - np.minimum(self.elapsed, back) if back else self._rows
        # Rewards are read as the policy saw them, whatever was done to them since.
        values = table["extras"]["env_reward"] if column == "rewards" else table[column]
        return trees.take_rows(values, rows)

    def extra(self, name: str) -> Tree:
        return trees.take_rows(self._source.table["extras"][name], self._rows)


def step_reader(part: Batch | Rollout, lookback: int) -> TableReader:
    """All its steps, for connectors that read up to `lookback` earlier ones."""
    source = part.to_batch() if lookback else part
    return TableReader(source, source.step_rows)


def final_reader(part: Batch | Rollout) -> TableReader:
    if isinstance(part, Batch):
        return TableReader(part, part.final_rows)
    elapsed = part.pieces.starts + part.pieces.lengths
    return TableReader(Rows(part.finals, elapsed), np.arange(len(elapsed)))
