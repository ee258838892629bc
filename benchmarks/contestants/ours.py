"""flame-rl, through its public interface."""

import sys
import tempfile
import time
from pathlib import Path

import psutil
from protocol import CORES, HORIZON, serve

import flame_rl

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "rl"))


class Untrained:
    """Takes every step into the driver, and learns nothing."""

    Settings = flame_rl.Settings

    def __init__(self, settings, task):
        self.actor = task.make_actor(log_std=0.0)

    def update(self, experience, progress):
        return {}


def train(algorithm, env, watch, workers=CORES, **settings):
    with tempfile.TemporaryDirectory() as out:
        arguments = {"steps": 10**12, "callbacks": [watch], "workers": workers} | settings
        return flame_rl.train(algorithm, env, out=out, quiet=True, **arguments).metrics


def timed(algorithm, env, seconds, **settings):
    def stop_in_time(run, metrics, episodes):
        if run.metrics and metrics["seconds"] - run.metrics[0]["seconds"] > seconds:
            run.stop()

    first, *_, last = train(algorithm, env, stop_in_time, **settings)
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def collection(env, envs, seconds, **settings):
    work = {"groups": CORES, "horizon": HORIZON, "normalize_observations": False} | settings
    return timed(Untrained, env, seconds, envs=envs, **work)


def own_loop(env, envs, seconds, episodes):
    from model import collect_episode

    return collection(env, envs, seconds, collect=collect_episode, episodes_per_iteration=episodes)


def ppo(env, seconds):
    return timed("ppo", env, seconds, envs=16, horizon=128, epochs=10, minibatch=64)


def time_to(env, target, seed, limit):
    """Wall seconds, start-up included, until the last 20 episodes or more average `target`."""
    start = psutil.Process().create_time()
    metrics = train("ppo", env, lambda *_: None, steps=10**6, seed=seed, stop_return=target)
    last = metrics[-1]
    reached = last["return_mean"] >= target
    return {"seconds": time.time() - start, "steps": last["env_steps"], "reached": reached}


def memory(env, envs, iterations=5):
    """Resident megabytes of the driver, and of the largest executor, after each iteration."""
    driver, sizes = psutil.Process(), []

    def weigh(*_):
        executor = max(child.memory_info().rss for child in driver.children(recursive=True))
        sizes.append((driver.memory_info().rss / 2**20, executor / 2**20))

    train(Untrained, env, weigh, iterations=iterations, envs=envs, groups=CORES, horizon=HORIZON)
    return sizes[-1][1]


if __name__ == "__main__":
    serve(globals())
