"""A league for games of two, after AlphaStar's (Vinyals et al., 2019).

Main agents play themselves and every snapshot. Main exploiters play the main agents as they are
now, and league exploiters play every snapshot. Each leaves snapshots of itself as it goes.
Opponents are drawn by prioritized fictitious self-play: the harder, the more often.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import setting
from flame_rl.errors import InputError
from flame_rl.multiagent.mapping import agents_differ
from flame_rl.multiagent.pool import PolicyPool
from flame_rl.multiagent.ratings import PayoffTable, share_kept
from flame_rl.rollout.request import Matchup
from flame_rl.spaces import Array

_LEAST_WEIGHT = 0.02
"""So that a beaten opponent is not forgotten."""
_OUTMATCHED = 0.2
_RESTART_PROBABILITY = 0.25


@dataclass(frozen=True, kw_only=True)
class LeagueSettings:
    """The keys of the setting `league`."""

    main_agents: int = setting(1, "Policies that the league is for.", 1, 100)
    main_exploiters: int = setting(1, "Policies that seek the main agents' faults.", 0, 100)
    league_exploiters: int = setting(1, "Policies that seek the whole league's.", 0, 100)
    exploiter_share: float = setting(0.25, "An exploiter's episodes, for each of a main's.", 0.01)
    self_play: float = setting(0.35, "The share of a main agent's games against mains.", 0, 1)
    win_rate: float = setting(0.7, "A player that wins this share is snapshotted.", 0, 1)
    games: int = setting(500, "Recent games that the share is taken over.", 1)
    patience: int = setting(50, "Iterations after which it is snapshotted anyway.", 1)
    opponents: int = setting(4, "Drawn for each player in each iteration.", 1, 1000)


class League:
    """The matchmaker of a league. It draws opponents, keeps the payoffs, and takes snapshots."""

    def __init__(self, settings: LeagueSettings, pool: PolicyPool) -> None:
        if len(pool.agents) != 2:
            raise InputError(
                f"A league needs a game of two agents, and this env has {len(pool.agents)}. "
                "Use mapping= and run.add_policy to make one of your own."
            )
        if problem := agents_differ(*pool.agents.values()):
            raise InputError(
                f"In a league any policy plays either side, but the agents differ: {problem}. "
                "Give each a policy of its own, without league."
            )
        self._settings, self._pool = settings, pool
        self.roles = {
            f"{role}_{number}" if count > 1 else role: role
            for role, count in (
                ("main", settings.main_agents),
                ("main_exploiter", settings.main_exploiters),
                ("league_exploiter", settings.league_exploiters),
            )
            for number in range(1, count + 1)
        }
        self._mains = [name for name, role in self.roles.items() if role == "main"]
        self.payoffs = PayoffTable()
        self._records = {name: [0.0, 0.0, 0] for name in self.roles}
        """Each player's recent wins and games, and the iteration of its last snapshot."""

    def start(self) -> None:
        for name in self._mains:
            self._pool.add(f"{name}@0", name, None)

    def matchups(self, count: int, players: Sequence[str]) -> list[Matchup]:
        """A player's games against one opponent lie together, so that they are batched together."""
        settings, (first, second) = self._settings, self._pool.agents
        self.payoffs.register(list(self._pool.members))
        pairs = [
            (name, self._opponent(name)) for name in players for _ in range(settings.opponents)
        ]
        shares = np.cumsum([1 if p in self._mains else settings.exploiter_share for p, _ in pairs])
        # From a random offset, so that every pair gets its share even of very few episodes.
        places = (np.arange(count) + np.random.random()) / count * shares[-1]
        sides, matchups = itertools.cycle(np.random.permutation(2)), []
        for place in shares.searchsorted(places):
            name, other = pairs[min(place, len(pairs) - 1)]
            ours, theirs = (second, first) if next(sides) else (first, second)
            kept = (ours, theirs) if name == other else (ours,)
            matchups.append(Matchup({ours: name, theirs: other}, kept))
        return matchups

    def evaluation_matchups(self, count: int) -> list[Matchup]:
        """For evaluation: the first main agent, on each side in turn, against its first self."""
        main, agents = self._mains[0], list(self._pool.agents)
        other = f"{main}@0" if f"{main}@0" in self._pool.members else main
        sides = (agents[::-1] if episode % 2 else agents for episode in range(count))
        return [Matchup({ours: main, theirs: other}, (ours,)) for ours, theirs in sides]

    def advance(
        self, matchups: Sequence[Matchup], scores: dict[str, Array], cut: Array, iteration: int
    ) -> dict[str, Any]:
        """Takes each agent's returns in an iteration, and makes the snapshots that are due."""
        self.payoffs.register(list(self._pool.members))
        results: dict[tuple[str, str], list[float]] = defaultdict(list)
        returns = {agent: np.nan_to_num(values).tolist() for agent, values in scores.items()}
        for episode in np.flatnonzero(~cut).tolist():  # A failed env decides no game.
            (ours, name), (theirs, other) = matchups[episode].policies.items()
            own, rival = returns[ours][episode], returns[theirs][episode]
            if other not in self._pool.members:  # With `overlap`, it may have been removed since.
                continue
            results[name, other].append(0.5 if own == rival else float(own > rival))
        for (name, other), outcomes in results.items():
            self.payoffs.record(name, other, sum(outcomes), len(outcomes))
            if self._counts_for_snapshot(name, other):
                record = self._records[name]
                kept = share_kept(record[1], len(outcomes), self._settings.games)
                record[:2] = kept * record[0] + sum(outcomes), kept * record[1] + len(outcomes)
        metrics: dict[str, Any] = {}
        for name, (wins, games, since) in self._records.items():
            metrics[f"{name}/win_rate"] = wins / games if games else None
            is_strong = (
                games + 0.5 > self._settings.games and wins >= self._settings.win_rate * games
            )
            if games and (is_strong or iteration - since >= self._settings.patience):
                self._snapshot(name, iteration)
        return metrics | {"policies": len(self._pool.members)}

    def state_dict(self) -> dict[str, Any]:
        return {"payoffs": self.payoffs.state_dict(), "forms": self._records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.payoffs.load_state_dict(state["payoffs"])
        self._records = state["forms"]

    def _opponent(self, name: str) -> str:
        role, main = self.roles[name], self._mains[np.random.randint(len(self._mains))]
        frozen = [other for other in self._pool.members if other not in self.roles]
        if not frozen or (role == "main" and np.random.random() < self._settings.self_play):
            return main
        if role != "main_exploiter":
            return _draw(frozen, (1 - self.payoffs.win_probs(name, frozen)) ** 2)
        earlier = self._snapshots_of([main])
        is_outmatched = self.payoffs.win_probs(name, [main])[0] < _OUTMATCHED
        if not (earlier and is_outmatched and np.random.random() < 0.5):
            return main
        probs = self.payoffs.win_probs(name, earlier)  # It works up through its equals.
        return _draw(earlier, probs * (1 - probs))

    def _counts_for_snapshot(self, name: str, other: str) -> bool:
        return (other in self._mains) == (self.roles[name] == "main_exploiter")

    def _snapshot(self, name: str, iteration: int) -> None:
        pool, role = self._pool, self.roles[name]
        pool.add(f"{name}@{iteration}", name, None)
        self.payoffs.register(list(pool.members), {f"{name}@{iteration}": name})
        self._records[name] = [0.0, 0.0, iteration]
        earlier, learning = self._snapshots_of(self._mains), pool[name].learning
        if role == "main" or not (earlier and learning):
            return
        if role == "main_exploiter" or np.random.random() < _RESTART_PROBABILITY:
            # AlphaStar's go back to a policy learned from people. An earlier main stands in.
            source = earlier[np.random.randint(len(earlier))]
            learning.begin("start_from", pool[source].policy_file(), Path(source))()
            self.payoffs.forget(name)

    def _snapshots_of(self, players: Sequence[str]) -> list[str]:
        members = self._pool.members.items()
        return [name for name, m in members if name.rpartition("@")[0] in players and m.is_ours]


def _draw(names: list[str], weights: Array) -> str:
    weights = weights + _LEAST_WEIGHT
    return names[np.random.choice(len(names), p=weights / weights.sum())]
