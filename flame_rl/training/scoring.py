"""Scores a run's policy on whole episodes, keeps the best one, and says when to stop."""

import logging
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.rollout.request import RECENT_EPISODES, RolloutResult
from flame_rl.seeding import Purpose
from flame_rl.storage.scores import OF_EPISODES, Score
from flame_rl.training.evaluation import Evaluation, evaluation_of
from flame_rl.training.protocols import Learner
from flame_rl.training.reporting import TrainState, successes_of
from flame_rl.training.run_envs import NEVER_ENDS, RunEnvs

_FIRST_FRESH_EPISODE = 2**24
"""Past those that every evaluation plays."""

log = logging.getLogger("flame")


class Scorer:
    """Training episodes are played by many versions of a policy, so they only nominate one."""

    def __init__(self, envs: RunEnvs, learner: Learner, state: TrainState) -> None:
        self._envs, self._learner, self._state = envs, learner, state
        self._eval_env = "eval" if "eval" in envs.infos else "train"
        self._has_warned = False

    def play(self, env: str, count: int, purpose: Purpose, **fields: Any) -> list[RolloutResult]:
        acting = self._learner.acting(self._state.iteration, count)
        if env == "train" and self._envs.scarce(env):
            self._state.lent_calls = len(self._state.env_calls)
        results = list(self._envs.episodes(env, acting, count, purpose, **fields))
        self._state.env_failures += sum(result.failures for result in results)
        return results

    def evaluate(self) -> dict[str, Any]:
        """The metrics `eval_...`: of the deterministic actions, always on the same seeds."""
        count = self._envs.settings.eval_episodes
        metrics = self._score(self._eval_env, count, deterministic=True)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def evaluation(self, count: int, deterministic: bool) -> Evaluation:
        """For `Run.evaluate`. It has no bearing on the best policy or on `stop_return`."""
        self._envs.params = self._state.env_params
        how = {"deterministic": deterministic, "returns_only": True}
        results = self.play(self._eval_env, count, Purpose.EVALUATION, **how)
        if any(self._envs.never_ends(self._eval_env, result) for result in results):
            raise InputError(NEVER_ENDS)
        return evaluation_of(results)

    def play_as_in_training(self) -> dict[str, Any]:
        """Training's metrics, from fresh whole episodes of the latest policy alone."""
        envs, iteration = self._envs, self._state.iteration
        how: Any = {"first": _FIRST_FRESH_EPISODE + iteration * RECENT_EPISODES}
        if envs.loop or envs.infos["train"].agents or not envs.settings.horizon:
            how |= {"own_loop": bool(envs.loop), "max_steps": envs.step_cap("train")}
        return self._score("train", RECENT_EPISODES, **how)

    def last_returns(self) -> dict[str, Any]:
        """In place of training's means, where those would end a run on its short episodes alone.

        It gives none if that could take more steps than the run has, or envs are scarce.
        """
        envs, state = self._envs, self._state
        limit = envs.settings.max_episode_steps or envs.infos["train"].limit
        is_scarce = envs.settings.one_env or envs.scarce("train")
        if is_scarce or not 0 < RECENT_EPISODES * limit <= state.env_steps:
            return {}
        played = self.play_as_in_training()
        means = {name: played[name] for name in OF_EPISODES if name in played}
        return means | {"return_episodes": played["episodes"], "return_since": state.iteration}

    def keep_if_best(self, score: Score, by: str, is_settled: bool) -> None:
        """A policy whose score is not settled is held only until the next."""
        state, best = self._state, self._state.best
        is_rival = best and best["settled"] and (best["by"], best["task"]) == (by, score.task)
        if best and is_rival and not (is_settled and score.value >= best["score"]):
            return
        about: dict[str, Any] = {
            "score": score.value,
            "by": by,
            "settled": is_settled,
            "iteration": score.newest,
        }
        about |= {"task": score.task, "episodes": score.episodes, "env_params": state.env_params}
        state.best = about | {"calls": len(state.env_calls)} | self._learner.policy_file()

    def has_reached(self, goal: float, row: dict[str, Any]) -> bool:
        """Whether the latest policy has, on the task as it is now. It may add to the row."""
        state, evaluates = self._state, bool(self._envs.settings.eval_every)
        score = Score.of(row, "eval_return_mean" if evaluates else "return_mean")
        if score.value is None or score.value < goal:
            return False
        if evaluates and score.task == self._envs.task_id(self._eval_env):
            return True
        if evaluates:
            mean = row["policy_return_mean"] = self.evaluate()["eval_return_mean"]
        elif score.episodes < RECENT_EPISODES or state.env_steps < state.next_stop_check:
            return False
        else:
            played = self.play_as_in_training()
            mean = row["policy_return_mean"] = played["return_mean"]
            # So that these checks never take more steps than training does.
            state.next_stop_check = state.env_steps + int(RECENT_EPISODES * played["length_mean"])
        return bool(mean is not None and mean >= goal)

    def _score(self, env: str, count: int, **fields: Any) -> dict[str, Any]:
        results = self.play(env, count, Purpose.EVALUATION, returns_only=True, **fields)
        returns = np.concatenate([result.returns for result in results])
        lengths = np.concatenate([result.lengths for result in results])
        counted, successes = ~np.isnan(returns), successes_of(results)
        if any(self._envs.never_ends(env, result) for result in results):
            counted[:] = False
            if not self._has_warned:
                log.warning(NEVER_ENDS)
            self._has_warned = True
        metrics: dict[str, Any] = {"return_mean": None, "length_mean": lengths.mean().item()}
        if counted.any():
            metrics["return_mean"] = returns[counted].mean().item()
            metrics["return_std"] = returns[counted].std().item()
            metrics["length_mean"] = lengths[counted].mean().item()
            if successes is not None:
                metrics["success_rate"] = successes[counted].mean().item()
        task_id = self._envs.task_id(env)
        return (
            metrics | {"episodes": int(counted.sum())} | ({"task_id": task_id} if task_id else {})
        )
