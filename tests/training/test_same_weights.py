"""One seed gives one result, whatever runs it and whatever befalls it."""

import functools
import os
import signal

import pytest

import flame_rl
import small_runs
from drivers import drive
from faulty_envs import Tripwire, notes
from flame_rl.algorithms import ALGORITHMS
from flame_rl.connectors import FrameStack
from flame_sdk import Runner
from small_runs import after, checkpoints, collect_episode, outcome, signal_after, tensors
from toy_envs import Line
from toy_games import Nim

SHARED = {"envs": 6, "groups": 3, "hidden": (8,), "iterations": 5}
REPLAY = {"horizon": 8, "warm_up": 50, "capacity": 150, "minibatch": 16, "intensity": 2}
MEMORY = {"memory_size": 6, "sequence": 4}
RECORDED = "a folder of random episodes"
OFFLINE = {"data": RECORDED, "steps_per_iteration": 5, "minibatch": 16, "eval_every": 1}
OWN = {
    "ppo": {"horizon": 8, "epochs": 2, "minibatch": 16},
    "reinforce": {"baseline": True, "episodes_per_iteration": 6},
    "distill": {"horizon": 8, "minibatch": 16, "teacher": "a run with a memory"},
    "dqn": REPLAY | {"prioritized": True, "target_every": 5, "connectors": [FrameStack(2)]},
    "sac": REPLAY | {"env": "Pendulum-v1"},
    "crossq": REPLAY | {"env": "Pendulum-v1", "critic_hidden": (8,), "n_step": 2},
    "flashsac": REPLAY | {"env": "Pendulum-v1", "critic_hidden": (8,)},
    "bc": OFFLINE,
    "iql": OFFLINE | {"env": "Pendulum-v1", "n_step": 2},
    "r2d2": REPLAY | MEMORY | {"burn_in": 6},
    "rnnsac": REPLAY | MEMORY | {"memory": "gru"},
    "es": {"population": 8, "episodes_per_candidate": 2},
    "ars": {"population": 10, "hidden": (), "env": "Pendulum-v1"},
    "pgpe": {"population": 8, "memory": "gru", "memory_size": 4},
}
"""What an algorithm needs besides, to learn something within five short iterations."""
CASES = {name: {"algorithm": name} for name in ALGORITHMS} | {
    "own loop": {"algorithm": "reinforce", "collect": collect_episode},
    "recurrent ppo": {"algorithm": "ppo", "memory": "lstm", **MEMORY},
    "league": {"algorithm": "ppo", "env": Nim, "league": {"games": 4, "patience": 2}},
    "overlap and bf16": {"algorithm": "ppo", "overlap": True, "precision": "bf16"},
    "overlap with replay": {"algorithm": "sac", "overlap": True},
    "overlap in a league": {
        "algorithm": "ppo",
        "env": Nim,
        "league": {"patience": 2},
        "overlap": True,
    },
    "steered by KL": {"algorithm": "ppo", "desired_kl": 1e-4, "target_kl": 1e-5},
    "demos": {"algorithm": "sac", "demos": RECORDED, "prioritized": True},
    "her and demos": {"algorithm": "dqn", "env": Line, "her": True, "demos": RECORDED, "n_step": 3},
    "scale": {"algorithm": "ppo", "scale": 3},
    "agents with replay": {"algorithm": "dqn", "env": Nim, "mapping": {0: "a", 1: ["a", "b"]}},
}


class TrippingNim(Nim):
    def __init__(self, how, journal, armed):
        self.how, self.journal, self.armed, self.count, self.at = how, journal, armed, 0, 0

    def step(self, action):
        Tripwire.fail_if_due(self)
        return super().step(action)


