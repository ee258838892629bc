"""The training loop, which is the same for every algorithm and every kind of env."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.algorithms import schedules
from flame_rl.data.batch import Episodes
from flame_rl.data.episode import Episode
from flame_rl.rollout.request import RECENT_EPISODES, ActingPolicies, RolloutResult, successes_of
from flame_rl.seeding import Purpose
from flame_rl.storage import checkpoints
from flame_rl.storage.files import write_atomically
from flame_rl.storage.run_folder import RunFolder
from flame_rl.training.config import RunConfig
from flame_rl.training.interrupts import InterruptGuard
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.reporting import (
    InfoMetrics,
    NumericMetrics,
    as_row,
    episode_metrics,
    timing_metrics,
)
from flame_rl.training.run import Run, TrainState, as_json
from flame_rl.training.sources import NOT_REPEATABLE, RolloutSource, WorkerPool
from flame_sdk import FlameError

_MEANS = ("return_mean", "length_mean", "success_rate")

log = logging.getLogger("flame")


class Trainer:
    """Repeats `_iterate` until the run is finished, and checkpoints it on the way.

    Args:
        learner: A Learner, or a MultiAgentLearner.
    """

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        workers: WorkerPool,
        source: RolloutSource,
        learner: Any,
        state: TrainState,
        overlaps: bool,
    ) -> None:
        self._overlaps, self._is_in_flight = overlaps, False
        self._ahead = state.ahead and (learner.load_players(state.ahead[0]), state.ahead[1])
        """With `overlap`, the next iteration's rollouts, as `_next_rollouts` gave them."""
        self._config, self._folder, self._settings = config, folder, workers.settings
        self._workers, self._source, self._learner, self._state = workers, source, learner, state
        workers.env_calls = state.env_calls
        rows = folder.open_metrics(state.iteration - bool(state.unfinished))
        self.run = Run(folder.path, self._settings, rows, state, learner)
        self._can_checkpoint = True
        """False while an update or a callback has the state half changed."""
        self._has_warned, self._info = False, InfoMetrics(self._settings.info_keys)
        self._schedules = schedules.given_in(self._settings)

    def train(self, display: ProgressDisplay, pause_at: float) -> None:
        """`pause_at` is the share of the budget after which it returns, to be resumed later."""
        config, state, self.run._is_training = self._config, self._state, True
        self._began, self._pause_at = time.monotonic() - state.seconds, pause_at
        display.begin(state.env_steps, state.progress(config))
        with display, InterruptGuard() as self._interrupts:
            self._checkpoint()
            try:
                self._check_repeatable()
                while not state.is_due_to_stop(config, pause_at):
                    self._finish_iteration() if state.unfinished else self._iterate()
                    display.report(self.run.metrics[-1], state.progress(config))
                    if self._checkpoint_is_due() or state.is_due_to_stop(config, pause_at):
                        self._checkpoint()
                for warning in self._info.unseen():
                    log.warning("%s", warning)
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                self.run._is_training = False

    def _iterate(self) -> None:
        """Weights → rollouts on executors → update → metrics."""
        state, source, learner = self._state, self._source, self._learner
        progress, start = state.progress(self._config), time.perf_counter()
        with self._interrupts.allowed():
            players = self._submit(self._ahead or self._next_rollouts())
            results = source.result()
        collected, self._can_checkpoint = time.perf_counter(), False
        source.advance(results)
        state.iteration += 1
        row = episode_metrics(state, results) | self._failures(results)
        row |= self._info.measure(results)
        self._is_in_flight = False
        if self._overlaps:  # The next rollouts start now, with the weights from before this update.
            self._ahead = self._next_rollouts()
            if state.progress(self._config) < 1:
                self._submit(self._ahead)
        if state.recent and not self._settings.eval_every:
            self._keep_if_best(row["return_mean"], state.iteration - 1)
        losses, batches = learner.learn(results, players, state.iteration, progress)
        row |= losses | timing_metrics(results, collected - start)
        row |= {
            f"schedule/{k}": schedules.value_at(x, progress) for k, x in self._schedules.items()
        }
        row["learn_seconds"] = time.perf_counter() - collected
        state.unfinished, self._can_checkpoint = {"row": row, "batches": batches}, True
        self._finish_iteration()

    def _next_rollouts(self) -> tuple[ActingPolicies, int]:
        """Who acts in them, and how many of `run.call_envs`'s calls their envs have had."""
        return self._learner.players(self._state.iteration), len(self._state.env_calls)

    def _submit(self, rollouts: tuple[ActingPolicies, int]) -> ActingPolicies:
        players, calls = rollouts
        if not self._is_in_flight:
            self._source.submit(players, self._state.iteration, self._state.env_calls[:calls])
        self._is_in_flight = True
        return players

    def _finish_iteration(self) -> None:
        """Evaluation → callbacks → log. A run that was stopped in evaluation resumes here."""
        state, every, config = self._state, self._settings.eval_every, self._config
        assert state.unfinished
        row, batches = state.unfinished["row"], state.unfinished["batches"]
        spent = state.progress(config) if self._source.is_offline else 0
        is_due = every and (state.iteration % every == 0 or spent >= 1)
        # A search needs a score where it pauses. That one must not change how the run goes on.
        scores = self._evaluate() if is_due or (every and spent >= self._pause_at) else {}
        if self._source.is_offline:  # Its only episodes are those of evaluation.
            row |= {name: scores[f"eval_{name}"] for name in _MEANS if f"eval_{name}" in scores}
            row |= {"gradient_steps": state.env_steps}
        state.unfinished, self._can_checkpoint = None, False
        state.seconds = time.monotonic() - self._began
        row |= scores | {"seconds": state.seconds}
        if scores and is_due:
            self._keep_if_best(scores["eval_return_mean"], state.iteration)
        if config.callbacks:
            row = self._call_back(row, batches[0] if len(batches) == 1 else Episodes(batches))
        is_settled = is_due if every else len(state.recent) == RECENT_EPISODES
        score: Any = row.get("eval_return_mean" if every else "return_mean") if is_settled else None
        is_reached = None not in (score, config.stop_return) and score >= config.stop_return
        if self.run._stop or is_reached:
            state.stopped_under = [config.steps, config.iterations, config.stop_return]
        row = as_row(row | {"iteration": state.iteration})
        self._folder.append(row)
        self.run.metrics.append(row)
        self._can_checkpoint = True

    def _evaluate(self) -> dict[str, float]:
        env = "eval" if "eval" in self._workers.envs else "train"
        count = self._settings.eval_episodes
        how = {"deterministic": True, "returns_only": True}
        with self._interrupts.allowed():
            results = self._play(env, count, Purpose.EVALUATION, **how)
        returns = np.concatenate([result.returns for result in results])
        if not len(returns := returns[~np.isnan(returns)]):  # No trained policy played.
            return {}
        rate = (
            {} if (x := successes_of(results)) is None else {"eval_success_rate": x.mean().item()}
        )
        return (
            self._failures(results)
            | rate
            | {
                "eval_return_mean": float(returns.mean()),
                "eval_return_std": float(returns.std()),
                "eval_length_mean": sum(result.steps for result in results) / count,
            }
        )

    def _play(self, env: str, count: int, purpose: Purpose, **fields: Any) -> list[RolloutResult]:
        players = self._learner.players(self._state.iteration, count)
        calls = self._state.env_calls if env == "train" else ()
        return list(self._workers.episodes(env, players, count, purpose, env_calls=calls, **fields))

    def _call_back(self, row: dict[str, Any], episodes: Sequence[Episode]) -> dict[str, Any]:
        state, earlier = self._state, len(self._state.env_calls)
        for callback in self._config.callbacks:
            callback(self.run, metrics := NumericMetrics(as_row(row)), episodes)
            row = metrics.whole()
        if state.state:  # So that it reads the same with or without a resume in between.
            plain = as_json(state.state, "The values in run.state")
            state.state.clear()
            state.state.update(plain)
        # Once checkpointed, a call that fails would fail every resume, so a new method is tried.
        calls = state.env_calls
        if any(all(new[0] != old[0] for old in calls[:earlier]) for new in calls[earlier:]):
            self._play("train", 1, Purpose.PROBE, max_steps=1)
        return row

    def _failures(self, results: Sequence[RolloutResult]) -> dict[str, float]:
        self._state.env_failures += sum(result.failures for result in results)
        if any(result.restarted for result in results):
            self._warn_once(
                "Some unfinished episodes could not be rebuilt by replay, so new ones were "
                "started, and this run is no longer exactly repeatable. Replay needs envs "
                "that each follow a seed, and episodes no longer than recovery_steps."
            )
        return {"env_failures": self._state.env_failures} if self._settings.env_retries else {}

    def _keep_if_best(self, score: float, iteration: int) -> None:
        best, by = self._state.best, "evaluation" if self._settings.eval_every else "training"
        # A mean over the first few episodes to end says little, so it is never held on to.
        settled = by == "evaluation" or len(self._state.recent) == RECENT_EPISODES
        if not best or best["by"] != by or not best["settled"] or score >= best["score"]:
            about = {"score": score, "by": by, "settled": settled, "iteration": iteration}
            self._state.best = about | self._learner.policy_file()

    def _check_repeatable(self) -> None:
        env = self._workers.envs["train"]
        is_ours = not (env.agents or env.takes_own_step)
        is_elsewhere = self._config.collect or self._source.is_offline
        if self._state.iteration or is_elsewhere or is_ours or not env.is_seedable:
            return
        with self._interrupts.allowed():
            if not self._workers.is_repeatable(self._learner.players(0, 1)):
                self._warn_once(NOT_REPEATABLE)

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:  # Each of these says that the run cannot be repeated.
            log.warning(message)
        self._has_warned = True

    def _checkpoint_is_due(self) -> bool:
        every, state = self._config.checkpoint_every, self._state
        is_late = time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds
        return state.iteration % every == 0 if every else is_late

    def _checkpoint(self) -> None:
        state = vars(self._state) | {"cursors": self._source.state_dict()}
        state["ahead"] = self._ahead and (
            self._learner.save_players(self._ahead[0]),
            self._ahead[1],
        )
        if unfinished := self._state.unfinished:
            batches = [batch.to_data() for batch in unfinished["batches"]]
            state["unfinished"] = {"row": as_row(unfinished["row"]), "batches": batches}
        self._folder.sync()
        for name, data in self._learner.reports().items():
            write_atomically(self._folder.path / name, data)
        parts = self._learner.policy_file(), self._learner.state_dict(), state
        checkpoints.save(self._folder.path, *parts, self._settings.keep_checkpoints)
        self._saved, self._saved_at = self._position(), time.monotonic()

    def _position(self) -> tuple[int, bool]:
        return self._state.iteration, not self._state.unfinished

    def _rescue(self, error: BaseException) -> None:
        """Saves what can be saved of a run that is ending early."""
        try:
            if self._can_checkpoint and self._position() > self._saved:
                self._checkpoint()
        except FlameError as second:
            if str(second) != str(error):
                log.warning("%s", second)
        if self._saved[0] and not isinstance(error, KeyboardInterrupt):  # The caller reports those.
            self._folder.say_stopped()
