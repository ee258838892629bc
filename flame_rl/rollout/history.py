"""What a policy remembers of the episodes that it is playing."""

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.recorder import Table


class History:
    """A Source with a row for each live episode. All rows act at every step."""

    def __init__(self, rows: int, depth: int, no_action: Tree, state_size: int) -> None:
        self.depth = depth
        self.elapsed = np.zeros(rows, np.int64)
        self.steps: list[Table] = []
        """The last `depth` steps. A row's entries from before its episode began mean nothing."""
        self.memory = np.zeros((rows, state_size), np.float32)
        """The recurrent state, which means nothing at an episode's start."""
        self.now: Table = {}
        self._blank = {"actions": no_action, "rewards": np.zeros(1)}

    def push(self, step: Table) -> None:
        self.elapsed += 1
        if self.depth:
            self.steps = [*self.steps, step][-self.depth :]

    def reward(self, rewards: Array) -> None:
        """Tells of the env's rewards for the last step, which the learner may be told otherwise."""
        if self.steps:
            self.steps[-1]["extras"]["env_reward"] = rewards

    def restart(self, rows: Array | list[int]) -> None:
        self.elapsed[rows] = 0

    def keep(self, rows: Array) -> None:
        self.elapsed, self.memory = self.elapsed[rows], self.memory[rows]
        self.steps = [trees.take(step, rows) for step in self.steps]

    def read(self, column: str, back: int) -> Tree:
        if not back:
            return self.now[column]
        if self.elapsed.min() >= back:
            return _column(self.steps[-back], column)
        if column in self.now:
            values = self.now[column]
        else:
            values = trees.zeros_like(self._blank[column], len(self.elapsed))
        for distance, step in enumerate(reversed(self.steps[-back:]), 1):
            older = _column(step, column)
            if column == "infos":  # Either may lack a key.
                zeros = trees.zeros_like(older | values, len(self.elapsed))
                older, values = zeros | older, zeros | values
            values = trees.where(self.elapsed >= distance, older, values)
        return values


def _column(step: Table, column: str) -> Tree:
    return step["extras"]["env_reward"] if column == "rewards" else step[column]
