"""The training loop: collect, learn, evaluate, report, checkpoint."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flame_rl.agents.team import Team
from flame_rl.algorithms.settings import Settings
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.episodes.episode import Episode
from flame_rl.rollout.orders import Probe, Result
from flame_rl.rollout.recovery import ActionLog
from flame_rl.seeding import Purpose
from flame_rl.storage import checkpoints, tensors
from flame_rl.storage.files import write_atomically
from flame_rl.training.collection import Collection, step_cap
from flame_rl.training.courses import Course
from flame_rl.training.folder import RunFolder, as_row
from flame_rl.training.info_metrics import InfoMetrics
from flame_rl.training.interrupts import Interrupts
from flame_rl.training.plan import Plan
from flame_rl.training.run import Run, Standing, as_json
from flame_runner.errors import FlameError

RECENT_EPISODES = 20
"""`return_mean` covers an iteration's episodes, with earlier ones to make up this many."""

log = logging.getLogger("flame")


class Trainer:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        folder: RunFolder,
        collection: Collection,
        probes: dict[str, Probe],
        course: Course,
        standing: Standing,
    ) -> None:
        self._plan, self._settings, self._folder = plan, settings, folder
        self._collection, self._probes = collection, probes
        self._course, self._standing = course, standing
        orders = course.schedule.orders(0)
        self._logs = {order.group: ActionLog(settings.recovery_steps) for order in orders}
        stored = {group: cursor for group, cursor in standing.cursors.items() if cursor}
        if stored and [len(c["open"]) for c in stored.values()] != [o.slots for o in orders]:
            raise checkpoints.misfit(folder.path, "it has other envs or groups")
        standing.cursors = {group: self._logs[group].detach(c) for group, c in stored.items()}
        rows = folder.open_metrics(standing.iteration)
        self.run = Run(folder.path, settings, rows, standing, course.policy)
        self.run._team = course if isinstance(course, Team) else None
        self._is_whole = True
        """False from an update's start to its iteration's end, when no checkpoint can be taken."""
        self._fallback: dict[str, Any] | None = None
        self._warned, self._info = False, InfoMetrics(settings.info_keys)

    def train(self, report: Callable[[dict[str, Any], float], None]) -> None:
        plan, standing = self._plan, self._standing
        self._began = time.monotonic() - standing.seconds
        with Interrupts() as self._interrupts:
            self._save(self._snapshot())
            try:
                self._check_repeatable()
                while not plan.is_finished(standing):
                    self._iterate()
                    report(self.run.metrics[-1], plan.progress(standing))
                    if self._checkpoint_is_due():
                        self._save(self._snapshot())
                self._info.warn_of_unseen()
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                self.run._is_going = False

    def _iterate(self) -> None:
        standing, course, settings = self._standing, self._course, self._settings
        with self._interrupts.allowed():
            results, timings = self._collect()
        evaluating = settings.eval_every and (standing.iteration + 1) % settings.eval_every == 0
        # Evaluation may be long, and so may be interrupted. The state must then be this one.
        self._fallback = copy.deepcopy(self._snapshot()) if evaluating else None
        self._is_whole = False

        start = time.perf_counter()
        progress, collected_with = self._plan.progress(standing), course.stored()
        row = self._count(results) | self._info.measure(results)
        losses, episodes = course.learn(results, standing.iteration, progress)
        row |= losses | timings | {"learn_seconds": time.perf_counter() - start}
        if evaluating:
            with self._interrupts.allowed():
                row |= self._evaluate()
            if "eval_return_mean" in row:
                self._consider(row["eval_return_mean"], course.stored(), standing.iteration)
        elif not settings.eval_every and standing.recent:
            self._consider(row["return_mean"], collected_with, standing.iteration - 1)
        row["seconds"] = standing.seconds = time.monotonic() - self._began

        self._call_back(row, episodes)
        if self.run._stop or self._has_reached(row):
            standing.stopped_under = self._plan.limits()
        row = as_row(row | {"iteration": standing.iteration})
        self._folder.append(row)
        self.run.metrics.append(row)
        self._is_whole, self._fallback = True, None

    def _call_back(self, row: dict[str, Any], episodes: Sequence[Episode]) -> None:
        standing, earlier = self._standing, len(self._standing.env_calls)
        for callback in self._plan.callbacks:
            callback(self.run, row, episodes)
        if standing.state:  # So that it reads the same with or without a resume in between.
            state = as_json(standing.state, "The values in run.state")
            standing.state.clear()
            standing.state.update(state)
        # Once checkpointed, a call that fails would fail every resume, so a new method is tried.
        calls = standing.env_calls
        if any(all(new[0] != old[0] for old in calls[:earlier]) for new in calls[earlier:]):
            list(self._course.episodes("train", calls, 1, Purpose.PROBE, cap=1))

    def _collect(self) -> tuple[list[Result], dict[str, float]]:
        standing, start = self._standing, time.perf_counter()
        orders, parcel = self._course.assignments(standing.iteration, standing.env_calls)
        results = self._collection.groups(orders, parcel, standing.cursors, self._logs)
        busy: Counter[str] = Counter()
        for result in results:
            busy[result.executor] += result.seconds  # type: ignore[assignment]
        mean, longest = busy.total() / len(busy), max(busy.values())
        return results, {
            "collect_seconds": mean,
            "wait_seconds": longest - mean,
            "transfer_seconds": time.perf_counter() - start - longest,
        }

    def _count(self, results: list[Result]) -> dict[str, Any]:
        standing = self._standing
        ended: list[tuple[float, int]] = []
        standing.iteration += 1
        for group, result in enumerate(results):
            if result.cursor:
                standing.cursors[group] = result.cursor
                self._logs[group].add(result.cursor, result.actions)
            standing.env_steps += result.steps
            standing.env_failures += result.failures
            counts = ~(result.cut | np.isnan(result.returns))
            returns, lengths = result.returns[counts], result.lengths[counts]
            ended += zip(returns.tolist(), lengths.tolist(), strict=True)
            if result.restarted:
                self._warn_once(
                    "Some unfinished episodes could not be rebuilt by replay, so new ones were "
                    "started, and this run is no longer exactly repeatable. Replay needs an env "
                    "that follows its seed, and episodes no longer than recovery_steps."
                )
        standing.episodes += len(ended)
        recent = (standing.recent + ended)[-max(len(ended), RECENT_EPISODES) :]
        standing.recent = recent[-RECENT_EPISODES:]
        means = np.mean(recent, axis=0).tolist() if recent else [None, None]
        row = {
            "iteration": standing.iteration,
            "env_steps": standing.env_steps,
            "episodes": standing.episodes,
            "return_mean": means[0],
            "length_mean": means[1],
        }
        return row | self._failures()

    def _failures(self) -> dict[str, float]:
        return {"env_failures": self._standing.env_failures} if self._settings.env_retries else {}

    def _evaluate(self) -> dict[str, float]:
        env = "eval" if "eval" in self._probes else "train"
        calls = self._standing.env_calls if env == "train" else ()
        cap = step_cap(self._settings.max_episode_steps, self._probes[env])
        count = self._settings.eval_episodes
        results = list(
            self._course.episodes(
                env, calls, count, Purpose.EVALUATION, cap, deterministic=True, returns_only=True
            )
        )
        returns = np.concatenate([result.returns for result in results])
        if not len(returns := returns[~np.isnan(returns)]):  # No trained policy played.
            return {}
        self._standing.env_failures += sum(result.failures for result in results)
        return self._failures() | {
            "eval_return_mean": float(returns.mean()),
            "eval_return_std": float(returns.std()),
            "eval_length_mean": sum(result.steps for result in results) / count,
        }

    def _has_reached(self, row: dict[str, Any]) -> bool:
        target = self._plan.stop_return
        if self._settings.eval_every:
            score = row.get("eval_return_mean")
        else:
            score = row["return_mean"] if len(self._standing.recent) == RECENT_EPISODES else None
        return target is not None and score is not None and score >= target

    def _consider(self, score: float, stored: dict[str, Any], iteration: int) -> None:
        best, by = self._standing.best, "evaluation" if self._settings.eval_every else "training"
        # A mean over the first few episodes to end says little, so it is never held on to.
        settled = by == "evaluation" or len(self._standing.recent) == RECENT_EPISODES
        if not best or best["by"] != by or not best["settled"] or score >= best["score"]:
            self._standing.best = {
                "score": score,
                "by": by,
                "settled": settled,
                "iteration": iteration,
                **stored,
            }

    def _check_repeatable(self) -> None:
        probe = self._probes["train"]
        is_ordinary = probe.agents or probe.engine == OrdinaryEngine.kind
        if self._standing.iteration or self._plan.collect or not is_ordinary:
            return
        with self._interrupts.allowed():
            if not self._course.is_repeatable():
                self._warn_once(
                    "The env did not repeat itself from one seed, so this run is not exactly "
                    "repeatable. Its reset(seed=...) should erase all history, and its randomness "
                    "should come from self.np_random."
                )

    def _warn_once(self, message: str) -> None:
        if not self._warned:  # Each of these says that the run cannot be repeated.
            log.warning(message)
        self._warned = True

    def _checkpoint_is_due(self) -> bool:
        every, standing = self._plan.checkpoint_every, self._standing
        if self._plan.is_finished(standing):
            return True
        if every:
            return standing.iteration % every == 0
        return time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds

    def _snapshot(self) -> dict[str, Any]:
        standing = {name: copy.copy(value) for name, value in vars(self._standing).items()}
        standing["cursors"] = {g: self._logs[g].attach(c) for g, c in standing["cursors"].items()}
        return self._course.stored() | {
            "learner": self._course.state(),
            "standing": standing | {"state": copy.deepcopy(self._standing.state)},
        }

    def _save(self, snapshot: dict[str, Any]) -> None:
        """The checkpoint goes last: once it is there, all that it implies is there too."""
        path, standing = self._folder.path, snapshot["standing"]
        self._folder.sync()
        policy = {key: part for key, part in snapshot.items() if key not in ("learner", "standing")}
        tensors.write(path / checkpoints.POLICY, policy)
        if best := standing["best"]:
            summary = {key: best[key] for key in ("iteration", "score", "by")}
            then = {key: best.get(key, part) for key, part in policy.items()}
            tensors.write(checkpoints.path_of(path, "best"), then, summary)
        for name, data in self._course.reports().items() if self._is_whole else ():
            write_atomically(path / name, data)
        tensors.write(checkpoints.path_of(path, standing["iteration"]), snapshot)
        checkpoints.prune(path, self._settings.keep_checkpoints)
        self._saved, self._saved_at = standing["iteration"], time.monotonic()

    def _rescue(self, error: BaseException) -> None:
        """Saves what can be saved of a run that is ending early."""
        try:
            snapshot = self._snapshot() if self._is_whole else self._fallback
            if snapshot and snapshot["standing"]["iteration"] > self._saved:
                self._save(snapshot)
        except FlameError as second:
            if str(second) != str(error):
                log.warning("%s", second)
        if self._saved and not isinstance(error, KeyboardInterrupt):  # The caller reports those.
            self._folder.say_stopped()
