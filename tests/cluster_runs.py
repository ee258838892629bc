"""A short run of PPO on Hopper that pauses for a test, to compare with the same one run locally."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import batched_envs
import flame_rl
import robots

PPO = {"iterations": 12, "envs": 4, "groups": 4, "horizon": 16, "epochs": 1, "hidden": [8]}
TRAIN = f"""
import os, flame_rl
def pause(run, metrics, episodes):
    if str(metrics["iteration"]) in os.environ.get("PAUSES", "").split():
        print("paused", flush=True)
        if input() == "stop":
            raise SystemExit
how = dict({PPO}, overlap="OVERLAP" in os.environ, checkpoint_every=3)
flame_rl.train("ppo", "Hopper-v5", out="run", callbacks=[pause], resume=True, quiet=True, **how)
"""
BATCHED = f"""
import shutil, flame_rl
shutil.copy({batched_envs.__file__!r}, ".")
from batched_envs import Gusty, widen
how = dict({PPO}, iterations=5, eval_every=2, callbacks=[widen], quiet=True)
flame_rl.train("ppo", Gusty, **how, out="local", backend="local", workers=0)
flame_rl.train("ppo", Gusty, **how, out="cluster", backend=BACKEND, workers=2)
"""
"""A BatchedEnv with a curriculum, in one process and on the back end that BACKEND names."""
ROBOT = f"""
import shutil, tempfile, flame_rl
shutil.copy({robots.__file__!r}, ".")
from robots import Hop, push_harder, write_model
elsewhere = tempfile.TemporaryDirectory()
how = dict({PPO}, iterations=5, callbacks=[push_harder], quiet=True)
how["env_kwargs"] = dict(model=write_model(elsewhere.name))
flame_rl.train("ppo", Hop, **how, out="local", backend="local", workers=0)
flame_rl.train("ppo", Hop, **how, out="cluster", backend=BACKEND, workers=2)
"""
"""Likewise a MujocoTask, whose model is outside the project."""
SHARDED = f"""
import flame_rl
how = dict({PPO}, shards=4, iterations=5, quiet=True)
flame_rl.train("ppo", "Hopper-v5", **how, out="local", backend="local", workers=0)
flame_rl.train("ppo", "Hopper-v5", **how, out="cluster", backend=BACKEND, workers=2)
"""


@functools.cache
def _local_weights(overlap):
    with tempfile.TemporaryDirectory() as out:
        flame_rl.train("ppo", "Hopper-v5", out=out, workers=1, quiet=True, overlap=overlap, **PPO)
        return safetensors.numpy.load_file(Path(out, "policy.safetensors"))


def read_to(process, words):
    lines = []
    while not lines or words not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def finish(process, status=0, answer="\n"):
    """Lets it go on from a pause, and returns the rest of its output."""
    output = process.communicate(answer)[0]
    assert process.returncode == status, output
    return output


def assert_trained_as_locally(process, project, overlap=False):
    output = finish(process)
    assert "no longer exactly repeatable" not in output
    weights = safetensors.numpy.load_file(project / "run" / "policy.safetensors")
    np.testing.assert_equal(weights, _local_weights(overlap))
    return output
