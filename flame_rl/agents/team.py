"""The course of a run with many agents: each trained policy learns from its own episodes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flame_rl import import_paths
from flame_rl.agents.league import League, LeagueSettings
from flame_rl.agents.mapping import AgentMapping, by_spaces
from flame_rl.agents.roster import RANDOM, Roster
from flame_rl.envs import trees
from flame_rl.envs.engine import EnvCall
from flame_rl.episodes.batch import Batch, Episodes
from flame_rl.errors import InputError
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.orders import Lineup, Order, Result
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.tensors import FORMAT
from flame_rl.training.collection import Collection
from flame_rl.training.courses import Course, Update
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.run_settings import RunSettings
from flame_rl.training.schedule import Schedule
from flame_sdk import ObjectRef


class Team(Course):
    """Call `found` or `restore` before anything else."""

    def __init__(
        self, schedule: Schedule, collection: Collection, roster: Roster, given: RunSettings
    ) -> None:
        super().__init__(schedule, collection)
        self._roster, self._given, self._iteration = roster, given, 0
        self._trained: list[str] = []
        self._sent: dict[str, tuple[Weights, ObjectRef]] = {}
        self._league = None
        if given.league is not None:
            settings = LeagueSettings(**parse_settings(LeagueSettings, given.league))
            self._league = League(settings, roster)
        default = by_spaces(roster.agents)
        if given.policies and not self._league:
            only = dict.fromkeys(roster.agents, next(iter(given.policies)))
            own = {agent: agent for agent in roster.agents}
            default = own if own.keys() <= given.policies.keys() else only
            if given.mapping is None and len(given.policies) > len(set(default.values())):
                raise InputError("Say which agents play which of the policies, with mapping=.")
        self._mapping = AgentMapping(given.mapping or default, roster.agents)

    def found(self, init: Path | None) -> None:
        roster, sources = self._roster, dict(self._given.policies)
        pairs = self._pairs(self._mapping)
        if self._league:
            sources = dict.fromkeys(self._league.roles) | sources
        elif not sources:
            sources = {name: None for _, name in pairs if isinstance(name, str)}
        if any(name == RANDOM for _, name in pairs) and RANDOM not in self._given.policies:
            sources[RANDOM] = RANDOM
        fresh = [name for name, source in sources.items() if source is None]
        for name, source in sources.items():
            roster.add(name, source, next((agent for agent, n in pairs if n == name), None))
        self._check(pairs)
        self.set_trained(self._given.trained or (self._league.roles if self._league else fresh))
        if pairs and not any(name in self._trained for _, name in pairs):
            raise InputError(
                f"The mapping uses no trained policy. Give an agent {self._trained[0]}."
            )
        if init:
            self._start_from(init)
        if self._league:
            self._league.found()

    def restore(self, checkpoint: dict[str, Any], source: Path) -> None:
        state = checkpoint["learner"]
        if "policies" not in checkpoint:
            raise InputError(f"{source} is for an env of one agent. Use that env.")
        self._roster.restore(state["roster"], checkpoint["policies"], source)
        self._trained, self._iteration = state["trained"], checkpoint["standing"]["iteration"]
        if not isinstance(mapping := state["mapping"], str) or import_paths.is_importable(mapping):
            self._mapping = AgentMapping(mapping, self._roster.agents)
        if self._league:
            self._league.restore(state["league"])

    def add_policy(self, name: str, source: Any, agent: str | None) -> None:
        self._roster.add(name, source, agent)
        for each in self._roster.agents if self._league else ():
            self._roster.check(each, name)

    def remove_policy(self, name: str) -> None:
        self._roster[name]
        players = [agent for agent, used in self._pairs(self._mapping) if used == name]
        if players or (self._league and name in self._league.roles):
            reason = (
                f"{players[0]} plays it. Call set_mapping first" if players else "It is a player"
            )
            raise InputError(f"The policy {name} cannot be removed. {reason}.")
        if name in self._trained:
            self.set_trained([other for other in self._trained if other != name])
        del self._roster.members[name]
        self._sent.pop(name, None)
        if self._league:
            self._league.payoffs.enrol(self.names())

    def set_mapping(self, given: Any) -> None:
        if self._league:
            raise InputError("A league makes its own matches, so it takes no mapping.")
        mapping = AgentMapping(given, self._roster.agents)
        if isinstance(path := mapping.record(), str) and not import_paths.is_importable(path):
            raise InputError(
                f"The mapping {path} has no import path, so it would not survive a resume. Give a "
                "dict, or a function at the top of a module other than the main script."
            )
        self._check(self._pairs(mapping))
        self._mapping = mapping

    def set_trained(self, names: Iterable[str]) -> None:
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        if not names:
            raise InputError("At least one policy must be trained. Name one in trained.")
        for name in names:
            if self._league and name not in self._league.roles:
                raise InputError(
                    f"A league trains only {', '.join(self._league.roles)}: not {name}."
                )
            self._roster.enable(parse("trained", name, str))
        self._trained = list(map(str, names))

    def assignments(
        self, iteration: int, calls: Sequence[EnvCall]
    ) -> tuple[list[Order], ObjectRef]:
        count = self.schedule.settings.episodes_per_iteration
        with self._isolated(Purpose.TRAINING):
            if self._league:
                self._lineups = self._league.lineups(count, self._trained)
            else:
                self._lineups = self._mapped(range(iteration * count, (iteration + 1) * count))
        orders = self.schedule.orders(iteration, self._lineups)
        return orders, self._parcel(self._lineups, calls)

    def episodes(
        self, env: str, calls: Sequence[EnvCall], count: int, purpose: Purpose, cap: int, **how: Any
    ) -> Iterator[Result]:
        with isolated(derive(self.schedule.seed, Purpose.MATCHING)):
            lineups = self._sample(count)
        if self._league:  # Two policies that draw nothing would play one game over and over.
            how["deterministic"] = False
        parcel = self._parcel(lineups, calls)
        return self._collection.episodes(env, parcel, count, purpose, cap, lineups, **how)

    def is_repeatable(self) -> bool:
        with self._isolated(Purpose.PROBE):
            lineups = [self._sample(1)[0]._replace(kept=tuple(self._roster.agents))]
        return self._collection.repeats(self._parcel(lineups, ()), lineups)

    def learn(self, results: list[Result], iteration: int, progress: float) -> Update:
        self._iteration, batches, pending = iteration, [], {}
        for name in self._trained:
            parts = [result.batches[name] for result in results if name in result.batches]
            if parts and (learning := self._roster[name].learning):
                batches.append(Batch.join(parts))
                pending[name] = learning.begin("update", batches[-1], iteration, progress)
        metrics: dict[str, Any] = {}
        for (name, finish), batch in zip(pending.items(), batches, strict=True):
            own = {"return_mean": float(batch.returns().mean()), "steps": batch.steps} | finish()
            metrics |= {f"{name}/{key}": value for key, value in own.items()}
        if self._league:
            scores = trees.concatenate([result.scores for result in results])
            with self._isolated(Purpose.LEARNING):
                metrics |= self._league.advance(self._lineups, scores, iteration)
        return metrics, Episodes(batches)

    def stored(self) -> dict[str, Any]:
        members = {name: member.stored() for name, member in self._roster.members.items()}
        agents = dict.fromkeys(self._roster.agents, self._trained[0])
        if not self._league:
            with self._isolated(Purpose.PROBE):
                agents = self._mapping.choose(self._next_episode())
        return members[self._trained[0]] | {"policies": members, "agents": agents}

    def state(self) -> dict[str, Any]:
        return {
            "roster": self._roster.state(),
            "trained": self._trained,
            "mapping": self._mapping.record(),
            "league": self._league and self._league.state(),
        }

    def reports(self) -> dict[str, bytes]:
        if not self._league:
            return {}
        self._league.payoffs.enrol(list(self._roster.members))
        report = {"format": FORMAT, "iteration": self._iteration} | self._league.payoffs.report()
        return {checkpoints.LEAGUE: json.dumps(report).encode() + b"\n"}

    def names(self) -> list[str]:
        return list(self._roster.members)

    def policy(self, name: str | None = None) -> Policy:
        member = self._roster[name or self._trained[0]]
        return Policy(member.blueprint, member.weights)

    def needs_torch(self) -> bool:
        return any(m.blueprint.network.needs_torch for m in self._roster.members.values())

    def _start_from(self, source: Path) -> None:
        """Each trained policy takes the source's policy of its name, or else the source's first."""
        stored = policies.read_start(source)
        for name in self._trained:
            theirs = stored.get("policies", {}).get(name, stored)
            saved = stored.get("learner", {})
            saved = saved["roster"].get(name, {}).get("learner") if "roster" in saved else saved
            start = {"blueprint": theirs["blueprint"], "weights": theirs["weights"]}
            if learning := self._roster[name].learning:
                learning.begin("start_from", start | {"learner": saved or {}}, source)()

    def _sample(self, count: int) -> list[Lineup]:
        if self._league:
            return self._league.exhibition(count)
        return self._mapped(range(self._next_episode(), self._next_episode() + count))

    def _mapped(self, episodes: range) -> list[Lineup]:
        chosen = [self._mapping.choose(episode) for episode in episodes]
        self._check(pair for names in chosen for pair in names.items())
        return [
            Lineup(names, tuple(agent for agent, name in names.items() if name in self._trained))
            for names in chosen
        ]

    def _pairs(self, mapping: AgentMapping) -> list[tuple[str, Any]]:
        if self._league:
            return []
        with self._isolated(Purpose.PROBE):
            return mapping.pairs(self._next_episode())

    def _check(self, pairs: Iterable[tuple[str, Any]]) -> None:
        if self._league:
            pairs = [(agent, name) for agent in self._roster.agents for name in self.names()]
        for agent, name in pairs:
            self._roster.check(agent, name)

    def _next_episode(self) -> int:
        return self._iteration * self.schedule.settings.episodes_per_iteration

    def _isolated(self, purpose: Purpose) -> AbstractContextManager[None]:
        return isolated(derive(self.schedule.seed, Purpose.MATCHING, purpose, self._iteration))

    def _parcel(self, lineups: Sequence[Lineup], calls: Sequence[EnvCall]) -> ObjectRef:
        """A policy's ref lasts until it changes, so an executor fetches a frozen one only once."""
        refs = {}
        for name in {name for lineup in lineups for name in lineup.policies.values()}:
            member = self._roster[name]
            if name not in self._sent or self._sent[name][0] is not member.weights:
                ref = self._collection.parcel(member.blueprint, member.weights)
                self._sent[name] = member.weights, ref
            refs[name] = self._sent[name][1]
        return self._collection.team_parcel(refs, self.names(), calls)
