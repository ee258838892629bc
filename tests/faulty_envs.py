"""Small envs for tests of long runs: one that is easy to learn, and ways for any env to fail."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np


def note(journal, word):
    with open(journal, "a") as file:
        file.write(f"{word} {os.getpid()}\n")


def notes(journal):
    """The (word, process id) pairs that have been noted so far."""
    lines = Path(journal).read_text().splitlines() if Path(journal).exists() else []
    return [(word, int(pid)) for word, pid in map(str.split, lines)]


def claim(path):
    """True for just one of all who find this file."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False


class Match(gymnasium.Env):
    """Shows a bit, its step and its level, and pays 1 for repeating the bit."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, length=10, pay=1.0):
        self.action_space = gymnasium.spaces.Discrete(2)
        self.length, self.pay, self.level = length, pay, 0

    def set_level(self, level):
        self.level = level

    def raise_level(self, by):
        self.level += by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.steps = self.pay * (action == self.bit), self.steps + 1
        return self.observe(), float(reward), self.steps >= self.length, False, {}

    def observe(self):
        self.bit = int(self.np_random.integers(2))
        return np.array([self.bit, self.steps, self.level], np.float32)


class Uneven(Match):
    """Half of its episodes take 1 step, and half take 60. Each step pays 1."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 60 if self.bit else 1
        return result

    def step(self, action):
        return super().step(self.bit)


class Unseeded(Match):
    def observe(self):
        return super().observe() + np.float32([0, 0, np.random.default_rng().random()])


class Forking(Match):
    """Each step forks a child, which takes the other action and returns."""

    def step(self, action):
        if child := os.fork():
            os.waitpid(child, 0)
        return super().step(action if child else 1 - action)


class Journaled(Match):
    """Notes when it is built and closed."""

    def __init__(self, journal, **settings):
        super().__init__(**settings)
        self.journal = journal
        note(journal, "built")

    def close(self):
        note(self.journal, "closed")


class Flaky(Journaled):
    """Raises on 1% of its steps, and hangs on a few."""

    def step(self, action):
        luck = self.np_random.random()
        if luck < 0.01:
            note(self.journal, "raised")
            raise RuntimeError("the solver diverged")
        if luck > 0.998:
            note(self.journal, "hung")
            time.sleep(3600)
        return super().step(action)


class Tripwire(gymnasium.Wrapper):
    """Fails at step `at` of an episode: once each time the file `armed` is made, or else always."""

    def __init__(self, env, how, journal, armed=None, at=4):
        super().__init__(gymnasium.make(env) if isinstance(env, str) else env())
        self.how, self.journal, self.armed, self.at = how, journal, armed, at

    def reset(self, **kwargs):
        self.count = 0
        self.fail_if_due()
        return super().reset(**kwargs)

    def step(self, action):
        self.count += 1
        self.fail_if_due()
        return super().step(action)

    def fail_if_due(self):
        if self.count != self.at or (self.armed and not claim(self.armed)):
            return
        note(self.journal, self.how)
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "exit":
            os._exit(17)
        if self.how == "hang":
            time.sleep(3600)
        raise RuntimeError("the solver diverged")


class WithServer(Match):
    """Starts a daemon, as a simulator's client does, and never stops it."""

    def __init__(self, journal):
        super().__init__()
        command = [sys.executable, "-IS", "-c", "import time; time.sleep(3600)"]
        server = subprocess.Popen(command, start_new_session=True)
        with open(journal, "a") as file:
            file.write(f"server {server.pid}\n")