@pytest.fixture(scope="module")
def runners():
    with Runner(workers=1) as one, Runner(workers=2) as two, Runner(workers=3) as three:
        yield {1: one, 2: two, 3: three}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The arguments of a run, and the outcome of one that was left alone in this process."""
    own, out = CASES[request.param], tmp_path_factory.mktemp("alone")
    arguments = {"env": "CartPole-v1", "seed": 3, "max_episode_steps": 30, "quiet": True}
    arguments |= SHARED | OWN[own["algorithm"]] | own
    for name in {"data", "demos"} & arguments.keys():
        arguments[name] = tmp_path_factory.mktemp(name)
        flame_rl.collect(arguments["env"], None, 6, out=arguments[name], workers=0)
    if "teacher" in arguments:
        folder = tmp_path_factory.mktemp("teacher")
        arguments["teacher"] = small_runs.train("CartPole-v1", memory="gru", out=folder).folder
    flame_rl.train(**arguments, out=out, workers=0)
    return arguments, outcome(out)


def test_another_seed_gives_other_weights_and_training_changes_them(case):
    arguments, (expected, _) = case
    flame_rl.train(**arguments | {"seed": 4}, out="run", workers=0)
    assert tensors("run") != expected
    first, last = tensors("run", "checkpoints/00000000.safetensors"), tensors("run")
    assert any(first[name] != last[name] for name in last if ".actor." in name)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_the_number_of_executors_changes_nothing(case, runners, workers):
    arguments, expected = case
    flame_rl.train(**arguments, out="run", runner=runners[workers])
    assert outcome("run") == expected


def test_an_executor_killed_in_the_middle_of_an_episode_changes_nothing(case, runners, tmp_path):
    arguments, journal, armed = case[0], tmp_path / "journal", tmp_path / "armed"
    kind = TrippingNim if arguments["env"] is Nim else functools.partial(Tripwire, arguments["env"])
    env = functools.partial(kind, "kill", journal, armed)
    # A wrapped env has no batched engine, so this case has a baseline of its own.
    flame_rl.train(**arguments | {"env": env}, out="alone", workers=0)
    callbacks = [after(2, armed.touch)]
    flame_rl.train(**arguments | {"env": env}, out="run", runner=runners[2], callbacks=callbacks)
    assert [word for word, _ in notes(journal)] == ["kill"]
    assert outcome("run") == outcome("alone")


def test_a_driver_killed_and_resumed_changes_nothing(case):
    arguments, expected = case
    dying = {"callbacks": [signal_after(4)], "checkpoint_every": 2, "workers": 1}
    assert drive(flame_rl.train, **arguments, **dying, out="run").status == -signal.SIGKILL
    assert (checkpoints()[-1], len(small_runs.rows("run"))) == (2, 3)
    small_runs.resume(callbacks=[])
    assert outcome("run") == expected


@pytest.mark.parametrize("engine", ["auto", "gymnasium"])
def test_unfinished_mujoco_episodes_are_rebuilt_exactly(engine, runners, caplog):
    """HalfCheetah never ends early, and touches the ground, so the solver's warm start matters."""
    train = functools.partial(small_runs.train, "HalfCheetah-v5", engine=engine, horizon=30)
    train(out="alone")

    runner = runners[1]
    with_pid = runner.service(os.getpid)
    victim = with_pid().get()
    train(out="lost", runner=runner, callbacks=[after(2, lambda: os.kill(victim, signal.SIGKILL))])
    assert with_pid().get() != victim

    with pytest.raises(KeyboardInterrupt):
        train(out="stopped", callbacks=[signal_after(3, signal.SIGINT)])
    small_runs.resume("stopped", callbacks=[])
    assert outcome("lost") == outcome("stopped") == outcome("alone")
    assert "repeatable" not in caplog.text


def test_an_executor_that_exits_in_the_fifth_episode_changes_nothing(runners, tmp_path):
    exited, train = tmp_path / "exited", functools.partial(small_runs.train, groups=1)
    seen = []

    def loop(env, policy, seed):
        seen.append(seed)
        if len(seen) == 5 and not exited.exists():
            exited.touch()
            os._exit(1)
        return collect_episode(env, policy, seed)

    train(out="alone", collect=collect_episode, episodes_per_iteration=4)
    train(out="run", collect=loop, episodes_per_iteration=4, runner=runners[1])
    assert exited.exists()
    assert outcome("run") == outcome("alone")
