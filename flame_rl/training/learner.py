"""An algorithm at work: its updates, and all of its state as plain data."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.generation import Generation, PopulationSettings
from flame_rl.algorithms.offline import Dataset, OfflineSettings
from flame_rl.algorithms.schedules import value_at
from flame_rl.algorithms.settings import LearningOptions, Settings
from flame_rl.algorithms.task import Task
from flame_rl.algorithms.tensor_experience import TensorExperience
from flame_rl.connectors import LearnerConnector
from flame_rl.connectors.pipelines import Choice
from flame_rl.data.batch import Batch
from flame_rl.data.hindsight import AchievedGoalReader, GoalScorer
from flame_rl.data.recordings import fingerprint
from flame_rl.data.rollout import Rollouts, TableReader, join, step_reader
from flame_rl.data.tensor_batch import TensorBatch
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import ContractError, InputError, is_out_of_memory
from flame_rl.nn.collectives import current_shard, gather
from flame_rl.nn.critics import VALUE_FUNCTIONS, polyak_update
from flame_rl.nn.normalizers import ValueNormalizer
from flame_rl.policy.distributions import NOISE_REPEAT, WARMING_UP, Weights, with_prefix
from flame_rl.policy.own_network import OwnNetwork
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import NetworkBuilder
from flame_rl.policy.torch_networks import load_weights, repeatable_convolutions, to_array
from flame_rl.rollout.population import search_noise
from flame_rl.rollout.request import (
    MIRRORED,
    SOLE_POLICY,
    ActingPolicies,
    PolicyWeights,
    RolloutResult,
)
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.spaces import Array, trees
from flame_rl.storage import policies
from flame_rl.storage.data_spec import DataSpec
from flame_rl.storage.run_folder import read_settings
from flame_rl.training import inheritance
from flame_rl.training.attributes import NotData, from_state, is_constant, to_state
from flame_rl.training.critic_values import critic_values
from flame_rl.training.diagnostics import action_metrics, gradient_metrics
from flame_rl.training.protocols import Update
from flame_rl.training.training_data import load_data

_ROWS_AT_ONCE = 4096
_EPSILON = "actor.epsilon"
_NOT_INHERITED = ("connectors.learner.", "actor.spread", "actor.noise_std")

log = logging.getLogger("flame")


class PolicyLearner:
    """The Learner of one policy: it runs an algorithm's updates, and holds all of their state."""

    def __init__(
        self,
        algorithm: type[Algorithm],
        settings: Settings,
        network: NetworkBuilder | None,
        connectors: Choice,
        options: LearningOptions,
        env: EnvInfo,
        seed: int,
        device: Any,
        data: DataSpec | None = None,
        score_goals: GoalScorer | None = None,
    ) -> None:
        with isolated(derive(seed, Purpose.BUILDING)):  # It builds the user's connectors.
            self._task = task = Task(env, settings, device, network, connectors, options)
        self._precision = functools.partial(
            torch.autocast, task.device.type, torch.bfloat16, options.precision == "bf16", False
        )
        self._settings, self._seed, self._warnings = settings, seed, set[str]()
        self._env, self._options = env, options
        self._counts_achieved_goals = bool(score_goals)
        self._data, self.data_fingerprint, self._notes = data, "", list[str]()
        with self._isolated():
            self._build(algorithm, self._read(data) if data else None, score_goals)
        for step in task._steps if hasattr(self._algorithm, "__dict__") else ():
            step._owners.append(self._algorithm)
        if task._actor is None:
            raise ContractError("The algorithm's __init__ must call task.make_actor().")
        self._check_reward_scale()
        self._actor, self.spec = task._actor, task._spec
        self._parameters = self._all_parameters()
        self._is_warming_up = task._warming_replay is not None
        self.described, self.weights = policies.describe(self.spec), self._read_weights()

    def _build(self, algorithm: Any, demos: Batch | None, score_goals: GoalScorer | None) -> None:
        self._task._for_replay = demos, score_goals
        self._algorithm: Algorithm = algorithm(self._settings, self._task)
        if any(self._task._for_replay):
            raise InputError("demos and her need an algorithm that calls task.make_replay().")

    def _check_reward_scale(self) -> None:
        """That something does the work of a wrapper for rewards that has been taken off."""
        attributes = getattr(self._algorithm, "__dict__", {}).values()
        is_done = self._task._reward_normalizer and not self._options.keep_reward_units
        is_done = is_done or any(isinstance(x, ValueNormalizer) for x in attributes)
        learns_values = any(isinstance(x, VALUE_FUNCTIONS) for x in attributes)
        for name, is_of_observations, is_removed in self._env.normalizers:
            if is_removed and not is_of_observations and learns_values and not is_done:
                raise InputError(
                    f"{name} keeps statistics that no checkpoint holds, and this algorithm does "
                    "not normalize rewards in its place. Remove it, or set keep_normalizers=true."
                )

    def _read(self, data: DataSpec) -> Batch:
        """As the learner's connectors leave it. The others learn from it, as from an iteration."""
        actor, critic = self._task._for_actor, self._task._for_critic
        has_memory = getattr(self._settings, "memory", "none") != "none"
        batch = load_data(data, self._task._spec, actor, has_memory)
        self.data_fingerprint, rows = fingerprint(batch), batch.step_rows
        self._notes.append(
            f"{data.name}: {len(batch):,} episodes of {batch.steps:,} steps in all, with a mean "
            f"return of {batch.returns().mean():,.4g}."
        )
        for part in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
            for preprocessor in dict.fromkeys([actor, critic]):
                preprocessor.update(TableReader(batch, part))
        for connector in actor.pipelines.learner:
            _rewrite(connector, batch)
        return batch

    def start(self, init: Path | None) -> None:
        if init:
            stored = policies.read_start(init)
            if "data" in read_settings(init) and not isinstance(self._settings, OfflineSettings):
                stored.pop("learner", None)  # Its critics know no action outside the data.
            self.start_from(stored, init)
        self.check_network()

    def check_network(self) -> None:
        """Refuses a user's network that would not act on executors as it learns here."""
        if fault := (own := self._actor.own_network) and own.fault():
            raise ContractError(fault)
        if own and own.learns_in_eval_mode and own.draws_in_eval_mode():
            raise ContractError(
                "The actor draws random numbers in eval mode too, which distorts its log_probs. "
                "Draw only if self.training, as in F.dropout(x, p, self.training)."
            )

    def resume(self, checkpoint: dict[str, Any], source: Path) -> None:
        if "policies" in checkpoint:
            raise InputError(f"{source} is for an env of many agents. Use that env.")
        inheritance.check_fits(checkpoint["blueprint"], self.spec, source, bounds=True)
        if checkpoint["learner"].get("data", "") != self.data_fingerprint:
            raise InputError(
                f"The run in {source} has learned from other episodes than those of {self._data}. "
                "Give it the same ones, or start a new run from its policy with init= (--init)."
            )
        self.restore(checkpoint)

    def acting(self, iteration: int, episodes: int = 0) -> ActingPolicies:
        weights = done_exploring(self.weights, self._settings) if episodes else self.weights
        return ActingPolicies({SOLE_POLICY: PolicyWeights(self.spec, weights)})

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        steps = steps_of(results, SOLE_POLICY)
        if not steps:
            return {}, []
        is_mirrored = any(MIRRORED in result.batches for result in results)
        both: Any = steps_of(results, SOLE_POLICY, MIRRORED) if is_mirrored else steps
        learned, moments = both
        return self.update(learned, moments, iteration, progress), [steps[0]]

    def save_acting(self, acting: ActingPolicies) -> Any:
        return acting.policies[SOLE_POLICY].weights

    def load_acting(self, saved: Any) -> ActingPolicies:
        return ActingPolicies({SOLE_POLICY: PolicyWeights(self.spec, saved)})

    def policy(self, name: str | None = None) -> Policy:
        return Policy(self.spec, done_exploring(self.weights, self._settings))

    def values(self, observations: Any) -> Array:
        with self._isolated():
            return critic_values(self._algorithm, self._task, observations)

    def policy_names(self) -> list[str]:
        return []

    def policy_file(self) -> dict[str, Any]:
        return {
            "blueprint": self.described,
            "weights": done_exploring(self.weights, self._settings),
        }

    def notes(self) -> list[str]:
        notes = self._notes + self._network_notes()
        if self._task._compiles and not self._task._steps:
            notes.append("compile=true does nothing here, as the algorithm makes no gradient step.")
        elif self._task._compiles and any(step.is_static for step in self._task._steps):
            notes.append("The first update compiles the gradient step, which may take a minute.")
        return notes

    def _network_notes(self) -> list[str]:
        own = self._actor.own_network
        if not (own and own.learns_in_eval_mode):
            return []
        if any(
            "Dropout" in type(part).__name__ and getattr(part, "p", 0) for part in own.modules()
        ):
            return ["The actor's dropout is off, so that it learns with the log_probs it acted by."]
        return []

    def reports(self) -> dict[str, bytes]:
        return {}

    def update(
        self, steps: Batch | Rollouts, moments: list[Any], iteration: int, progress: float
    ) -> dict[str, Any]:
        actor = self._task._for_actor
        with self._isolated(iteration):
            rewritten = steps.to_batch().copy() if actor.pipelines.learner else steps
            for connector in actor.pipelines.learner:
                _rewrite(connector, rewritten.to_batch())
            kind = TensorExperience if isinstance(steps, TensorBatch) else Experience
            continues = isinstance(steps, Rollouts | TensorBatch)
            experience = kind(rewritten, self._task._preprocessing, continues)
            acted = action_metrics(self._actor, experience, self._task.action_layout)
            with self._precision():
                metrics = self._algorithm.update(experience, progress)
            if own := self._actor.own_network:
                self._follow_up(own, experience, iteration)
            # Only now: the update had to see what the policy saw.
            if self.spec.network.standardizes_pixels:
                cast(Any, self._actor.body).encoders.update_statistics(experience.inputs)
            if isinstance(steps, TensorBatch):
                self._update_normalizers(steps)
            else:
                self._update_connectors(steps, moments)
            if replay := self._task._warming_replay:
                self._is_warming_up &= replay.collected < replay._settings.warm_up
            return acted | self._accept(metrics, iteration)

    def _update_connectors(self, steps: Batch | Rollouts, moments: list[Any]) -> None:
        actor, critic = self._task._for_actor, self._task._for_critic
        for measured in moments:
            actor.absorb(measured)
        for preprocessor in dict.fromkeys([actor, critic]):
            if not (moments and preprocessor is actor):
                preprocessor.update(step_reader(steps.to_batch(), 0))
            if self._counts_achieved_goals:
                preprocessor.update(AchievedGoalReader(step_reader(steps.to_batch(), 0)))

    def _update_normalizers(self, steps: TensorBatch) -> None:
        preprocessors: Any = self._task._preprocessing.actor, self._task._preprocessing.critic
        for preprocessor in dict.fromkeys(preprocessors):
            own = preprocessor.moments(TableReader(steps, steps.step_index))
            for measured in gather("its observations' moments", own):
                preprocessor.host.absorb(measured)

    def begin(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Calls a method, in the two steps in which a RemoteLearner is called."""
        result = getattr(self, method)(*arguments)
        return lambda: result

    def _follow_up(self, own: OwnNetwork, experience: Experience, iteration: int) -> None:
        if own.learns_in_eval_mode:
            own.update_statistics(experience.inputs)
        # State outside the state dict may show only once training has changed it.
        if iteration.bit_count() == 1 and (fault := own.fault()):
            raise ContractError(fault)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def _read_weights(self) -> Weights:
        """A copy of all that executors and a stored policy need."""
        actor = {f"actor.{k}": to_array(x).copy() for k, x in self._actor.state_dict().items()}
        connectors = {f"connectors.{k}": x for k, x in self._task._for_actor.state_dict().items()}
        exploring = {WARMING_UP: np.array(True)} if self._is_warming_up else {}
        if self._task._noise_repeat > 1:
            exploring[NOISE_REPEAT] = np.array(self._task._noise_repeat)
        return actor | connectors | exploring

    @contextlib.contextmanager
    def _isolated(self, *iteration: int) -> Iterator[None]:
        key = [*iteration]
        if iteration and (shard := current_shard()):  # Shards are built alike, and then differ.
            key.append(shard.index)
        seed = derive(self._seed, Purpose.LEARNING, *key)
        try:
            with isolated(seed, self._settings.learner_threads), repeatable_convolutions():
                yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"The learner ran out of memory on {self._task.device}. Lower hidden, minibatch, "
                "capacity, envs or horizon, or use a smaller network, in a new run."
            ) from error

    def _all_parameters(self) -> set[nn.Parameter]:
        modules = [x for x in vars(self._algorithm).values() if isinstance(x, nn.Module)]
        return {parameter for x in (self._actor, *modules) for parameter in x.parameters()}

    def _accept(self, metrics: Any, iteration: int) -> dict[str, Any]:
        weights = self._read_weights()
        parameters = self._all_parameters()
        if (own := self._actor.own_network) and not self._parameters >= set(own.parameters()):
            raise ContractError(
                "The network made a new Parameter as it ran, which no optimizer holds. Make each "
                "in __init__, and change it in place or through its .data."
            )
        # A buffer may be infinite by design, as an attention mask is.
        checks = [
            np.isfinite(x) if k.startswith("connectors.") else x == x for k, x in weights.items()
        ]
        checks += [np.isfinite(to_array(p)) for p in parameters if p.requires_grad]
        if not all(check.all() for check in checks):
            raise ContractError(
                f"The update of iteration {iteration} made weights NaN or infinite, so they were "
                "not kept. Lower the learning rate, or look at the scale of observations and "
                "rewards."
            )
        if not isinstance(metrics, dict | None):
            raise ContractError(f"update must return a dict of metrics, not {metrics!r:.60}.")
        self.weights = weights
        return gradient_metrics(self._algorithm) | (metrics or {})

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, but for `weights`. That update may change it."""
        attributes = {}
        for name, value in vars(self._algorithm).items():
            if value is self._actor:  # `weights` has all of it.
                continue
            try:
                attributes[name] = to_state(value)
            except NotData:
                if not is_constant(value):
                    self._warn_once(
                        f"Checkpoints leave out the algorithm's {name}, a {type(value).__name__}. "
                        "If it changes, give it state_dict and load_state_dict."
                    )
        critic = self._task._for_critic.state_dict() if self._settings.critic_keys else None
        state: dict[str, Any] = {"attributes": attributes, "critic_connectors": critic}
        state |= {"counts_achieved_goals": True} if self._counts_achieved_goals else {}
        state["exploration"] = {
            k: x for k, x in self.weights.items() if k in (_EPSILON, WARMING_UP)
        }
        return state | ({"data": self.data_fingerprint} if self._data else {})

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self._counts_achieved_goals = "counts_achieved_goals" in checkpoint["learner"]
        exploration = checkpoint["learner"].get("exploration", {})
        self._load_policy(checkpoint | {"weights": checkpoint["weights"] | exploration})
        for name, saved in checkpoint["learner"]["attributes"].items():
            present = getattr(self._algorithm, name, None)
            setattr(self._algorithm, name, from_state(present, saved, self._task.device))

    def start_from(self, stored: dict[str, Any], source: Path) -> None:
        """Takes another run's networks and normalizers, and leaves optimizers fresh."""
        described = stored["blueprint"]
        inheritance.check_fits(described, self.spec, source, bounds=False)
        inheritance.check_units(described, self.spec, self._env, self._options, source)
        fresh = {key: x for key, x in self.weights.items() if key.startswith(_NOT_INHERITED)}
        acting = {k: x for k, x in stored["weights"].items() if not k.startswith(_NOT_INHERITED)}
        self._load_policy(stored | {"weights": acting | fresh})
        if saved := stored.get("learner", {}).get("attributes"):
            inheritance.take_networks(
                self._algorithm, self._actor, saved, self._task.device, source
            )
        for target, network in self._task._targets:
            polyak_update(target, network, 1.0)

    def _load_policy(self, stored: dict[str, Any]) -> None:
        load_weights(self._actor, with_prefix(stored["weights"], "actor."))
        self._task._for_actor.load_state_dict(with_prefix(stored["weights"], "connectors."))
        critic, saved = self._task._for_critic, stored.get("learner", {}).get("critic_connectors")
        if self._settings.critic_keys and saved and saved.keys() == critic.state_dict().keys():
            critic.load_state_dict(saved)
        self._is_warming_up = WARMING_UP in stored["weights"]
        self.weights = self._read_weights()


class PopulationLearner(PolicyLearner):
    """Trains one policy by an evolution strategy, from the returns of candidates about it."""

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        settings = cast(PopulationSettings, self._settings)
        scores = [result.returns - settings.survival_bonus * result.lengths for result in results]
        fitness = np.concatenate(scores).reshape(settings.population // 2, 2, -1).mean(axis=2)
        size = sum(parameter.numel() for parameter in self._actor.parameters())
        noise = search_noise(self._seed, iteration - 1, range(len(fitness)), size)
        with self._isolated(iteration):
            metrics = self._algorithm.update(Generation(fitness, noise), progress)
            for result in results:
                self._task._for_actor.absorb(result.moments.get(SOLE_POLICY, {}))
            return self._accept(metrics, iteration), []


class OfflineLearner(PolicyLearner):
    """Trains one policy from a dataset. A result's `steps` are the gradient steps to take."""

    def _build(self, algorithm: Any, data: Batch | None, _: GoalScorer | None) -> None:
        super()._build(algorithm, None, None)
        settings = cast(OfflineSettings, self._settings)
        self._dataset = Dataset(
            settings, self._task._preprocessing, cast(Batch, data), self._task._reward_normalizer
        )

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        self._dataset._due = results[0].steps
        with self._isolated(iteration):
            with self._precision():
                metrics = self._algorithm.update(self._dataset, progress)
            return self._accept(metrics, iteration), []


def done_exploring(weights: Weights, settings: Settings) -> Weights:
    """With no random warm-up or repeated noise, and any epsilon that its run would end at."""
    weights = {
        key: value for key, value in weights.items() if key not in (WARMING_UP, NOISE_REPEAT)
    }
    final = getattr(settings, "epsilon", None)
    if _EPSILON not in weights or not isinstance(final, float | str):
        return weights
    return weights | {_EPSILON: np.array(min(weights[_EPSILON], value_at(final, 1.0)), np.float32)}


def steps_of(
    results: list[RolloutResult], *names: str
) -> tuple[Batch | Rollouts, list[Any]] | None:
    """A policy's steps in group order, and any moments that executors have summed of them."""
    parts = [x.batches[name] for name in names for x in results if name in x.batches]
    moments = [x.moments[name] for name in names for x in results if name in x.moments]
    return (join(parts), moments) if parts else None


def _rewrite(connector: LearnerConnector, batch: Batch) -> None:
    call: Any = connector
    if (returned := call(batch)) is not None and returned is not batch:
        raise ContractError(
            f"{connector!r} returned {returned!r:.60}, which would be ignored. Change the episodes "
            "in place, through their set_* calls, and return nothing."
        )
    for name, column in (("a reward", "rewards"), ("an observation", "observations")):
        if not all(np.isfinite(leaf).all() for leaf in trees.leaves(batch.table[column])):
            raise ContractError(f"{connector!r} made {name} NaN or infinite. Fix it.")
