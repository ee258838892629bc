"""`check`: a run's own set-up and a few episodes, with no training and no run folder."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.data.hindsight import RewardCheck
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import ContractError, InputError
from flame_rl.launch.assembly import RunParts, assemble, load_algorithm
from flame_rl.seeding import Purpose
from flame_rl.spaces import trees
from flame_rl.training.config import RunConfig
from flame_rl.training.protocols import RolloutPlan
from flame_rl.training.reporting import InfoMetrics
from flame_rl.training.run_envs import NOT_REPEATABLE
from flame_rl.training.trainer import AGAINST_BLOW_UPS
from flame_sdk import ExecutorLostError, TaskError

_SECONDS = 1.0
"""About how long each episode may take."""
_FIRST_STEPS, _MOST_STEPS, _EPISODES = 10, 2000, 4
_BREACHES = (ContractError, InputError, TaskError, ExecutorLostError)


@dataclass
class CheckReport:
    """The result of `check`. Print it.

    Attributes:
        breaches: What would stop a run, or keep it from recovering exactly, each with its remedy.
        warnings: What a run would go on with, but not as the env's author may expect.
        guesses: What a run would take the env and the network for.
        path: What would step the envs, or "" if the check did not get so far.
        steps_per_second: Of one env with the untrained policy, or None.
        is_repeatable: Whether a seeded reset repeated itself, or None.
    """

    env: str
    breaches: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    path: str = ""
    steps_per_second: float | None = None
    is_repeatable: bool | None = None

    @property
    def ok(self) -> bool:
        return not self.breaches

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("path", self.path)] if self.path else []
        rows += [("guess", x) for x in self.guesses]
        if self.steps_per_second:
            rows.append(("speed", f"{self.steps_per_second:,.0f} steps a second, for one env"))
        if self.is_repeatable is not None:
            rows.append(("repeats", "yes, from a seed" if self.is_repeatable else "no"))
        rows += [("warning", x) for x in self.warnings] + [("BREACH", x) for x in self.breaches]
        lines = [f"  {name:<9}" + text.replace("\n", "\n" + " " * 11) for name, text in rows]
        verdict = "It is ready to train." if self.ok else "Fix that, and check it again."
        return "\n".join([self.env, *lines, verdict])


def run_checks(config: RunConfig, where: Mapping[str, Any]) -> CheckReport:
    """Mistakes in the call itself are raised, and those of the env or the network are reported."""
    kind = load_algorithm(config.algorithm).Settings
    from flame_rl.training import resolve  # Only now, since it imports torch.

    parsed = config.parsed(kind)
    parsed.with_code(), resolve.settings_with(parsed, kind, {}), parsed.run_settings(kind)
    given = {k: v for k, v in parsed.settings.items() if k in ("env_kwargs", "engine")}
    report = CheckReport(EnvSpec(config.env, **given).name)

    def play() -> None:
        with assemble(config, where, is_new=True) as parts:
            parts.learner.start(Path(config.init).expanduser() if config.init else None)
            _Trial(parts, report).run()

    _attempt(play, report)
    return report


class _Trial:
    def __init__(self, parts: RunParts, report: CheckReport) -> None:
        self._parts, self._report, self._envs = parts, report, parts.envs
        self._steps = self._seconds = 0.0
        self._has_ended, self._blow_ups = False, 0
        self._infos = InfoMetrics(parts.envs.settings.info_keys)
        self._reward_check = RewardCheck()

    def run(self) -> None:
        report, envs, parts = self._report, self._envs, self._parts
        stepper, source = envs.infos["train"].engine, parts.source
        if parts.config.collect:
            stepper = "your loop"
        elif stepper in ("gymnasium", "PettingZoo"):
            stepper = f"its own step, through {stepper}"
        layout = f"has {source.envs} env(s) in {source.groups} group(s)"
        report.path = (
            f"{stepper}; training {layout if source.envs else 'steps it only to evaluate'}"
        )
        report.guesses, warnings = parts.prepare_acting()
        report.breaches += envs.infos["train"].flaws
        report.warnings = [warning for warning in warnings if warning not in report.breaches]
        report.guesses += self._policy_lines()
        for number in range(_EPISODES + 2):
            if number < 2:  # The first builds the env, and so is not timed.
                self._steps = self._seconds = 0
            _attempt(functools.partial(self._play, number), report)
        if report.ok and envs.infos["train"].is_on_device:
            _attempt(self._collect_on_device, report)
        if report.ok and "eval" in envs.infos:
            _attempt(self._evaluate, report)
        if report.ok:
            report.steps_per_second = self._steps / self._seconds
            report.warnings += self._infos.unseen()
            if not (
                self._has_ended or envs.infos["train"].limit or envs.settings.max_episode_steps
            ):
                report.warnings.append(
                    "No episode ended in this check. If none ever does, set max_episode_steps."
                )
            acting = parts.learner.acting(0, 1)
            report.is_repeatable = envs.is_repeatable(acting, min(200, self._cap()))
            if not report.is_repeatable:
                report.warnings.append(NOT_REPEATABLE)

    def _policy_lines(self) -> list[str]:
        lines = []
        for name, (spec, weights) in self._parts.learner.acting(0, 1).policies.items():
            chain = " -> ".join(map(repr, spec.pipelines.env_to_policy)) or "no connectors"
            network = {"own": "your network", "cnn": "the CNN"}.get(spec.network.kind, "the MLP")
            if weights:
                lines.append(f"The policy {name}".strip() + f" has {chain}, and {network}.")
        return lines

    def _play(self, number: int) -> None:
        """Until one has been timed, it is a few steps, which show how many there is time for."""
        envs, loop = self._envs, self._parts.config.collect
        how: Any = {"max_steps": self._cap(), "own_loop": bool(loop), "first": number}
        how["mirrors"] = envs.options.symmetry
        how["info_metrics"] = envs.settings.info_keys
        results = list(
            envs.episodes("train", self._parts.learner.acting(0, 1), 1, Purpose.PROBE, **how)
        )
        self._infos.measure(results)
        for batch in [*results[0].batches.values()][:1] if self._parts.has_her else ():
            before, after = (trees.take(batch.to_batch().table, x) for x in np.s_[:-1, 1:])
            goals = [x["observations"]["desired_goal"] for x in (before, after)]
            reached = after["observations"]["achieved_goal"]
            computed = envs.score_goals(reached, goals[0], after["infos"])[0]
            self._reward_check(before["rewards"], computed, *goals)
        if results[0].failures and envs.settings.env_retries:
            self._report.warnings.append(
                f"The env failed in episode {number + 1}, and was rebuilt."
            )
        elif results[0].failures:
            self._blow_ups += 1
            text = f"The simulation blew up in episode {number + 1}. {AGAINST_BLOW_UPS}"
            if self._blow_ups > 1:  # In so few episodes, that is more than training allows.
                raise ContractError(text)
            self._report.warnings.append(text)
        self._has_ended |= results[0].steps < how["max_steps"]
        self._steps += results[0].steps
        self._seconds += results[0].seconds

    def _collect_on_device(self) -> None:
        source = self._parts.source
        source.submit(RolloutPlan(self._parts.learner.acting(0), 0, {}, ""), 0)
        self._report.warnings += [flaw for result in source.result() for flaw in result.flaws]

    def _evaluate(self) -> None:
        acting = self._parts.learner.acting(0, 1)
        list(self._envs.episodes("eval", acting, 1, Purpose.PROBE, max_steps=self._cap()))

    def _cap(self) -> int:
        affordable = int(_SECONDS * self._steps / self._seconds) if self._seconds else 0
        return min(max(affordable, _FIRST_STEPS), _MOST_STEPS, self._envs.step_cap("train"))


def _attempt(action: Callable[[], None], report: CheckReport) -> None:
    """Notes a breach, unless one has been met that differs from it only in its numbers."""
    try:
        action()
    except _BREACHES as error:
        text = str(error)
    except Exception as error:
        if not hasattr(error, "__notes__"):  # Else it is the network's.
            raise
        text = " ".join([f"{type(error).__name__}: {error}.", *error.__notes__])
    else:
        return
    if all(_without_numbers(text) != _without_numbers(known) for known in report.breaches):
        report.breaches.append(text)


def _without_numbers(text: str) -> str:
    return re.sub(r"[-\d.]+", "", text)
