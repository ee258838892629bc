"""flame-rl."""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from timeit import timeit

import gymnasium
import numpy as np
import psutil
from protocol import CORES, HORIZON, OFF_POLICY, POPULATION, Turns, rate, serve

import flame_rl
from flame_rl.data.replay import ReplayStepReader, ReplayStorage
from flame_rl.spaces import trees
from flame_sdk import Runner

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "rl"))


class Untrained:
    """Takes every step into the driver, and learns nothing."""

    Settings = flame_rl.Settings

    def __init__(self, settings, task):
        self.actor = task.make_actor(log_std=0.0)

    def update(self, experience, progress):
        return {}


class Sleeping(gymnasium.Wrapper):
    def __init__(self, seconds, env="CartPole-v1"):
        super().__init__(gymnasium.make(env))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return self.env.step(action)


def train(algorithm, env, watch, workers=CORES, backend="local", **settings):
    with tempfile.TemporaryDirectory() as out, started(workers, backend) as runner:
        arguments = {"steps": 10**12, "callbacks": [watch], "runner": runner} | settings
        return flame_rl.train(algorithm, env, out=out, quiet=True, **arguments).metrics


def timed(algorithm, env, **settings):
    """With `overlap`, a turn's first rollouts were collected beforehand, and do not count."""
    turns = Turns(free=settings.get("overlap", "scale" in settings))

    def take_turns(run, metrics, episodes):
        if metrics["iteration"] < 3:  # Compiling is left out.
            return
        earlier = run.metrics[-1]["env_steps"] if run.metrics else 0
        if not turns(metrics["env_steps"] - earlier):
            run.stop()

    train(algorithm, env, take_turns, **settings)


def started(workers, backend):
    """A Runner whose executors are all up, which on a cluster takes some seconds."""
    runner = Runner(workers=workers, backend=backend)
    pid = runner.service(os.getpid)
    while len(set(runner.get([runner.submit(pid, affinity=k) for k in range(workers)]))) < workers:
        time.sleep(0.1)
    return runner


def collection(env, envs, **settings):
    work = {"groups": CORES, "horizon": HORIZON, "normalize_observations": False} | settings
    timed(Untrained, env, envs=envs, **work)


def own_loop(env, envs, episodes, **settings):
    from model import collect_episode

    collection(env, envs, collect=collect_episode, episodes_per_iteration=episodes, **settings)


def first_episode(backend):
    """Seconds from the start of this process."""
    with Runner(workers=1, backend=backend) as runner:
        flame_rl.collect("CartPole-v1", episodes=1, runner=runner)
        return time.time() - psutil.Process().create_time()


def ppo(env, **settings):
    timed("ppo", env, envs=16, horizon=128, epochs=10, minibatch=64, activation="tanh", **settings)


def default_ppo(env, **settings):
    timed("ppo", env, **settings)


def atari_ppo(env, **settings):
    """The work that with_sb3.atari_ppo gives its peer."""
    work = {"envs": 16, "horizon": 64, "epochs": 4, "minibatch": 256, "groups": CORES}
    timed("ppo", f"atari:{env}", **work, standardize_pixels=False, **settings)


def random_atari(env, envs):
    """Whole games, each from a seeded reset, as `collect` gives them."""
    with started(CORES, "local") as runner:
        seeds = itertools.count()

        def play():
            games = flame_rl.collect(f"atari:{env}", None, 2 * envs, next(seeds), runner=runner)
            return sum(map(len, games))

        rate(play)


def edited_cheetah(env, envs, is_edited):
    stock = Path(gymnasium.__file__).parent / "envs/mujoco/assets/half_cheetah.xml"
    Path("own.xml").write_text(stock.read_text().replace('totalmass="14"', 'totalmass="16"'))
    collection(env, envs, env_kwargs={"xml_file": os.path.abspath("own.xml")} if is_edited else {})


def replay_memory(env, steps):
    """Gigabytes that the driver grows by while it fills a DQN's replay."""
    sizes, work = [], {"steps": steps, "warm_up": steps, "checkpoint_seconds": 10**6}
    train("dqn", f"atari:{env}", lambda *_: sizes.append(megabytes()[0]), **work)
    return (sizes[-1] - sizes[0]) * 2**20 / 1e9


def slow_ppo(env, step_seconds, scale):
    kwargs = {"seconds": step_seconds, "env": env}
    timed("ppo", Sleeping, env_kwargs=kwargs, scale=scale, workers=scale)


