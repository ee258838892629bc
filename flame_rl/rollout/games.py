"""Collects whole games of many agents, with one call of each policy at each step."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch, BatchBuilder, Table
from flame_rl.envs.games import Ending, View
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import ContractError, EnvFailure
from flame_rl.policy.batched import BatchedPolicy, StepHistory
from flame_rl.policy.distributions import Rng
from flame_rl.rollout.info_totals import InfoTotals
from flame_rl.rollout.request import RolloutRequest, RolloutResult
from flame_rl.seeding import EpisodeSeeds, isolated
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, as_reward
from flame_rl.spaces.infos import keep_infos


@dataclass(slots=True)
class AgentEpisode:
    """One agent's episode in progress, from its first action on."""

    batch: "PolicyBatch"
    slot: int
    agent: str
    piece: int
    reward: Array
    """A view of its last step's reward, to which all that it earns until its next step is added."""
    view: Any = None
    """The observation and info that it last acted on, or is about to."""
    elapsed: int = 0
    memory: Array | None = None
    steps: list[Table] = field(default_factory=list)
    """A row for each of its last few steps, where connectors look back."""
    is_open: bool = True
    is_kept: bool = False


class PolicyBatch:
    """Acts for the agents that one policy plays, and records their episodes."""

    def __init__(
        self,
        policy: BatchedPolicy,
        info_keys: Sequence[str],
        rng: Rng,
        deterministic: bool,
        info_totals: InfoTotals,
    ) -> None:
        self._info_totals = info_totals
        self._policy, spec = policy, policy.spec
        self._rng = None if deterministic and spec.network.head != "uniform" else rng
        self._observations = SpaceChecker(spec.observation_space, "observation")
        keys = (*info_keys, *spec.info_keys, *policy.preprocessor.info_keys)
        self._info_keys = tuple(dict.fromkeys(keys))
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._builder = BatchBuilder()
        self._agents: list[int] = []
        self.kept: list[int] = []
        """The pieces that are sent back."""

    def open(self, agent_number: int, seed: int, is_kept: bool) -> int:
        """Starts an agent's episode, and returns the number of its piece."""
        piece = int(self._builder.open([seed])[0])
        self._agents.append(agent_number)
        if is_kept:
            self.kept.append(piece)
        return piece

    def act(self, episodes: Sequence[AgentEpisode]) -> list[Any]:
        observations, infos = self._read([episode.view for episode in episodes])
        if self._info_totals.keys:
            has_stepped = np.array([x.is_kept and x.elapsed > 0 for x in episodes])
            self._info_totals.add(infos, has_stepped, np.zeros_like(has_stepped))
        history = self._history(episodes, observations)
        step = self._policy.act(history, observations, infos, self._rng)
        rewards = step["rewards"] = np.zeros(len(episodes))
        history.reward(rewards)
        for row, episode in enumerate(episodes):
            if not episode.elapsed:  # What it earned before its first turn.
                rewards[row] = episode.reward[0]
            episode.elapsed += 1
            episode.reward, episode.memory = rewards[row : row + 1], history.memory[row]
            if depth := history.depth:
                episode.steps = [*episode.steps, trees.take(step, slice(row, row + 1))][-depth:]
        self._builder.add(np.array([episode.piece for episode in episodes]), step)
        return self._policy.actions.split(step["actions"])

    def close(self, episodes: Sequence[AgentEpisode], endings: Sequence[Ending]) -> None:
        _, views, terminated, truncated = zip(*endings, strict=True)
        pieces = np.array([episode.piece for episode in episodes])
        observations, infos = self._read(views)
        self._builder.close(pieces, observations, infos, np.array(terminated), np.array(truncated))
        has_ended = np.logical_or(terminated, truncated) & [x.is_kept for x in episodes]
        self._info_totals.add(infos, has_ended, has_ended)

    def finish(self) -> Batch:
        batch = self._builder.finish()
        if (failed := ~(batch.terminated | batch.truncated)).any():
            batch = batch.without_last_step(failed)
        batch.table["extras"]["agent"] = np.repeat(self._agents, batch.lengths + 1)
        return batch if len(self.kept) == len(batch) else batch.select(np.array(self.kept))

    def _read(self, views: Sequence[View]) -> tuple[Tree, dict[str, Array]]:
        observations = self._observations.zeros(len(views))
        for row, (observation, _) in enumerate(views):
            self._observations.write(observations, row, observation)
        self._observations.check(observations)
        infos, actions = [info for _, info in views], self._policy.actions.tree
        mask_keys = self._policy.preprocessor.info_keys
        kept = keep_infos(infos, self._info_keys, self._info_shapes, actions, mask_keys)
        return observations, kept

    def _history(self, episodes: Sequence[AgentEpisode], observations: Tree) -> StepHistory:
        """Agents act at different times, so their pasts are gathered for each call."""
        history = self._policy.history(len(episodes))
        history.elapsed[:] = [episode.elapsed for episode in episodes]
        for row, episode in enumerate(episodes if history.memory.size else ()):
            history.memory[row] = 0 if episode.memory is None else episode.memory
        if history.depth:
            blank = {"observations": trees.take(observations, slice(1)), "infos": {}}
            blank["actions"] = self._policy.actions.zeros(1)
            blank["extras"] = {"env_reward": np.zeros(1)}
            pasts = [[blank] * (history.depth - len(e.steps)) + e.steps for e in episodes]
            ones = [1] * len(episodes)
            history.steps = [trees.concatenate(rows, ones) for rows in zip(*pasts, strict=True)]
        return history


