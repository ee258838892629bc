"""The built-in collector: a group's envs, stepped together, with one policy call a step."""

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.boundary import Misfit
from flame_rl.envs.engine import Engine
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.recorder import Recorder
from flame_rl.errors import ContractError
from flame_rl.rollout import recovery
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import Rng
from flame_rl.rollout.orders import Cursor, Order, Result
from flame_rl.seeding import EpisodeSeeds


class Lockstep:
    """One call. Its arrays have a row for each slot that is still being stepped."""

    def __init__(self, engine: Engine, decider: Decider, order: Order, rng: Rng) -> None:
        self._engine, self._decider, self._order, self._rng = engine, decider, order, rng
        self._seeds = EpisodeSeeds(order.seed, order.purpose, order.episodes)
        engine.upcoming = self._seeds.peek
        self._recorder = Recorder()
        self._slots = np.arange(order.slots)
        self._pieces = np.zeros(order.slots, np.int64)
        self._observations = engine.observations.zeros(order.slots)
        self._infos: dict[str, Array] = {}
        self._history = decider.history(order.slots)
        self._actions: list[Tree] = []

    def play_episodes(self) -> Result:
        """Plays every episode of the order to its end. A slot takes the next as it comes free."""
        self._start(self._slots)
        while len(self._slots):
            self._start(self._step())
        batch = self._recorder.finish()
        cut = ~(batch.terminated | batch.truncated)
        return Result(batch, None, batch.steps, batch.returns(), batch.lengths, cut)

    def play_fragment(self, cursor: Cursor | None) -> Result:
        """Takes `horizon` steps in every slot. The engine must be where the cursor says."""
        idle, earlier = self._resume(cursor) if cursor else (self._slots, np.zeros(0))
        for _ in range(self._order.horizon):
            self._start(idle)  # Not sooner: a reset belongs to the call that goes on from it.
            idle = self._step()
        is_open = np.ones(len(self._slots), bool)
        is_open[idle] = False
        never = np.zeros(len(self._slots), bool)
        self._close(np.flatnonzero(is_open), never, never)
        batch = self._recorder.finish()
        returns = batch.returns()
        returns[: len(earlier)] += earlier
        cursor = {
            "started": self._seeds.taken,
            "open": is_open,
            "returns": returns[self._pieces],
            "elapsed": self._history.elapsed,
            "history": self._history.steps,
            "memory": self._history.memory,
            "observations": self._observations,
            "infos": self._infos,
            **recovery.record(self._engine, batch, self._pieces, is_open, cursor, self._order),
        }
        ended = np.ones(len(batch), bool)
        ended[self._pieces[is_open]] = False
        lengths, cut = batch.starts + batch.lengths, ~(batch.terminated | batch.truncated)
        result = Result(batch, cursor, batch.steps, returns[ended], lengths[ended], cut[ended])
        result.actions = trees.tree_map(lambda *x: np.array(x).swapaxes(0, 1), *self._actions)
        return result

    def _resume(self, cursor: Cursor) -> tuple[Array, Array]:
        """Returns the rows that need a new episode, and the others' returns so far."""
        history, rows = self._history, np.flatnonzero(cursor["open"])
        self._seeds.taken = cursor["started"]
        self._observations, self._infos = cursor["observations"], cursor["infos"]
        history.elapsed, history.steps = cursor["elapsed"], cursor["history"]
        history.memory = cursor.get("memory", history.memory)  # Format 1 has none.
        self._pieces[rows] = self._recorder.open(cursor["seeds"][rows].tolist())
        starts = history.elapsed[rows]
        self._recorder.resume(self._pieces[rows], starts, np.minimum(starts, history.depth))
        for index, step in enumerate(history.steps):
            within = rows[starts >= len(history.steps) - index]
            self._recorder.add(self._pieces[within], trees.take(step, within))
        return np.flatnonzero(~cursor["open"]), cursor["returns"][rows]

    def _start(self, rows: Array) -> None:
        """Starts episodes in these rows, and drops the rows for which none is left."""
        if not len(rows):
            return
        seeds = self._seeds.take(len(rows))
        rows, spare = rows[: len(seeds)], rows[len(seeds) :]
        if seeds:
            observations, infos = self._engine.reset(self._slots[rows], seeds)
            trees.put(self._observations, rows, observations)
            trees.put_infos(self._infos, len(self._slots), rows, infos)
            self._pieces = self._pieces.copy()  # The recorder holds the old one.
            self._pieces[rows] = self._recorder.open(seeds)
            self._history.restart(rows)
        if len(spare):
            kept = np.delete(np.arange(len(self._slots)), spare)
            self._history.keep(kept)
            self._slots, self._pieces, self._observations, self._infos = trees.take(
                (self._slots, self._pieces, self._observations, self._infos), kept
            )

    def _step(self) -> Array:
        """Returns the rows whose episodes have ended."""
        try:
            step = self._decider.act(self._history, self._observations, self._infos, self._rng)
        except Misfit as misfit:
            raise cannot_act(self._engine, self._slots[misfit.row], misfit) from None
        outcome = self._engine.step(self._slots, step["actions"])
        self._actions.append(step["actions"])
        step["rewards"] = outcome.rewards
        self._history.reward(outcome.rewards)
        self._observations, self._infos = outcome.observations, outcome.infos
        ended = outcome.terminated | outcome.truncated
        if failed := list(outcome.failed):  # Their episodes are cut before this step.
            ended[failed], outcome.truncated[failed] = True, False
            trees.put(self._observations, failed, trees.take(step["observations"], failed))
            trees.put_infos(self._infos, len(ended), failed, trees.take(step["infos"], failed))
            rest = np.delete(np.arange(len(ended)), failed)
            self._recorder.add(self._pieces[rest], trees.take(step, rest))
        else:
            self._recorder.add(self._pieces, step)
        if len(rows := ended.nonzero()[0]):
            self._close(rows, outcome.terminated, outcome.truncated)
        return rows

    def _close(self, rows: Array, terminated: Array, truncated: Array) -> None:
        everything = (self._pieces, self._observations, self._infos, terminated, truncated)
        self._recorder.close(*trees.take(everything, rows))


def cannot_act(engine: Engine, slot: int, misfit: Misfit) -> ContractError:
    return ContractError(f"In {engine.name}, at {engine.moment(slot, ahead=1)}, {misfit}.")