def off_policy(env, algorithm, **settings):
    """The work that with_sb3.off_policy gives its peer."""
    work = OFF_POLICY[algorithm] | {"envs": 4, "horizon": 16, "warm_up": 0, "n_step": 1}
    work |= {"hidden": (256, 256), "normalize_observations": False, "capacity": 100_000}
    if algorithm == "dqn":
        work |= {"double": False, "dueling": False, "compress_values": False, "target_every": 100}
    timed(algorithm, env, **work, **settings)


def evolution(env):
    timed("ars", env, population=POPULATION, groups=CORES)


def many_agents(env, envs, **settings):
    """Four episodes of 25 steps for each env."""
    collection(env, envs, episodes_per_iteration=4 * envs, **settings)


def league(env, frozen):
    """With that many frozen policies, each with weights of its own, and no new snapshots."""
    policies = dict.fromkeys(f"frozen_{number}" for number in range(frozen - 1))
    league = {"win_rate": 1, "patience": 10**9}
    timed("ppo", env, policies=policies, league=league, envs=128, groups=CORES, horizon=16)


def time_to(env, target, seed):
    """Wall seconds, start-up included, until the last 20 episodes average `target`."""
    with tempfile.TemporaryDirectory() as out:
        run = flame_rl.train("ppo", env, seed=seed, stop_return=target, out=out, quiet=True)
    seconds, last = time.time() - psutil.Process().create_time(), run.metrics[-1]
    return {
        "seconds": seconds,
        "steps": last["env_steps"],
        "reached": last["return_mean"] >= target,
        "fresh": flame_rl.evaluate(run.policy, env, 100, seed).mean,
    }


def sleeping(workers, step_seconds, **settings):
    """One env in each group, and one group for each executor."""
    work = {"groups": workers, "workers": workers, "env_kwargs": {"seconds": step_seconds}}
    collection(Sleeping, workers, **work, **settings)


def driver_cost(seconds, **where):
    """For a group of 32 HalfCheetahs: the driver's CPU seconds, and an executor's seconds."""
    marks = []

    def mark(run, metrics, episodes):
        marks.append(time.process_time())
        if run.metrics and metrics["seconds"] - run.metrics[0]["seconds"] > seconds:
            run.stop()

    rows = train(Untrained, "HalfCheetah-v5", mark, envs=256, groups=8, horizon=HORIZON, **where)
    groups = 8 * (len(rows) - 1)
    collecting = sum(row["collect_seconds"] for row in rows[1:]) * where["workers"]
    return (marks[-1] - marks[0]) / groups, collecting / groups


def prioritized(sizes):
    """Microseconds to draw 256 HalfCheetah steps, read them and set priorities, for each size."""
    rng, batch = np.random.default_rng(0), flame_rl.collect("HalfCheetah-v5", episodes=4, workers=0)
    row = trees.take({name: batch.table[name] for name in ("observations", "rewards")}, slice(1))
    replays = [ReplayStorage(size, row, exponent=0.6) for size in sizes]
    for replay, size in zip(replays, sizes, strict=True):
        while len(replay) < size:
            replay.add(batch)

    def draw(replay):
        sample = replay.sample(256, 1, 0.99, 0.4, rng)
        ReplayStepReader(replay, sample.window.ravel(), 0).read("observations", 0)
        replay.update_priorities(sample, rng.exponential(size=256))

    rounds = [[timeit(lambda r=r: draw(r), number=500) / 500e-6 for r in replays] for _ in range(7)]
    return np.transpose(rounds).tolist()


def megabytes():
    """Resident in the driver, and in its largest executor."""
    driver = psutil.Process()
    executor = max(child.memory_info().rss for child in driver.children(recursive=True))
    return driver.memory_info().rss / 2**20, executor / 2**20


def memory(env, envs):
    sizes, work = [], {"envs": envs, "groups": CORES, "horizon": HORIZON, "iterations": 5}
    train(Untrained, env, lambda *_: sizes.append(megabytes()), **work)
    return sizes[-1][1]


def long_run(env, steps, overlap):
    """Memory after each tenth of a PPO run with default settings."""
    sizes = []

    def weigh(run, metrics, episodes):
        if metrics["env_steps"] >= steps * (len(sizes) + 1) / 10:
            sizes.append(megabytes())

    train("ppo", env, weigh, steps=steps, overlap=overlap)
    return sizes


if __name__ == "__main__":
    serve(globals())
