"""A run's policies by name: those that learn, and those that are frozen."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flame_rl.errors import InputError
from flame_rl.multiagent.mapping import agents_differ
from flame_rl.multiagent.remote import LearnerExecutors, RemoteLearner
from flame_rl.policy.distributions import Weights
from flame_rl.policy.spec import PolicySpec, random_policy_spec
from flame_rl.rollout.request import PolicyWeights
from flame_rl.seeding import Purpose, derive
from flame_rl.spaces import mismatch
from flame_rl.storage import checkpoints, policies
from flame_rl.training.learner import PolicyLearner, done_exploring
from flame_rl.training.run_envs import RunEnvs
from flame_sdk.internal import suggest

RANDOM = "random"


@dataclass
class PoolEntry:
    """One policy of a PolicyPool, with its learner if it has been trained."""

    agent: str
    """One of the agents whose spaces it has."""
    spec: PolicySpec
    described: dict[str, Any]
    frozen_weights: Weights
    is_ours: bool = True
    """Whether it has this run's network and connectors."""
    learning: PolicyLearner | RemoteLearner | None = None

    @property
    def weights(self) -> Weights:
        return self.learning.weights if self.learning else self.frozen_weights

    def policy_file(self) -> dict[str, Any]:
        return {"blueprint": self.described, "weights": self.weights}


