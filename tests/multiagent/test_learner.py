"""Mappings, frozen policies, changes during a run, and learners on executors."""

import functools
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import flame_rl
import small_runs
from flame_rl.rollout import worker
from flame_sdk import FlameError, Runner
from recording import train
from small_runs import outcome, signal_after
from toy_envs import Cue, collect_episode
from toy_games import Nim, Sides, Timetable, swapped

APART = {"same": "x", "other": "y"}
WIDE = functools.partial(
    Timetable, dict.fromkeys(["left_0", "left_1", "wide_0"], (0, 2, "terminated"))
)


def weights(policy):
    return {name: array.tobytes() for name, array in policy._weights.items()}


@pytest.mark.parametrize(
    ("algorithm", "how"), [("ppo", {"lr": 0.01}), ("dqn", {"warm_up": 0, "minibatch": 32})]
)
def test_separate_policies_learn_opposite_things(algorithm, how):
    run = train(algorithm, Sides, mapping=APART, episodes_per_iteration=32, iterations=6, **how)
    players = {agent: flame_rl.load_policy(run.folder, name=name) for agent, name in APART.items()}
    assert flame_rl.evaluate(players, Sides, 20, workers=0).mean == 1
    means = flame_rl.evaluate(players["same"], Sides, 20, workers=0).agent_returns
    assert (means["same"].mean(), means["other"].mean()) == (1, 0)


def test_agents_with_the_same_spaces_share_a_policy():
    run = train("ppo", WIDE, envs=4, horizon=6)
    assert list(run.policies) == ["left", "wide"]
    assert [run.metrics[0][key] for key in ("env_steps", "left/steps", "wide/steps")] == [
        24,
        48,
        24,
    ]


@pytest.mark.slow
def test_the_command_needs_no_more_flags():
    flame = [sys.executable, "-m", "flame_rl"]
    env = ["--env", "mpe2.simple_spread_v4:parallel_env"]
    subprocess.run([*flame, "train", "ppo", *env, "--steps", "100", "--out", "run"], check=True)
    report = subprocess.check_output([*flame, "eval", "run", "--allow-imports", "--json"])
    assert list(json.loads(report)["agent_return_means"]) == ["agent_0", "agent_1", "agent_2"]


def test_only_trained_policies_change():
    stored = small_runs.train(Sides, out="earlier")
    policies = {"x": None, "y": None, "old": "earlier", "dice": "random"}
    mapping = {"same": "x", "other": ["y", "old", "dice"]}
    run = small_runs.train(Sides, policies=policies, mapping=mapping, trained=["x"])
    first = {name: weights(flame_rl.load_policy("run", 0, name=name)) for name in policies}
    assert [name for name in policies if weights(run.policies[name]) != first[name]] == ["x"]
    assert weights(run.policies["old"]) == weights(stored.policy)


def changes(run, metrics, episodes):
    if metrics["iteration"] == 1:
        run.add_policy("copy", "x")
        run.add_policy("new")
        run.set_mapping({"same": ["x", "copy"], "other": "new"})
        run.set_trained(["x", "new"])
        run.call_envs("set_bonus", 10)
    if metrics["iteration"] == 2:
        run.remove_policy("y")
    if metrics["iteration"] == 3:
        run.add_policy("y", "new")
        run.set_mapping(swapped)
        run.set_trained(["y", "copy", "x"])


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_changes_hold_from_the_next_iteration_and_survive_a_resume(stop):
    how = {"mapping": APART, "iterations": 5}
    rows = small_runs.train(Sides, **how, callbacks=[changes], out="alone").metrics
    learners = ["".join(sorted(key[0] for key in row if key.endswith("/steps"))) for row in rows]
    assert learners == ["xy", "nx", "nx", "xy", "xy"]
    assert rows[0]["return_mean"] < 1 < 10 < rows[1]["return_mean"]
    with pytest.raises(KeyboardInterrupt):
        small_runs.train(Sides, **how, callbacks=[changes, signal_after(stop, signal.SIGINT)])
    assert list(small_runs.resume(callbacks=[changes]).policies) == ["x", "copy", "new", "y"]
    assert outcome("run") == outcome("alone")
    assert weights(small_runs.resume().policies["y"]) == weights(flame_rl.load_policy("run"))


def test_frozen_weights_are_fetched_once_and_only_if_they_play(monkeypatch):
    fetched, get = [], worker.get_object
    monkeypatch.setattr(worker, "get_object", lambda ref: fetched.append(ref.key) or get(ref))
    how = {"policies": ["x", "y", "benched"], "mapping": APART, "trained": ["x"]}
    small_runs.train(Sides, **how, episodes_per_iteration=8, gamma=0.9, iterations=5)
    assert len(fetched) == len(set(fetched)) == 5 + 1


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.slow
def test_learners_on_executors_give_the_same_weights_even_if_one_is_killed(algorithm):
    def kill_a_learner(run, metrics, episodes):
        if metrics["iteration"] == 3:
            children = psutil.Process().children(recursive=True)
            learners = [c for c in children if any("torch" in m.path for m in c.memory_maps())]
            killed.append(len(learners))
            os.kill(learners[0].pid, signal.SIGKILL)

    how = {"mapping": APART, "episodes_per_iteration": 8, "iterations": 40, "hidden": [8]}
    how |= {"warm_up": 0, "minibatch": 8, "intensity": 2} if algorithm == "dqn" else {"epochs": 1}
    alone, killed = train(algorithm, Sides, **how, callbacks=[changes]), []
    with Runner(workers=1) as runner:
        callbacks = [changes, kill_a_learner]
        apart = train(algorithm, Sides, **how, callbacks=callbacks, learners=2, runner=runner)
    assert killed == [2]
    assert outcome(apart.folder) == outcome(alone.folder)
    last = "checkpoints/00000040.safetensors"
    assert small_runs.tensors(apart.folder, last) == small_runs.tensors(alone.folder, last)


