"""Envs that raise, hang, die or are scarce."""

import functools
import itertools
import os
import signal
import time
from collections import Counter
from pathlib import Path

import gymnasium
import psutil
import pytest

import flame_rl
from drivers import drive, wait_until
from faulty_envs import Flaky, Forking, Journaled, Match, Tripwire, WithServer, notes
from flame_rl.errors import ContractError
from flame_runner.errors import ExecutorLostError, TaskError
from flame_sdk import Runner
from small_runs import after, checkpoints, collect_episode, outcome, train

ONE = {"envs": 1, "groups": 1}


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def armed(tmp_path):
    return tmp_path / "armed"


def count(journal):
    return Counter(word for word, _ in notes(journal))


def most_alive(journal):
    """The most envs that any one process has held at once."""
    changes = {}
    for word, pid in notes(journal):
        changes.setdefault(pid, []).append(1 if word == "built" else -1)
    return max(max(itertools.accumulate(steps)) for steps in changes.values())


def test_an_env_that_raises_on_one_step_in_100_and_sometimes_hangs_is_learned(journal):
    settings = {"horizon": 100, "iterations": 12, "lr": 0.02, "epochs": 4, "minibatch": 50}
    settings |= {"gamma": 0.5, "step_timeout": 0.5, "env_retries": 5}
    run = train(functools.partial(Flaky, journal), **ONE, **settings)
    faults = count(journal)
    assert faults["raised"] >= 5
    assert faults["hung"] >= 1
    assert run.metrics[-1]["env_failures"] >= 6
    assert run.metrics[0]["return_mean"] < 7
    assert run.metrics[-1]["return_mean"] > 9


@pytest.mark.parametrize(
    ("how", "loop"), [("raise", None), ("exit", None), ("raise", collect_episode)]
)
def test_a_failed_episode_is_kept_as_cut_and_counted(how, loop, journal, armed):
    seen = []
    run = train(
        functools.partial(Tripwire, Match, how, journal, armed),
        **ONE,
        horizon=10,
        episodes_per_iteration=2,
        collect=loop,
        env_retries=1,
        callbacks=[after(1, armed.touch), lambda run, metrics, episodes: seen.append(episodes)],
    )
    cut = seen[1][0]
    assert (len(cut), cut.terminated, cut.truncated) == (3, False, False)
    assert cut.observations[:, 1].tolist() == [0, 1, 2, 3]
    assert [row["env_failures"] for row in run.metrics] == [0, 1, 1, 1]
    assert run.metrics[-1]["length_mean"] == 10


def test_a_hung_env_is_rebuilt_with_its_curriculum_and_its_children_are_ended(journal, armed):
    servers, alive, levels = Path("servers").absolute(), [], []

    def watch(run, metrics, episodes):
        alive.append([pid for _, pid in notes(servers) if psutil.pid_exists(pid)])
        levels.append(episodes[-1].observations[-1, 2])
        if metrics["iteration"] == 1:
            run.call_envs("raise_level", 3)

    env = functools.partial(Tripwire, lambda: WithServer(servers), "hang", journal, armed)
    callbacks = [watch, after(2, armed.touch)]
    train(env, **ONE, horizon=10, step_timeout=1, env_retries=3, callbacks=callbacks)
    assert count(journal) == {"hang": 1}
    assert alive[0][0] not in alive[-1]
    assert levels == [0, 3, 3, 3]
    assert not any(psutil.pid_exists(pid) for _, pid in notes(servers))


def test_a_step_that_never_returns_is_a_timeout_that_names_the_episode(journal):
    env = functools.partial(Tripwire, Match, "hang", journal)
    with pytest.raises(ContractError, match=r"step 4 of the episode with seed \d+.*than 2 s"):
        train(env, **ONE, step_timeout=2, workers=1)
    assert not any(psutil.pid_exists(pid) for _, pid in notes(journal))


def test_an_env_that_fails_every_time_stops_the_run_with_its_traceback(journal):
    env = functools.partial(Tripwire, Match, "raise", journal, at=0)
    with pytest.raises(ContractError, match=r"(?s)fail_if_due.*solver diverged.*env_retries is 2"):
        train(env, **ONE, env_retries=2)
    assert count(journal) == {"raise": 3}


