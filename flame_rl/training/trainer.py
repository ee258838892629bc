"""The training loop, which is the same for every algorithm and every kind of env."""

import logging
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from flame_rl.algorithms import schedules
from flame_rl.data.batch import Episodes
from flame_rl.data.episode import Episode
from flame_rl.errors import ContractError, InputError
from flame_rl.naming.imports import path_of
from flame_rl.rollout.request import RolloutResult
from flame_rl.seeding import Purpose, derive, seeded
from flame_rl.storage import checkpoints
from flame_rl.storage.files import write_atomically
from flame_rl.storage.run_folder import RunFolder
from flame_rl.storage.scores import Score
from flame_rl.training.config import RunConfig
from flame_rl.training.hints import Hints
from flame_rl.training.interrupts import InterruptGuard
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.protocols import Learner, Pause, RolloutPlan, Source
from flame_rl.training.reporting import (
    InfoMetrics,
    NumericMetrics,
    TrainState,
    as_row,
    reward_metrics,
    timing_metrics,
)
from flame_rl.training.returns import TrainingReturns
from flame_rl.training.run import Run
from flame_rl.training.run_envs import NEVER_ENDS, NOT_REPEATABLE, RunEnvs
from flame_rl.training.scoring import Scorer
from flame_rl.training.values import as_json
from flame_sdk import FlameError

AGAINST_BLOW_UPS = (
    "Lower the model's timestep, use the integrator implicitfast, give joints some armature, or "
    "limit the actuators' forces."
)
_CUT_BY_EVALUATION = (
    "An evaluation has borrowed a training env, whose episode could not be replayed and was cut. "
    "If few episodes end, evaluate less often, or give an eval_env."
)
_MOST_BLOWN_UP, _FEWEST_BLOWN_UP = 0.1, 20
"""The share of episodes that stops a run, once there are enough to tell."""

log = logging.getLogger("flame")