class PolicyPool:
    """All of a run's policies, by name.

    Args:
        build: Makes a PolicyLearner from an agent's EnvInfo, a seed and a device.
        executors: Where learners run, or None for the driver.
    """

    def __init__(
        self,
        build: Callable[..., PolicyLearner],
        device: Any,
        envs: RunEnvs,
        executors: LearnerExecutors | None,
    ) -> None:
        self.agents = envs.infos["train"].agents
        self.settings = envs.settings
        self.seed = envs.seed
        self._build, self._device, self._executors = build, device, executors
        self.members: dict[str, PoolEntry] = {}
        self._blanks: dict[str, PoolEntry] = {}
        self._fitting: set[tuple[str, str]] = set()

    def __getitem__(self, name: Any) -> PoolEntry:
        if not isinstance(name, str) or name not in self.members:
            raise InputError(f"There is no policy {name!r}. {suggest(str(name), self.members)}")
        return self.members[name]

    def add(self, name: Any, source: Any, agent: str | None) -> None:
        """Frozen until `enable`. `source` is None, "random", a policy's name or a path."""
        if not isinstance(name, str) or not name or name in self.members:
            raise InputError(f"A new policy needs a name of its own, as text, not {name!r:.60}.")
        if not isinstance(source, str | os.PathLike | None):
            raise InputError(
                f'The policy {name} can start from None, "random", another policy\'s name or a '
                f"stored policy's path, not from {source!r:.60}."
            )
        if source in self.members:
            original = self.members[str(source)]
            member = dataclasses.replace(original, frozen_weights=original.weights, learning=None)
            if member.is_ours:
                member.frozen_weights = done_exploring(member.weights, self.settings)
        elif source is None:
            member = self._fresh(name, self._agent_for(name, agent))
        else:
            member = self._foreign(name, source, self._agent_for(name, agent))
        self.members[str(name)] = member

    def finished(self, name: str) -> PoolEntry:
        """A policy as it is stored and handed out, which is with no more exploring to do."""
        member = self[name]
        weights = (
            done_exploring(member.weights, self.settings) if member.learning else member.weights
        )
        return dataclasses.replace(member, frozen_weights=weights, learning=None)

    def enable(self, name: str, saved: dict[str, Any] | None = None) -> None:
        """Gives a policy a learner, which continues from its weights and from any saved state."""
        member = self[name]
        if member.learning:
            return
        if not member.frozen_weights:
            raise InputError(f"{name} acts at random, so it cannot be trained. Leave it frozen.")
        build, learner = self._learner(name, member.agent)
        if saved:
            learner.restore(member.policy_file() | {"learner": saved})
        else:
            learner.start_from(member.policy_file(), Path(name))
        remote = self._executors and RemoteLearner(learner, build, self._executors)
        blank = self._blank(member.agent, learner)
        self.members[name] = dataclasses.replace(blank, learning=remote or learner)

    def check(self, agent: str, name: Any) -> None:
        """Refuses a policy that cannot play an agent."""
        if not isinstance(name, str) or name not in self.members:
            hint = suggest(str(name), self.members)
            raise InputError(f"The mapping gives {agent} the unknown policy {name!r}. {hint}")
        member = self.members[name]
        if (member.agent, agent) in self._fitting:
            return
        if problem := agents_differ(self.agents[member.agent], self.agents[agent]):
            raise InputError(
                f"The mapping gives {agent} the policy {name}, which has the spaces of "
                f"{member.agent}: {problem}. Give {agent} a policy of its own."
            )
        self._fitting.add((member.agent, agent))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "agent": m.agent,
                "is_ours": m.is_ours,
                "learner": m.learning and m.learning.state_dict(),
            }
            for name, m in self.members.items()
        }

    def restore(self, state: dict[str, Any], stored: dict[str, Any], source: Path) -> None:
        for name, saved in state.items():
            agent = saved["agent"]
            described, weights = stored[name]["blueprint"], stored[name]["weights"]
            if agent not in self.agents:
                raise InputError(f"{source} is for another env, which has the agent {agent}.")
            if saved["is_ours"]:
                member = dataclasses.replace(self._blank(agent), frozen_weights=weights)
            else:
                member = PoolEntry(
                    agent, policies.rebuild(described, source), described, weights, False
                )
            self.members[name] = dataclasses.replace(member, described=described)
            if saved["learner"]:
                self.enable(name, saved["learner"])

    def save_version(self, version: PolicyWeights) -> dict[str, Any]:
        """One of ours is known by its agent, and any other by its description."""
        agent = next((agent for agent, x in self._blanks.items() if x.spec is version.spec), None)
        return {"spec": agent or policies.describe(version.spec), "weights": version.weights}

    def load_version(self, saved: dict[str, Any]) -> PolicyWeights:
        spec = saved["spec"]
        spec = self._blank(spec).spec if isinstance(spec, str) else policies.rebuild(spec, Path())
        return PolicyWeights(spec, saved["weights"])

    def _agent_for(self, name: str, agent: str | None) -> str:
        first, *others = self.agents
        if agent is not None and str(agent) not in self.agents:
            raise InputError(f"The env has no agent {agent}. {suggest(str(agent), self.agents)}")
        if agent is None and any(agents_differ(self.agents[first], self.agents[x]) for x in others):
            raise InputError(
                f"The agents' spaces differ, and nothing says which {name} is for. Have the "
                "mapping use it, or give add_policy an agent=."
            )
        return first if agent is None else str(agent)

    def _learner(self, name: str, agent: str) -> tuple[Callable[[], PolicyLearner], PolicyLearner]:
        """What builds the policy's learner on its device, and one that is built in the driver."""
        env = self.agents[agent]
        seed = derive(self.seed, Purpose.LEARNING, zlib.crc32(name.encode()))
        self.settings.defaults(env.observation_space, env.action_space)  # It may refuse these.
        build = functools.partial(self._build, env, seed, self._device)
        return build, self._build(env, seed, "cpu") if self._executors else build()

    def _fresh(self, name: str, agent: str) -> PoolEntry:
        learner = self._learner(name, agent)[1]
        learner.check_network()
        return dataclasses.replace(self._blank(agent, learner), frozen_weights=learner.weights)

    def _blank(self, agent: str, learner: PolicyLearner | None = None) -> PoolEntry:
        """With no weights. All of our policies for one agent share its spec."""
        if agent not in self._blanks:
            spec = (learner or self._learner("", agent)[1]).spec
            self._blanks[agent] = PoolEntry(agent, spec, policies.describe(spec), {})
        return self._blanks[agent]

    def _foreign(self, name: str, source: str | os.PathLike[str], agent: str) -> PoolEntry:
        env = self.agents[agent]
        if source == RANDOM:
            spec = random_policy_spec(env)
            return PoolEntry(agent, spec, policies.describe(spec), {}, False)
        file = checkpoints.choose(source, None)
        stored = policies.read(file)
        stored = stored.get("policies", {}).get(name, stored)
        if policies.needs_code(stored["blueprint"]):  # Then it can only be this run's code.
            learner = self._learner("", agent)[1]
            learner.start_from(stored, file)
            return dataclasses.replace(self._blank(agent, learner), frozen_weights=learner.weights)
        spec = policies.rebuild(stored["blueprint"], file)
        if problem := mismatch(spec, env, bounds=False):
            raise InputError(f"The policy in {source} does not fit {agent}: {problem}.")
        return PoolEntry(agent, spec, stored["blueprint"], stored["weights"], False)