def test_an_executor_that_exits_every_time_stops_the_run_and_names_the_status(journal):
    with pytest.raises(ExecutorLostError, match=r"(?s)iteration 1.*status 17"):
        train(
            functools.partial(Tripwire, Match, "exit", journal), **ONE, workers=1, recovery_steps=0
        )
    assert count(journal) == {"exit": 4}


def test_an_error_in_a_late_iteration_leaves_a_checkpoint_of_the_one_before(journal, armed):
    env = functools.partial(Tripwire, Match, "raise", journal, armed)
    with pytest.raises(TaskError, match="the solver diverged"):
        train(env, callbacks=[after(2, armed.touch)])
    assert checkpoints() == [0, 2]


def test_guarding_a_healthy_env_changes_no_weight():
    guarded = train(**ONE, step_timeout=60)
    assert outcome(guarded.folder) == outcome(train(**ONE, out="alone").folder)


def test_one_env_holds_each_executor_to_one_in_probing_training_and_evaluation(journal):
    env = functools.partial(Journaled, journal)
    settings = {"eval_env": env, "eval_every": 2, "eval_episodes": 9, "one_env": True, "envs": 3}
    for workers in (0, 2):
        run = train(env, **settings, out=f"run{workers}", workers=workers)
    flame_rl.evaluate(run.policy, env, 20, workers=0, one_env=True)
    assert len({pid for _, pid in notes(journal)} - {os.getpid()}) == 2
    assert most_alive(journal) == 1
    assert outcome("run0") == outcome("run2")


@pytest.mark.parametrize("changes", [{}, {"workers": 1}, ONE | {"env_retries": 1}], ids=str)
def test_envs_are_closed_when_a_run_fails(changes, journal):
    changes = changes | {"eval_every": 1, "eval_episodes": 1}
    with pytest.raises(ZeroDivisionError):
        train(functools.partial(Journaled, journal), callbacks=[after(2, lambda: 1 / 0)], **changes)
    assert count(journal)["built"] == count(journal)["closed"] > 0


def test_envs_are_closed_when_a_run_on_the_callers_runner_ends(journal):
    with Runner(workers=2) as runner:
        train(functools.partial(Journaled, journal), runner=runner)
        wait_until(lambda: count(journal)["built"] == count(journal)["closed"] > 4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_guarded_env_is_closed_when_the_driver_is_stopped_during_a_step(number, journal):
    class Slow(Journaled):
        def step(self, action):
            if self.steps == 5:
                os.kill(int(Path("driver").read_text()), number)
                time.sleep(0.3)
            return super().step(action)

        def close(self):
            time.sleep(0.1)
            super().close()

    def main():
        Path("driver").write_text(str(os.getpid()))
        train(lambda: Slow(journal), envs=1, env_retries=1)

    assert drive(main).status == -number
    assert count(journal)["built"] == count(journal)["closed"]


def test_a_failure_that_is_retried_is_shown_once_and_then_counted(caplog, capsys):
    class Mistyped(Match):
        def step(self, action):
            result = super().step(action)
            if result[0][1] == 2:
                raise KeyError("a typo")
            return result

    train(Mistyped, **ONE, horizon=4, iterations=1, env_retries=1, quiet=False)
    assert caplog.text.count("KeyError: 'a typo'") == 1
    assert "env failures 2" in capsys.readouterr().out


def test_a_group_whose_every_step_fails_goes_on_to_its_retry_limit():
    class Broken(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1"))

        def step(self, action):
            raise OSError("no licence")

    with pytest.raises(ContractError, match=r"(?s)no licence.*env_retries is 12"):
        flame_rl.train("ppo", Broken, horizon=2, iterations=9, env_retries=12, workers=0, **ONE)


def test_a_child_that_a_hosted_env_forks_does_not_answer_for_it():
    settings = {"envs": 1, "iterations": 2, "step_timeout": 60}
    assert outcome(train(Forking, **settings).folder) == outcome(train(out="b", **settings).folder)