class Trainer:
    """Repeats `_iterate` until the run is finished, and checkpoints it on the way."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        envs: RunEnvs,
        source: Source,
        learner: Learner,
        state: TrainState,
        overlaps: bool,
    ) -> None:
        self._config, self._folder, self._settings = config, folder, envs.settings
        self._envs, self._source, self._learner, self._state = envs, source, learner, state
        envs.calls, envs.params = state.env_calls, state.env_params
        self._tried = _kinds_of_change(state.env_params, state.env_calls)
        """The envs' parameters and methods that a callback has used."""
        self._overlaps, self._is_in_flight = overlaps, False
        self._next_plan = None
        """With `overlap`, that of the next iteration's rollouts."""
        self._results: list[RolloutResult] | None = None
        """Those of that plan, once they have been waited for."""
        if saved := state.next_rollouts:
            acting = learner.load_acting(saved["acting"])
            self._next_plan = RolloutPlan(**saved)._replace(acting=acting)
        rows = folder.open_metrics(state.iteration - bool(state.unfinished))
        self.run = Run(folder.path, self._settings, rows, state, learner)
        self._can_checkpoint = True
        """False while an update or a callback has the state half changed."""
        self._has_warned, self._info = False, InfoMetrics(self._settings.info_keys)
        self._scorer = Scorer(envs, learner, state)
        envs.before_lending = self._free_envs
        self._returns = TrainingReturns(state, self._settings.horizon)
        self._flaws = set(envs.infos["train"].flaws)
        self._schedules = schedules.given_in(self._settings)
        is_judged = source.envs and not envs.infos["train"].agents  # A game's returns may sum to 0.
        limit = self._settings.max_episode_steps or envs.infos["train"].limit
        steps_to_limit = 2 * limit * self._settings.envs  # A first episode may be staggered.
        self._hints = Hints(bool(config.init), steps_to_limit) if is_judged else None

    def train(self, display: ProgressDisplay, pause: Pause) -> None:
        config, state, self.run._env = self._config, self._state, self._envs.infos["train"]
        self.run._scorer = self._scorer
        self._began, self._pause_at = time.monotonic() - state.seconds, pause.at
        display.begin(state.env_steps, state.progress(config))
        with display, InterruptGuard() as self._interrupts:
            self._checkpoint()
            try:
                if not state.is_due_to_stop(config, pause.at):
                    self._check_repeatable()
                while not state.is_due_to_stop(config, pause.at):
                    if not state.unfinished:
                        self._iterate()
                    self._finish_iteration()
                    display.report(self.run.metrics[-1], state.progress(config))
                    if self._hints:
                        self._hints.look(self.run.metrics, state.progress(config))
                    if self._checkpoint_is_due() or state.is_due_to_stop(config, pause.at):
                        self._checkpoint()
                if pause.is_scored and self._source.envs:
                    with self._interrupts.allowed():
                        self.run._played = self._scorer.play_as_in_training()
                for warning in self._info.unseen():
                    log.warning("%s", warning)
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                self.run._env = self.run._scorer = None

    def _iterate(self) -> None:
        """Weights → rollouts on executors → update → metrics."""
        state, source, learner = self._state, self._source, self._learner
        progress, start = state.progress(self._config), time.perf_counter()
        with self._interrupts.allowed():
            plan = self._next_plan or self._plan()
            results = self._collect(plan)
        if any(x.ages is None and self._envs.never_ends("train", x) for x in results):
            raise InputError(NEVER_ENDS)
        self._check_blow_ups(results)
        collected = time.perf_counter() - max(result.learn_seconds for result in results)
        self._can_checkpoint = False
        source.advance(results)
        state.iteration += 1
        row = self._returns.add(results, plan.task_id) | reward_metrics(results)
        row |= self._info.measure(results)
        self._note_faults(results)
        self._is_in_flight, self._results = False, None
        if self._overlaps:  # The next rollouts start now, with the weights from before this update.
            self._next_plan = self._plan()
            if state.progress(self._config) < 1:
                source.submit(self._next_plan, state.iteration)
                self._is_in_flight = True
        if not self._settings.eval_every and (state.recent or state.best):
            self._nominate(Score.of(row, "return_mean"))
        losses, batches = learner.learn(results, plan.acting, state.iteration, progress)
        row |= losses | timing_metrics(results, collected - start)
        row |= {
            f"schedule/{k}": schedules.value_at(x, progress) for k, x in self._schedules.items()
        }
        row["learn_seconds"] = time.perf_counter() - collected
        state.unfinished = {
            "row": row,
            "batches": batches,
            "is_doubtful": self._returns.is_doubtful,
        }
        self._can_checkpoint = True

    def _collect(self, plan: RolloutPlan) -> list[RolloutResult]:
        if not self._is_in_flight:
            self._source.submit(plan, self._state.iteration)
            self._is_in_flight = True
        if self._results is None:
            self._results = self._source.result()
        return self._results

    def _free_envs(self) -> None:
        """Before scarce training envs are lent, they finish the rollouts that are planned."""
        if self._next_plan and self._state.progress(self._config) < 1:
            self._collect(self._next_plan)

    def _plan(self) -> RolloutPlan:
        state = self._state
        acting = self._learner.acting(state.iteration)
        curriculum = len(state.env_calls), state.env_params, self._envs.task_id("train")
        return RolloutPlan(acting, *curriculum, state.progress(self._config), state.lent_calls)

    def _nominate(self, score: Score) -> None:
        """The recent mean shows a fall at once, and the unbiased one is not lifted by luck."""
        unbiased = self._returns.unbiased_mean
        if score.value is None or unbiased is None:
            self._scorer.keep_if_best(score, "training", is_settled=False)
        else:
            lower = score._replace(value=min(score.value, unbiased))
            self._scorer.keep_if_best(lower, "training", is_settled=True)

    def _finish_iteration(self) -> None:
        """Evaluation → callbacks → log. A run that was stopped in evaluation resumes here."""
        state, every, config = self._state, self._settings.eval_every, self._config
        assert state.unfinished
        row, batches = state.unfinished["row"], state.unfinished["batches"]
        spent = state.progress(config)
        is_due = every and (state.iteration % every == 0 or spent >= 1)
        # A search needs a score where it pauses. That one must not change how the run goes on.
        scores = {}
        if is_due or (every and spent >= self._pause_at):
            with self._interrupts.allowed():
                scores = self._scorer.evaluate()
        if spent >= 1 and state.unfinished.get("is_doubtful"):
            with self._interrupts.allowed():
                row |= self._scorer.last_returns()
        state.unfinished, self._can_checkpoint = None, False
        state.seconds = time.monotonic() - self._began
        row |= self._scored(scores, counts=bool(is_due)) | {"seconds": state.seconds}
        if config.callbacks:
            with seeded(derive(self._envs.seed, Purpose.CALLBACK, state.iteration)):
                row = self._call_back(row, batches[0] if len(batches) == 1 else Episodes(batches))
        if self.run._stop and every and not is_due:
            row |= self._scored(self._scorer.evaluate(), counts=True)
        row["iteration"], goal = state.iteration, config.stop_return
        may_reach = goal is not None and (is_due or not every)
        if self.run._stop or (may_reach and self._scorer.has_reached(cast(float, goal), row)):
            state.stopped_under = [config.steps, config.iterations, config.stop_return]
        row = as_row(row)
        self._folder.append(row)
        self.run.metrics.append(row)
        self._can_checkpoint = True

    def _scored(self, scores: dict[str, Any], counts: bool) -> dict[str, Any]:
        """The metrics that follow from an evaluation, which may be none."""
        state = self._state
        if counts:
            score = Score.of(scores | {"iteration": state.iteration}, "eval_return_mean")
            self._scorer.keep_if_best(score, "evaluation", is_settled=score.value is not None)
        may_fail = self._settings.env_retries or state.env_failures
        failures = {"env_failures": state.env_failures} if may_fail else {}
        return self._source.metrics(scores) | scores | failures

    def _call_back(self, row: dict[str, Any], episodes: Sequence[Episode]) -> dict[str, Any]:
        state, earlier_calls = self._state, len(self._state.env_calls)
        for callback in self._config.callbacks:
            metrics = NumericMetrics(as_row(row))
            goes_on = callback(self.run, metrics, episodes)
            if goes_on is False or goes_on is np.False_:
                log.warning("%s returned False, which stops the run.", path_of(callback))
                self.run.stop()
            row = metrics.whole()
        if state.state:  # So that it reads the same with or without a resume in between.
            plain = as_json(state.state, "The values in run.state")
            state.state.clear()
            state.state.update(plain)
        self._envs.params = state.env_params
        if state.env_calls and not earlier_calls:
            self._say_if_calls_leave_engine()
        # Once checkpointed, a change that fails would fail every resume, so a new one is tried.
        used = _kinds_of_change(state.env_params, state.env_calls[earlier_calls:])
        if self._envs.scarce("train"):
            self._envs.check_calls(state.env_calls[earlier_calls:])
        elif not used <= self._tried:
            self._tried |= used
            self._scorer.play("train", 1, Purpose.PROBE, max_steps=1)
        return row

    def _say_if_calls_leave_engine(self) -> None:
        env = self._envs.infos["train"]
        if not env.takes_own_step and (env.params is None or self._envs.loop):
            log.warning(
                "run.call_envs needs single envs, so this run now leaves %s, and collects more "
                "slowly. A BatchedEnv keeps its speed under run.set_env_params.",
                env.engine,
            )

    def _check_blow_ups(self, results: Sequence[RolloutResult]) -> None:
        """An env in a subprocess has `env_retries` for its limit."""
        state, new = self._state, sum(result.failures for result in results)
        failures = state.env_failures + new
        episodes = state.episodes + state.env_failures + sum(len(x.cut) for x in results)
        is_frequent = failures > _MOST_BLOWN_UP * episodes or new > self._source.envs / 2
        if new and failures >= _FEWEST_BLOWN_UP and is_frequent and not self._settings.env_retries:
            raise ContractError(
                f"The simulation has blown up in {failures:,} of {episodes:,} episodes, {new:,} of "
                f"them in this iteration. {AGAINST_BLOW_UPS}"
            )

    def _note_faults(self, results: Sequence[RolloutResult]) -> None:
        self._state.env_failures += sum(result.failures for result in results)
        for flaw in {x for result in results for x in result.flaws} - self._flaws:
            self._flaws.add(flaw)
            log.warning("%s", flaw)
        has_restarted = any(result.restarted for result in results)
        if has_restarted and self._envs.has_lent:
            if _CUT_BY_EVALUATION not in self._flaws:
                log.warning(_CUT_BY_EVALUATION)
            self._flaws.add(_CUT_BY_EVALUATION)
        elif has_restarted:
            self._warn_once(
                "Some unfinished episodes could not be rebuilt, so new ones were started, and "
                "this run is no longer exactly repeatable. Rebuilding needs unchanged envs that "
                "each follow a seed, and for replay, episodes no longer than recovery_steps."
            )

    def _check_repeatable(self) -> None:
        """At a resume too, since what answers at an env's address may have changed."""
        plays_whole_episodes = self._envs.infos["train"].agents or not self._settings.horizon
        if self._state.iteration and plays_whole_episodes:  # Those are never replayed.
            return
        with self._interrupts.allowed():
            if not self._source.is_repeatable(self._learner.acting(0, 1)):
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
        if plan := self._next_plan:
            acting = self._learner.save_acting(plan.acting)
            state["next_rollouts"] = plan._asdict() | {"acting": acting}
        if unfinished := self._state.unfinished:
            batches = [steps.to_batch().to_data() for steps in unfinished["batches"]]
            state["unfinished"] = unfinished | {
                "row": as_row(unfinished["row"]),
                "batches": batches,
            }
        self._folder.sync()
        for name, data in self._learner.reports().items():
            write_atomically(self._folder.path / name, data)
        curriculum = {"env_params": self._state.env_params, "env_calls": self._state.env_calls}
        parts = self._learner.policy_file() | curriculum, self._learner.state_dict(), state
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


def _kinds_of_change(params: dict[str, Any], calls: Sequence[Any]) -> set[Any]:
    """Each method, and each parameter with the type and the length of its value."""
    sized = {name: len(x) for name, x in params.items() if isinstance(x, list | dict)}
    return {(name, type(x), sized.get(name)) for name, x in params.items()} | {x[0] for x in calls}
