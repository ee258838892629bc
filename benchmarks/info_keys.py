"""Measures the CPU time that 12 numbers under `info_keys` add to a step of default PPO.

    scripts/dev python benchmarks/info_keys.py

The runs take turns in this process. Run it with nothing else running.
"""

import statistics
import tempfile
import time

import gymnasium
import numpy as np
from records import table

import flame_rl

TERMS = [f"term{number}" for number in range(12)]
FORMS = {"none": [], "12 in one dict": ["terms"], "12 keys": TERMS}
ROUNDS = 5


class Robot(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (45,))
    action_space = gymnasium.spaces.Box(-1, 1, (12,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(45, np.float32), {}

    def step(self, action):
        self.steps += 1
        terms = dict.fromkeys(TERMS, 0.5)
        return np.zeros(45, np.float32), 1.0, False, self.steps == 400, {"terms": terms, **terms}


def microseconds(keys, envs):
    marks = []

    def mark(run, metrics, episodes):
        marks.append((time.process_time(), metrics["env_steps"]))

    with tempfile.TemporaryDirectory() as out:
        how = {"steps": 20_000, "epochs": 1, "workers": 0, "quiet": True, "out": out}
        flame_rl.train("ppo", Robot, info_keys=keys, envs=envs, callbacks=[mark], **how)
    seconds, steps = np.diff(marks, axis=0).T
    return 1e6 * np.median(seconds / steps)


def main():
    rows = []
    for envs in (16, 64):
        rounds = [{k: microseconds(keys, envs) for k, keys in FORMS.items()} for _ in range(ROUNDS)]
        for name in FORMS:
            added = [each[name] - each["none"] for each in rounds]
            step = statistics.median(each[name] for each in rounds)
            spread = f"{statistics.median(added):.1f} ({min(added):.1f} to {max(added):.1f})"
            rows.append([envs, name, f"{step:.1f}", spread])
    print(table(["Envs, in 4 groups", "info_keys", "A step, µs", "Added"], rows))


if __name__ == "__main__":
    main()
