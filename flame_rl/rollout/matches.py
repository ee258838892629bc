"""Plays whole episodes of many agents, with one call for each policy at each step."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.envs.boundary import Misfit, as_reward
from flame_rl.envs.games import Ending, Game
from flame_rl.errors import ContractError
from flame_rl.rollout.orders import Order, Result
from flame_rl.rollout.sides import Seat, Side
from flame_rl.seeding import EpisodeSeeds


@dataclass
class _Match:
    game: Game
    episode: int
    seed: int
    steps: int = 0
    seats: dict[str, Seat] = field(default_factory=dict)
    """Each agent's latest, which takes late rewards even once it has ended."""
    early: dict[str, float] = field(default_factory=dict)
    """Rewards of agents that have yet to act."""
    scores: dict[str, float] = field(default_factory=dict)


class Matches:
    """One call. A slot takes the next of the order's episodes as it comes free."""

    def __init__(
        self, name: str, games: Sequence[Game], sides: Mapping[str, Side], order: Order
    ) -> None:
        self._name, self._games, self._sides, self._order = name, games, sides, order
        self._seeds = EpisodeSeeds(order.seed, order.purpose, order.episodes)
        self._numbers = {agent: number for number, agent in enumerate(games[0].ids)}
        self._live: dict[int, _Match] = {}
        self._ended: dict[Side, list[tuple[Seat, Ending]]] = defaultdict(list)
        self._scores = np.full((len(order.episodes), len(self._numbers)), np.nan)
        self._lengths = np.zeros(len(order.episodes), np.int64)

    def play(self) -> Result:
        for slot in range(self._order.slots):
            self._start(slot)
        while self._live:
            actions = self._decide()
            games = [match.game for match in self._live.values()]
            games[0].work_ahead(games, list(actions.values()))
            over = [slot for slot in self._live if self._advance(slot, actions[slot])]
            for side, ended in self._ended.items():
                self._ask(side.close, *zip(*ended, strict=True))
            self._ended.clear()
            for slot in over:
                self._start(slot)
        counted = [[a in lineup.kept for a in self._numbers] for lineup in self._order.lineups]
        counted &= ~np.isnan(self._scores)
        returns = np.where(counted, self._scores, 0).sum(axis=1) / counted.sum(axis=1).clip(min=1)
        returns[~counted.any(axis=1)] = np.nan
        steps, never = int(self._lengths.sum()), np.zeros(len(returns), bool)
        result = Result(None, None, steps, returns, self._lengths, never)
        result.scores = dict(zip(self._numbers, self._scores.T, strict=True))
        if not self._order.returns_only:
            batches = {name: side.finish() for name, side in self._sides.items()}
            result.batches = {name: batch for name, batch in batches.items() if batch is not None}
        return result

    def _start(self, slot: int) -> None:
        episode = self._seeds.taken
        if not (seeds := self._seeds.take(1)):
            self._live.pop(slot, None)
            return
        match = self._live[slot] = _Match(self._games[slot], episode, seeds[0])
        try:
            match.game.reset(match.seed)
            if not match.game.env.agents:
                raise Misfit("env.agents is empty")
        except Exception as error:
            raise self._locate(error, match) from error.__cause__

    def _decide(self) -> dict[int, dict[str, Any]]:
        waiting: dict[Side, list[Any]] = defaultdict(list)
        for slot, match in self._live.items():
            for agent, view in match.game.waiting.items():
                seat = match.seats.get(agent)
                if not (seat and seat.is_open):
                    seat = self._seat(slot, match, agent)
                waiting[seat.side].append((seat, view))
        actions: dict[int, dict[str, Any]] = {slot: {} for slot in self._live}
        for side, pairs in waiting.items():
            seats, views = zip(*pairs, strict=True)
            for seat, action in zip(seats, self._ask(side.act, seats, views), strict=True):
                actions[seat.slot][seat.agent] = action
        return actions

    def _seat(self, slot: int, match: _Match, agent: str) -> Seat:
        lineup = self._order.lineups[match.episode]
        side, number = self._sides[lineup.policies[agent]], self._numbers[agent]
        seat = match.seats[agent] = side.seat(slot, agent, number, match.seed, agent in lineup.kept)
        seat.rewards += match.early.pop(agent, 0.0)
        match.scores.setdefault(agent, 0.0)
        return seat

    def _advance(self, slot: int, actions: dict[str, Any]) -> bool:
        """Takes one step, and says whether the game is over."""
        match = self._live[slot]
        game, match.steps = match.game, match.steps + 1
        try:
            for agent, reward in game.step(actions).items():
                self._pay(match, game.name_of(agent), reward)
            for ending in game.endings:
                self._close(match, ending)
            if game.env.agents and match.steps < self._order.cap:
                return False
            for agent, seat in match.seats.items():
                if seat.is_open and not game.env.agents:
                    raise Misfit(f"{agent} left env.agents without being terminated or truncated")
                if seat.is_open:
                    self._close(match, Ending(agent, game.view(agent), False, True))
        except Exception as error:
            raise self._locate(error, match) from error.__cause__
        self._lengths[match.episode] = match.steps
        for agent, score in match.scores.items():
            self._scores[match.episode, self._numbers[agent]] = score
        return True

    def _pay(self, match: _Match, agent: str, reward: Any) -> None:
        reward = reward if isinstance(reward, float | int) else as_reward(reward)
        if not reward:
            return
        if not math.isfinite(reward):
            raise Misfit(f"the reward of {agent} is {'NaN' if math.isnan(reward) else 'infinite'}")
        match.scores[agent] = match.scores.get(agent, 0.0) + reward
        if seat := match.seats.get(agent):
            seat.rewards[0] += reward
        else:
            match.early[agent] = match.early.get(agent, 0.0) + reward

    def _close(self, match: _Match, ending: Ending) -> None:
        match.scores.setdefault(ending.agent, 0.0)
        if (seat := match.seats.get(ending.agent)) and seat.is_open:
            seat.is_open = False
            self._ended[seat.side].append((seat, ending))

    def _ask(self, method: Callable[..., Any], seats: Sequence[Seat], values: Any) -> Any:
        try:
            return method(seats, values)
        except Misfit as misfit:
            seat = seats[misfit.row]
            raise self._locate(
                Misfit(f"for {seat.agent}, {misfit}"), self._live[seat.slot]
            ) from None

    def _locate(self, error: Exception, match: _Match) -> Exception:
        when = f"step {match.steps}" if match.steps else "the reset"
        where = f"In {self._name}, at {when} of the episode with seed {match.seed}"
        if isinstance(error, Misfit):
            return ContractError(f"{where}: {error}. Mend the env, or correct it with a wrapper.")
        error.add_note(f"{where}.")
        return error
