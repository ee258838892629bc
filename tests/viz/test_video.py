"""flame eval --video, with no screen."""

import json
import os
import shutil
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pytest

import flame_rl
import robots
from flame_rl.viz.video import record
from recording import train


@pytest.mark.parametrize(
    ("env", "file", "frames"),
    [
        ("Pendulum-v1", "a b.mp4", 9),
        ("HalfCheetah-v5", "new/run.GIF", 9),
        ("mpe2.simple_spread_v4:parallel_env", "many.mp4", 9),
    ],
)
def test_the_first_episode_is_recorded(env, file, frames):
    run = train("ppo", env, envs=2, horizon=8, max_episode_steps=8, lr=0.05)
    command = [sys.executable, "-m", "flame_rl", "eval", run.folder, "--video", file, "--json"]
    command += ["--workers", "0", "--episodes", "1", "--allow-imports"]
    variables = {k: v for k, v in os.environ.items() if k != "DISPLAY"} | {"MUJOCO_GL": "glfw"}
    assert json.loads(subprocess.check_output(command, env=variables))["lengths"] == [8]
    pictures = np.array([picture[..., :3] for picture in imageio.mimread(file, memtest=False)])
    assert len(pictures) == frames
    assert np.abs(pictures[0] - pictures[-1].astype(int)).max() > 50


def test_the_camera_follows_a_robot():
    shutil.copy(robots.__file__, ".")
    run = train(
        "ppo", "robots:Hop", env_kwargs={"model": robots.write_model(), "push": 5.0}, horizon=2
    )
    command = [sys.executable, "-m", "flame_rl", "eval", run.folder, "--video", "hop.mp4"]
    subprocess.run([*command, "--workers=0", "--episodes=1", "--allow-imports"], check=True)
    with imageio.get_reader("hop.mp4") as video:
        assert video.get_meta_data()["fps"] == 67
        frames = np.array(list(video.iter_data())).astype(int)
    assert abs(frames[0] - frames[-1]).max() > 50
    middle = frames[:, 200:280, 280:360]
    assert (middle.max(axis=(1, 2, 3)) - middle.min(axis=(1, 2, 3)) > 50).all()


def test_an_env_that_draws_nothing_is_told_how_to(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    policy = train("ppo", "toy_envs:Cue", envs=2, horizon=4).policy
    with pytest.raises(ValueError, match=r"draws no frames.*rgb_array"):
        record(policy, "toy_envs:Cue", tmp_path / "out" / "cue.gif", {}, 0, True)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("algorithm", ["r2d2", "rnnsac", "pgpe"])
def test_a_built_in_policy_loads_and_acts_without_torch(algorithm):
    folder = train(algorithm, "CartPole-v1", memory="gru", envs=2, max_episode_steps=5).folder
    program = f"""if True:
        import sys
        sys.modules["torch"] = None
        import flame_rl
        print(flame_rl.load_policy({str(folder)!r}).act([0, 1, 0, 1], deterministic=True))"""
    expected = flame_rl.load_policy(folder).act([0, 1, 0, 1], deterministic=True)
    assert int(subprocess.check_output([sys.executable, "-c", program])) == expected
