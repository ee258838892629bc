"""One policy's part in a group's games: it acts for all of its waiting agents in one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.boundary import Boundary, keep_infos
from flame_rl.envs.games import Ending, View
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.recorder import Recorder, Table
from flame_rl.rollout.blueprint import Blueprint
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import Rng
from flame_rl.rollout.history import History


@dataclass(slots=True)
class Seat:
    """One agent's episode, from its first action on."""

    side: "Side"
    slot: int
    agent: str
    piece: int
    rewards: Array
    """A view of its last step's reward, to which all that it earns until its next one is added."""
    elapsed: int = 0
    memory: Array | None = None
    steps: list[Table] = field(default_factory=list)
    """A row for each of its last few steps, where connectors look back."""
    is_open: bool = True


class Side:
    def __init__(
        self, blueprint: Blueprint, decider: Decider, info_keys: Sequence[str], rng: Rng
    ) -> None:
        self._decider, self._rng = decider, rng
        self._observations = Boundary(blueprint.observation_space, "observation")
        self._actions = Boundary(blueprint.action_space, "action")
        keys = (*info_keys, *blueprint.info_keys, *decider.preprocessor.info_keys)
        self._info_keys = tuple(dict.fromkeys(keys))
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._recorder = Recorder()
        self._agents: list[int] = []
        self._kept: list[int] = []

    def seat(self, slot: int, agent: str, number: int, seed: int, kept: bool) -> Seat:
        """`number` is the agent's place among the env's. Only a kept episode is sent back."""
        piece = int(self._recorder.open([seed])[0])
        self._agents.append(number)
        self._kept += [piece] * kept
        return Seat(self, slot, agent, piece, np.zeros(1))

    def act(self, seats: Sequence[Seat], views: Sequence[View]) -> list[Any]:
        observations, infos = self._read(views)
        history = self._history(seats, observations)
        step = self._decider.act(history, observations, infos, self._rng)
        rewards = step["rewards"] = np.zeros(len(seats))
        history.reward(rewards)
        for row, seat in enumerate(seats):
            if not seat.elapsed:  # What it earned before its first turn.
                rewards[row] = seat.rewards[0]
            seat.elapsed += 1
            seat.rewards, seat.memory = rewards[row : row + 1], history.memory[row]
            if history.depth:
                seat.steps = [*seat.steps, trees.take(step, slice(row, row + 1))][-history.depth :]
        self._recorder.add(np.array([seat.piece for seat in seats]), step)
        return self._actions.split(step["actions"])

    def close(self, seats: Sequence[Seat], endings: Sequence[Ending]) -> None:
        _, views, terminated, truncated = zip(*endings, strict=True)
        pieces = np.array([seat.piece for seat in seats])
        self._recorder.close(pieces, *self._read(views), np.array(terminated), np.array(truncated))

    def finish(self) -> Batch | None:
        if not self._kept:
            return None
        batch = self._recorder.finish()
        batch.table["extras"]["agent"] = np.repeat(self._agents, batch.lengths + 1)
        return batch if len(self._kept) == len(batch) else batch.select(np.array(self._kept))

    def _read(self, views: Sequence[View]) -> tuple[Tree, dict[str, Array]]:
        observations = self._observations.zeros(len(views))
        for row, (observation, _) in enumerate(views):
            self._observations.write(observations, row, observation)
        self._observations.check(observations)
        infos = keep_infos([info for _, info in views], self._info_keys, self._info_shapes)
        return observations, infos

    def _history(self, seats: Sequence[Seat], observations: Tree) -> History:
        """Agents act at different times, so their pasts are gathered for each call."""
        history = self._decider.history(len(seats))
        history.elapsed[:] = [seat.elapsed for seat in seats]
        for row, seat in enumerate(seats if history.memory.size else ()):
            history.memory[row] = 0 if seat.memory is None else seat.memory
        if history.depth:
            blank = {"observations": trees.take(observations, slice(1)), "infos": {}}
            blank |= {"actions": self._actions.zeros(1), "extras": {"env_reward": np.zeros(1)}}
            pasts = [[blank] * (history.depth - len(seat.steps)) + seat.steps for seat in seats]
            ones = [1] * len(seats)
            history.steps = [trees.concatenate(rows, ones) for rows in zip(*pasts, strict=True)]
        return history
