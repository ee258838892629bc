"""The examples of reinforcement learning, as their READMEs run them, on short budgets."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio

import flame_rl
from flame_rl.viz import rendering

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *flags, **how):
    command = [sys.executable, "-m", "flame_rl", "run", EXAMPLES / example, *flags]
    return subprocess.check_output(command, text=True, **how)


def figures(output):
    return [float(x) for x in re.findall(r"-?\d+\.?\d*", output.splitlines()[-1])]


def test_reinforce_solves_cartpole():
    assert figures(run("rl", "--plot").rpartition("The learning curve")[0])[-1] > 450


def test_own_env_and_network_learn_with_a_package_that_is_not_installed():
    assert not importlib.util.find_spec("pymunk")
    trained, untrained = figures(run("own_env", "--steps", "20k"))
    assert trained < untrained / 2


def test_a_batched_env_is_learned_through_its_curriculum():
    level, landed = figures(run("batched_env", "--steps", "100k"))
    assert level >= 5
    assert landed > 80


def test_the_quadruped_trains_and_is_exported():
    speed, score, _ = figures(run("quadruped", "--steps", "70k"))
    assert speed > 0.5  # An untrained one scores 280 by standing still, but earns no faster task.
    assert score > 100
    assert list(Path().rglob("policy.onnx"))


def test_td3_swings_the_pendulum_up(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "td3")
    run = flame_rl.train("td3:TD3", "Pendulum-v1", steps=20_000, workers=0, quiet=True)
    assert flame_rl.evaluate(run.policy, "Pendulum-v1", 100, workers=0).mean > -200


def test_a_memory_beats_none():
    without, recurrent = figures(run("memory", "--steps", "20k"))
    assert without < 60 < recurrent


def test_fine_tuning_a_clone_beats_its_controller():
    controller, clone, tuned = figures(run("imitation"))
    assert 1.5 * controller < clone
    assert tuned > max(controller, clone)


def test_hindsight_solves_what_plain_replay_does_not():
    without, hindsight = figures(run("goals"))
    assert without < 20 < 90 < hindsight


def test_an_evolved_policy_is_shown_moving():
    run("evolution/train.py", "--steps", "100k")
    drawing = {"MUJOCO_GL": next(x for x in rendering.backends() if not rendering.fault(x))}
    run("evolution/show.py", "--steps", "5", "--gif", "a.gif", env=os.environ | drawing)
    assert len(imageio.mimread("a.gif")) == 5


def test_cooperation_beats_chance():
    trained, random = figures(run("cooperation", "--steps", "25k"))
    assert -30 < random < trained - 4  # Standing still gains 3.


def test_connect_four_is_played_to_its_end():
    output = run("connect_four", "--steps", "10k", input="9\n" + "1\n2\n3\n4\n5\n6\n7\n" * 30)
    assert "Choose one of 1, 2, 3" in output
    assert output.splitlines()[-1] in ("You win.", "You lose.", "A draw.")
