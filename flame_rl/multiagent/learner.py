"""Trains many policies at once, each from its own episodes."""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flame_rl.errors import InputError
from flame_rl.multiagent.league import League, LeagueSettings
from flame_rl.multiagent.mapping import AgentMapping, by_spaces
from flame_rl.multiagent.pool import RANDOM, PolicyPool
from flame_rl.multiagent.remote import LearnerExecutors
from flame_rl.naming import imports
from flame_rl.policy.policy import Policy
from flame_rl.rollout.request import ActingPolicies, Matchup, PolicyWeights, RolloutResult
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.spaces import trees
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.migrations import FORMAT
from flame_rl.training.config import RunSettings
from flame_rl.training.learner import PolicyLearner, steps_of
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.protocols import Update
from flame_rl.training.run_envs import RunEnvs


class MultiAgentLearner:
    """The Learner of a game, with a PolicyLearner for each trained policy."""

    data_fingerprint = ""

    def __init__(
        self, build: Callable[..., PolicyLearner], device: Any, envs: RunEnvs, given: RunSettings
    ) -> None:
        remote = (
            LearnerExecutors(envs, given.learners, given.learner_gpu) if given.learners else None
        )
        pool = PolicyPool(build, device, envs, remote)
        self._pool, self._given, self._iteration = pool, given, 0
        self._trained: list[str] = []
        self._league = None
        if given.league is not None:
            settings = LeagueSettings(**parse_settings(LeagueSettings, given.league))
            self._league = League(settings, pool)
        default = by_spaces(pool.agents)
        if given.policies and not self._league:
            only = dict.fromkeys(pool.agents, next(iter(given.policies)))
            own = {agent: agent for agent in pool.agents}
            default = own if own.keys() <= given.policies.keys() else only
            if given.mapping is None and len(given.policies) > len(set(default.values())):
                raise InputError("Say which agents play which of the policies, with mapping=.")
        self._mapping = AgentMapping(given.mapping or default, pool.agents)

    def start(self, init: Path | None) -> None:
        pool, sources = self._pool, dict(self._given.policies)
        pairs = self._pairs(self._mapping)
        if self._league:
            sources = dict.fromkeys(self._league.roles) | sources
        elif not sources:
            sources = {name: None for _, name in pairs if isinstance(name, str)}
        if any(name == RANDOM for _, name in pairs) and RANDOM not in self._given.policies:
            sources[RANDOM] = RANDOM
        fresh = [name for name, source in sources.items() if source is None]
        for name, source in sources.items():
            pool.add(name, source, next((agent for agent, n in pairs if n == name), None))
        self._check(pairs)
        self.set_trained(self._given.trained or (self._league.roles if self._league else fresh))
        if pairs and not any(name in self._trained for _, name in pairs):
            raise InputError(
                f"The mapping uses no trained policy. Give an agent {self._trained[0]}."
            )
        if init:
            self._start_from(init)
        if self._league:
            self._league.start()

    def resume(self, checkpoint: dict[str, Any], source: Path) -> None:
        state = checkpoint["learner"]
        if "policies" not in checkpoint:
            raise InputError(f"{source} is for an env of one agent. Use that env.")
        self._pool.restore(state["roster"], checkpoint["policies"], source)
        self._trained, self._iteration = state["trained"], checkpoint["standing"]["iteration"]
        if not isinstance(mapping := state["mapping"], str) or imports.is_importable(mapping):
            self._mapping = AgentMapping(mapping, self._pool.agents)
        if self._league:
            self._league.load_state_dict(state["league"])

    def add_policy(self, name: str, source: Any, agent: str | None) -> None:
        self._pool.add(name, source, agent)
        for each in self._pool.agents if self._league else ():
            self._pool.check(each, name)

    def remove_policy(self, name: str) -> None:
        self._pool[name]
        players = [agent for agent, used in self._pairs(self._mapping) if used == name]
        if players or (self._league and name in self._league.roles):
            reason = (
                f"{players[0]} plays it. Call set_mapping first" if players else "It is a player"
            )
            raise InputError(f"The policy {name} cannot be removed. {reason}.")
        if name in self._trained:
            self.set_trained([other for other in self._trained if other != name])
        del self._pool.members[name]
        if self._league:
            self._league.payoffs.register(self.policy_names())

    def set_mapping(self, given: Any) -> None:
        if self._league:
            raise InputError("A league makes its own matches, so it takes no mapping.")
        mapping = AgentMapping(given, self._pool.agents)
        if isinstance(path := mapping.record(), str) and not imports.is_importable(path):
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
            self._pool.enable(parse("trained", name, str))
        self._trained = list(map(str, names))

    def acting(self, iteration: int, episodes: int = 0) -> ActingPolicies:
        """Who plays the games after `iteration`, or that many `episodes` of evaluation."""
        league, count = self._league, self._pool.settings.episodes_per_iteration
        if episodes:
            with isolated(derive(self._pool.seed, Purpose.MATCHING)):
                matchups = (
                    league.evaluation_matchups(episodes)
                    if league
                    else self._mapped(episodes, self._next_episode())
                )
        else:
            with self._isolated(Purpose.TRAINING, iteration):
                first = iteration * count
                matchups = (
                    league.matchups(count, self._trained) if league else self._mapped(count, first)
                )
        weights = {name: PolicyWeights(m.spec, m.weights) for name, m in self._pool.members.items()}
        # Two policies that sample nothing would play one game over and over.
        return ActingPolicies(weights, matchups, always_sample=bool(league))

    def save_acting(self, acting: ActingPolicies) -> Any:
        """With all of each policy, since a callback may yet change or remove it."""
        names = {name for matchup in acting.matchups for name in matchup.policies.values()}
        policies = {name: self._pool.save_version(acting.policies[name]) for name in sorted(names)}
        return {"policies": policies, "matchups": [tuple(each) for each in acting.matchups]}

    def load_acting(self, saved: Any) -> ActingPolicies:
        policies = {name: self._pool.load_version(x) for name, x in saved["policies"].items()}
        matchups = [Matchup(*each) for each in saved["matchups"]]
        return ActingPolicies(policies, matchups, always_sample=bool(self._league))

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        self._iteration, batches, pending = iteration, [], {}
        for name in self._trained:
            if (steps := steps_of(results, name)) and (learning := self._pool[name].learning):
                batches.append(steps[0].to_batch())
                pending[name] = learning.begin("update", *steps, iteration, progress)
        metrics: dict[str, Any] = {}
        for (name, finish), batch in zip(pending.items(), batches, strict=True):
            own = {"return_mean": float(batch.returns().mean()), "steps": batch.steps} | finish()
            metrics |= {f"{name}/{key}": value for key, value in own.items()}
        if self._league:
            scores, cut = trees.concatenate([(each.agent_returns, each.cut) for each in results])
            with self._isolated(Purpose.LEARNING):
                metrics |= self._league.advance(acting.matchups, scores, cut, iteration)
        return metrics, batches

    def policy_file(self) -> dict[str, Any]:
        members = {name: self._pool.finished(name).policy_file() for name in self._pool.members}
        agents = dict.fromkeys(self._pool.agents, self._trained[0])
        if not self._league:
            with self._isolated(Purpose.PROBE):
                agents = self._mapping.choose(self._next_episode())
        return members[self._trained[0]] | {"policies": members, "agents": agents}

    def state_dict(self) -> dict[str, Any]:
        return {
            "roster": self._pool.state_dict(),
            "trained": self._trained,
            "mapping": self._mapping.record(),
            "league": self._league and self._league.state_dict(),
        }

    def reports(self) -> dict[str, bytes]:
        if not self._league:
            return {}
        self._league.payoffs.register(list(self._pool.members))
        report = {"format": FORMAT, "iteration": self._iteration} | self._league.payoffs.report()
        return {checkpoints.LEAGUE: json.dumps(report).encode() + b"\n"}

    def notes(self) -> list[str]:
        learner = self._pool[self._trained[0]].learning
        return learner.notes() if isinstance(learner, PolicyLearner) else []

    def policy_names(self) -> list[str]:
        return list(self._pool.members)

    def policy(self, name: str | None = None) -> Policy:
        member = self._pool.finished(name or self._trained[0])
        return Policy(member.spec, member.weights)

    def _start_from(self, source: Path) -> None:
        """Each trained policy takes the source's policy of its name, or else the source's first."""
        stored = policies.read_start(source)
        for name in self._trained:
            theirs = stored.get("policies", {}).get(name, stored)
            saved = stored.get("learner", {})
            saved = saved["roster"].get(name, {}).get("learner") if "roster" in saved else saved
            start = {"blueprint": theirs["blueprint"], "weights": theirs["weights"]}
            if learning := self._pool[name].learning:
                learning.begin("start_from", start | {"learner": saved or {}}, source)()

    def _mapped(self, count: int, first: int) -> list[Matchup]:
        chosen = [self._mapping.choose(episode) for episode in range(first, first + count)]
        self._check(pair for names in chosen for pair in names.items())
        return [
            Matchup(names, tuple(agent for agent, name in names.items() if name in self._trained))
            for names in chosen
        ]

    def _pairs(self, mapping: AgentMapping) -> list[tuple[str, Any]]:
        if self._league:
            return []
        with self._isolated(Purpose.PROBE):
            return mapping.pairs(self._next_episode())

    def _check(self, pairs: Iterable[tuple[str, Any]]) -> None:
        if self._league:
            pairs = [(agent, name) for agent in self._pool.agents for name in self.policy_names()]
        for agent, name in pairs:
            self._pool.check(agent, name)

    def _next_episode(self) -> int:
        return self._iteration * self._pool.settings.episodes_per_iteration

    def _isolated(
        self, purpose: Purpose, iteration: int | None = None
    ) -> AbstractContextManager[None]:
        iteration = self._iteration if iteration is None else iteration
        return isolated(derive(self._pool.seed, Purpose.MATCHING, purpose, iteration))