@dataclass
class _LiveGame:
    """One slot's game in progress."""

    env: Any
    episode: int
    seed: int
    steps: int = 0
    waiting: dict[str, View] = field(default_factory=dict)
    agents: dict[str, AgentEpisode] = field(default_factory=dict)
    """Each agent's latest episode, which takes late rewards even once it has ended."""
    early_rewards: dict[str, float] = field(default_factory=dict)
    """Of agents that have yet to act."""
    returns: dict[str, float] = field(default_factory=dict)


class GameCollector:
    """Plays one request's games. A slot takes the next game as it comes free."""

    def __init__(
        self,
        spec: EnvSpec,
        group: EnvGroup,
        policies: Mapping[str, BatchedPolicy],
        request: RolloutRequest,
        rng: Rng,
    ) -> None:
        self._name, self._group, self._request = spec.name, group, request
        self._info_totals = InfoTotals(request.info_metrics)
        self._batches = {
            name: PolicyBatch(
                policy,
                (*spec.info_keys, *request.watched_keys),
                rng,
                request.deterministic,
                self._info_totals,
            )
            for name, policy in policies.items()
        }
        self._seeds = EpisodeSeeds(request.seed, request.purpose, request.episodes)
        self._numbers = {agent: n for n, agent in enumerate(group.envs[0].possible_agents)}
        self._live: dict[int, _LiveGame] = {}
        self._ended: dict[PolicyBatch, list[tuple[AgentEpisode, Ending]]] = defaultdict(list)
        self._returns = np.full((len(request.episodes), len(self._numbers)), np.nan)
        self._lengths = np.zeros(len(request.episodes), np.int64)
        self._cut = np.zeros(len(request.episodes), bool)

    def play(self) -> RolloutResult:
        for slot in range(self._request.slots):
            with isolated(0) if self._group.calls else contextlib.nullcontext():
                self._group.make_calls(slot)  # Only the first request here makes a call.
            self._start(slot)
        while self._live:
            actions = self._act()
            if self._group.is_batched:
                games = [game.env for game in self._live.values()]
                games[0].step_together(games, list(actions.values()))
            over = [slot for slot in self._live if self._step(self._live[slot], actions[slot])]
            for batch, ended in self._ended.items():
                self._located(batch.close, *zip(*ended, strict=True))
            self._ended.clear()
            for slot in over:
                self._start(slot)
        counted = [[a in matchup.kept for a in self._numbers] for matchup in self._request.matchups]
        counted &= ~np.isnan(self._returns)
        returns = np.where(counted, self._returns, 0).sum(axis=1) / counted.sum(axis=1).clip(min=1)
        returns[~counted.any(axis=1)] = np.nan
        result = RolloutResult({}, int(self._lengths.sum()), returns, self._lengths, self._cut)
        result.agent_returns = dict(zip(self._numbers, self._returns.T, strict=True))
        result.info_totals = self._info_totals.totals
        if not self._request.returns_only:
            result.batches = {name: b.finish() for name, b in self._batches.items() if b.kept}
        return result

    def _start(self, slot: int) -> None:
        episode = self._seeds.taken
        seeds = self._seeds.take(1).tolist()
        if not seeds:
            self._live.pop(slot, None)
            return
        game = self._live[slot] = _LiveGame(self._group.envs[slot], episode, seeds[0])
        try:
            rewards, game.waiting, _, is_over = game.env.reset(seed=game.seed)
            for agent, reward in rewards.items():
                self._pay(game, agent, reward)
            if is_over:
                raise InvalidValue("env.agents is empty")
        except Exception as error:
            raise self._locate(error, game) from error.__cause__

    def _act(self) -> dict[int, dict[str, Any]]:
        waiting: dict[PolicyBatch, list[AgentEpisode]] = defaultdict(list)
        for slot, game in self._live.items():
            for agent, view in game.waiting.items():
                episode = game.agents.get(agent)
                if not (episode and episode.is_open):
                    episode = self._open(slot, game, agent)
                episode.view = view
                waiting[episode.batch].append(episode)
        actions: dict[int, dict[str, Any]] = {slot: {} for slot in self._live}
        for batch, episodes in waiting.items():
            for episode, action in zip(episodes, self._located(batch.act, episodes), strict=True):
                actions[episode.slot][episode.agent] = action
        return actions

    def _open(self, slot: int, game: _LiveGame, agent: str) -> AgentEpisode:
        matchup = self._request.matchups[game.episode]
        batch = self._batches[matchup.policies[agent]]
        piece = batch.open(self._numbers[agent], game.seed, agent in matchup.kept)
        episode = game.agents[agent] = AgentEpisode(batch, slot, agent, piece, np.zeros(1))
        episode.is_kept = agent in matchup.kept
        episode.reward += game.early_rewards.pop(agent, 0.0)
        game.returns.setdefault(agent, 0.0)
        return episode

    def _step(self, game: _LiveGame, actions: dict[str, Any]) -> bool:
        """Takes one step, and says whether the game is over."""
        game.steps += 1
        try:
            rewards, game.waiting, endings, is_over = game.env.step(actions)
            for agent, reward in rewards.items():
                self._pay(game, agent, reward)
            for ending in endings:
                self._close(game, ending)
            if not is_over and game.steps < self._request.max_steps:
                return False
            for agent, reward in () if is_over else game.env.unreported_rewards().items():
                self._pay(game, agent, reward)
            for agent in (agent for agent, episode in game.agents.items() if episode.is_open):
                if is_over:
                    raise InvalidValue(
                        f"{agent} left env.agents without being terminated or truncated"
                    )
                self._close(game, Ending(agent, game.env.current_view(agent), False, True))
        except EnvFailure:  # Each agent's episode is cut before its last action.
            game.steps, self._cut[game.episode] = game.steps - 1, True
            for agent, episode in game.agents.items():
                self._close(game, Ending(agent, episode.view, False, False))
        except Exception as error:
            raise self._locate(error, game) from error.__cause__
        self._lengths[game.episode] = game.steps
        for agent, total in game.returns.items():
            self._returns[game.episode, self._numbers[agent]] = total
        return True

    def _pay(self, game: _LiveGame, agent: str, reward: Any) -> None:
        if not (reward := reward if isinstance(reward, float | int) else as_reward(reward)):
            return
        if not math.isfinite(reward):
            raise InvalidValue(
                f"the reward of {agent} is {'NaN' if reward != reward else 'infinite'}"
            )
        game.returns[agent] = game.returns.get(agent, 0.0) + reward
        if episode := game.agents.get(agent):
            episode.reward[0] += reward
        else:
            game.early_rewards[agent] = game.early_rewards.get(agent, 0.0) + reward

    def _close(self, game: _LiveGame, ending: Ending) -> None:
        game.returns.setdefault(ending.agent, 0.0)
        if (episode := game.agents.get(ending.agent)) and episode.is_open:
            episode.is_open = False
            self._ended[episode.batch].append((episode, ending))

    def _located(self, method: Callable[..., Any], episodes: Any, *more: Any) -> Any:
        try:
            return method(episodes, *more)
        except InvalidValue as invalid:
            episode = episodes[invalid.row]
            problem = InvalidValue(f"for {episode.agent}, {invalid}")
            raise self._locate(problem, self._live[episode.slot]) from None

    def _locate(self, error: Exception, game: _LiveGame) -> Exception:
        when = f"step {game.steps}" if game.steps else "the reset"
        where = f"In {self._name}, at {when} of the episode with seed {game.seed}"
        if isinstance(error, InvalidValue):
            return ContractError(f"{where}: {error}. Fix the env, or correct it with a wrapper.")
        error.add_note(f"{where}.")
        return error