@pytest.mark.parametrize(
    ("env", "how", "message"),
    [
        (Sides, {"policies": ["x"], "mapping": APART}, "gives other the unknown policy 'y'"),
        (Sides, {"mapping": lambda agent, n: "xy"[n > 80]}, "gives same the unknown policy 'y'"),
        (WIDE, {"mapping": lambda agent, n: "x"}, "gives wide_0 the policy x.*spaces of left_0"),
        (Sides, {"mapping": {"same": "x"}}, "gives other no policy"),
        (Sides, {"mapping": APART | {"sane": "x"}}, "Did you mean 'same'"),
        (Sides, {"policies": ["x", "y"]}, "with mapping="),
        (Sides, {"mapping": APART, "trained": ["z"]}, "no policy 'z'"),
        (Sides, {"policies": {"x": "random"}, "trained": "x"}, "cannot be trained"),
        (Sides, {"collect": collect_episode}, "take no collect="),
        (Cue, {"league": True}, "only to a PettingZoo env"),
        (WIDE, {"league": True}, "a game of two agents"),
        (Nim, {"league": {"patiense": 3}}, "Did you mean 'patience'"),
        (Sides, {"mapping": "{same:x,other:y}"}, "Quote the text"),
        (Nim, {"learner_gpu": 0.5}, "only with learners"),
        (Nim, {"callbacks": [lambda run, *_: run.remove_policy("agent")]}, "0 plays it"),
        (Nim, {"callbacks": [lambda run, *_: run.set_mapping(lambda *_: "agent")]}, "no import"),
    ],
)
def test_mistakes_are_refused_by_name(env, how, message):
    with pytest.raises(ValueError, match=message):
        small_runs.train(env, **how)


def test_an_algorithms_own_setting_keeps_its_name():
    class Own:
        @dataclass(frozen=True, kw_only=True)
        class Settings(flame_rl.Settings):
            league: int = 0

        def __init__(self, settings, task):
            self.actor = task.make_actor()

        def update(self, experience, progress):
            return {}

    assert train(Own, Cue, league=3).settings.league == 3


def test_games_without_a_trained_policy_are_no_part_of_the_mean():
    mapping = {"a": ["x", "random"], "b": "random"}
    row = small_runs.train(Timetable, mapping=mapping, eval_every=1).metrics[-1]
    assert (row["return_mean"], row["eval_return_mean"], "random/steps" in row) == (3, 3, False)
    with pytest.raises(ValueError, match="uses no trained policy"):
        train("ppo", Sides, policies=["x"], mapping=dict.fromkeys(APART, "random"))


def test_a_path_gives_the_policy_of_that_name_and_is_recorded():
    first = small_runs.train(Sides, mapping=APART, out="first")
    small_runs.train(Sides, mapping=APART, policies={"x": None, "y": first.folder})
    assert weights(small_runs.resume(iterations=5).policies["y"]) == weights(first.policies["y"])


def test_evaluation_follows_a_mapping_that_has_moved_on():
    def mapping(agent, episode):
        return np.random.choice(["new", "newer"] if episode >= 8 else ["old"])

    def retire(run, metrics, episodes):
        if metrics["iteration"] == 1:
            run.remove_policy("old")

    how = {"policies": ["new", "newer", "old"], "episodes_per_iteration": 8, "eval_every": 2}
    assert (
        "eval_return_mean"
        in small_runs.train(Sides, mapping=mapping, callbacks=[retire], **how).metrics[-1]
    )


@pytest.mark.parametrize("masked", [0, 1])
def test_each_agent_has_a_mask_or_not(masked):
    class OneMask(Nim):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.stones = 8

        def show_moves(self):
            self.infos = {masked: {"action_mask": [1, 0]}, 1 - masked: {}}

        def step(self, action):
            assert not (action and self.agent_selection == masked)
            super().step(action and int(self.stones > 1))

    assert len(small_runs.train(OneMask).policies) == 2


def test_a_game_that_ignores_its_seed_is_warned_of(caplog):
    class Drifting(Sides):
        def reset(self, seed=None, options=None):
            self.bonus += 1
            return super().reset(seed)

    small_runs.train(Sides, out="steady")
    assert "repeat itself" not in caplog.text
    small_runs.train(Drifting)
    assert caplog.text.count("did not repeat itself") == 1


def test_a_snapshot_of_dqn_has_done_exploring():
    run = train("dqn", Nim, league=True, episodes_per_iteration=4, epsilon=0.25)
    assert run.policies["main@0"]._weights["actor.epsilon"] == 0.25


def test_learners_reserve_shares_of_a_gpu(monkeypatch):
    """The GPU is only declared, so the learners stay on the CPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(FlameError, match=r"needs gpu=1\.5, but there is 1"):
        small_runs.train(Sides, learners=3, learner_gpu=0.5, workers=1)
