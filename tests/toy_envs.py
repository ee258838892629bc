"""Small envs whose every step can be predicted, and the plain loop that plays them. No torch."""

import gymnasium
import numpy as np
from gymnasium import spaces

from flame_rl import Episode


def collect_episode(env, policy, seed):
    obs, info = env.reset(seed=seed)
    episode = Episode(obs, info)
    while not episode.done:
        action = policy.act(obs, info=info)
        obs, reward, terminated, truncated, info = env.step(action)
        episode.add(action, obs, reward, terminated, truncated, info)
    return episode


class Counter(gymnasium.Env):
    """Shows first, first + 1, ... in one array that it reuses. Step t pays t."""

    def __init__(self, length=3, ending="terminated", first=0, spread=0):
        self.observation_space = spaces.Box(-1000, 1000, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.length, self.ending, self.first, self.spread = length, ending, first, spread
        self.shown = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.end = 0, self.length + self.np_random.integers(self.spread + 1)
        self.shown[0] = self.first
        return self.shown, {}

    def step(self, action):
        assert self.t < self.end, "stepped after its end"
        self.t += 1
        self.shown[0] += 1
        over = bool(self.t == self.end)
        flags = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.shown, float(self.t), *flags, {"t": self.t, "note": "text"}


class Faulty(Counter):
    """Passes the result of step 7 through `spoil`."""

    def __init__(self, spoil, length=10):
        super().__init__(length)
        self.spoil = spoil

    def step(self, action):
        result = super().step(action)
        return self.spoil(*result) if self.t == 7 else result


def replacing(field, value):
    return lambda *result: (*result[:field], value, *result[field + 1 :])


FAULTS = {
    "returned 4 value.*old Gym": lambda o, r, terminated, _, info: (o, r, terminated, info),
    r"observation has shape \(2,\), but its space has \(1,\)": replacing(0, np.zeros(2)),
    r"observation\[0\] is NaN": replacing(0, np.array([np.nan], np.float32)),
    r"observation\[0\] is infinite": replacing(0, np.array([1e300])),
    "observation is None": replacing(0, None),
    "reward is NaN": replacing(1, float("nan")),
    "reward is infinite": replacing(1, np.float32("-inf")),
    "reward is None": replacing(1, None),
    r"reward is \[1, 2\]": replacing(1, [1, 2]),
    r"reward is \(1, \[2\]\)": replacing(1, (1, [2])),
    "terminated is None": replacing(2, None),
    "truncated is {}": replacing(3, {}),
    "info is None": replacing(4, None),
}


class Noise(gymnasium.Env):
    """Random observations and rewards, for 1 to 6 steps. It refuses actions outside its space.

    With `masked`, the info has a mask of that many choices for each discrete part of the action.
    """

    def __init__(self, seen=None, action_space=None, masked=()):
        self.observation_space = spaces.Box(-5, 5, (3,)) if seen is None else seen
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 7)
        return self.observe(self.observation_space), self.info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.left -= 1
        reward = self.np_random.normal()
        return self.observe(self.observation_space), reward, self.left == 0, False, self.info()

    def observe(self, space):
        """From the env's own generator, since `sample` overflows for some wide integer Boxes."""
        rng = self.np_random
        if isinstance(space, spaces.Dict):
            return {key: self.observe(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self.observe, space))
        if isinstance(space, spaces.Box):
            low, high = (np.clip(b.astype(float), -255, 255) for b in (space.low, space.high))
            return np.asarray(rng.uniform(low, high), space.dtype)
        if isinstance(space, spaces.MultiBinary):
            return rng.integers(2, size=space.shape, dtype=space.dtype)
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.asarray(space.start + rng.integers(counts), space.dtype)[()]

    def info(self):
        parts = [self.np_random.permutation(n) <= self.np_random.integers(n) for n in self.masked]
        return {"action_mask": np.concatenate(parts)} if parts else {}


class FewLegal(gymnasium.Env):
    """3 of 1,500 actions are legal, and another is an error. None is legal after the end."""

    def __init__(self, source="info", stuck_after=4):
        self.source, self.stuck_after = source, stuck_after
        self.action_space = spaces.Discrete(1500)
        self.observation_space = spaces.Box(0, 4, (1,), np.float32)
        if source != "info":
            parts = {"t": self.observation_space, "action_mask": spaces.MultiBinary(1500)}
            self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action], f"{action} is not legal"
        self.t += 1
        observation, info = self.observe()
        return observation, action / 1500, self.t == 4, False, info

    def observe(self):
        self.mask = np.zeros(1500, np.int8)
        self.mask[self.np_random.choice(1500, 3, replace=False)] = self.t < self.stuck_after
        shown, mask = np.array([self.t], np.float32), {"action_mask": self.mask}
        if self.source == "info":
            return shown, mask
        return {"t": shown, **mask}, mask if self.source == "both" else {}


class Cue(gymnasium.Env):
    """One step, which pays 1 for naming the side that the observation shows."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.show(), {}

    def step(self, action):
        return self.show(), self.pay(action), True, False, {}

    def show(self):
        return self.side

    def pay(self, action):
        return float(action == self.side)


class ImageCue(Cue):
    """A bright spot, somewhere in the left or the right half of a noisy image."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)

    def show(self):
        image = self.np_random.integers(40, size=(12, 12, 3), dtype=np.uint8)
        row, column = self.np_random.integers(9), self.np_random.integers(3) + 6 * self.side
        image[row : row + 3, column : column + 3] = 255
        return image


class NestedCue(Cue):
    """The side lies deep in the observation, and each part of the action earns a third."""

    observation_space = spaces.Dict(
        noise=spaces.Box(0, 1000, (2,)), deep=spaces.Tuple([spaces.Discrete(2, start=-7)])
    )
    action_space = spaces.Tuple(
        [spaces.Discrete(2, start=5), spaces.Tuple([spaces.Box(10, 20), spaces.MultiBinary(1)])]
    )

    def show(self):
        return {"noise": self.np_random.uniform(0, 1000, 2), "deep": (self.side - 7,)}

    def pay(self, action):
        choice, (level, bit) = action
        near = 1 - abs(float(level[0]) - (12, 18)[self.side]) / 6
        return (near + (choice == 5 + self.side) + float(bit[0] == self.side)) / 3


class Recall(Cue):
    """Shows the side only at the reset, and pays for naming it at the last step."""

    observation_space = spaces.Discrete(3)
    length = 3

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.t += 1
        return 2, self.pay(action) * (self.t == self.length), self.t == self.length, False, {}


class Line(gymnasium.Env):
    """A walk to a goal on 0 to 7, at a cost of 1 for any step that misses it. `pit` ends it too."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 7, (1,)), desired_goal=spaces.Box(0, 7, (1,))
    )

    def __init__(self, continuous=False, pit=None, limit=6):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.pit, self.limit = pit, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.at, self.goal) = 0, self.np_random.choice(8, (2, 1), replace=False)
        return self.show(), {}

    def step(self, action):
        self.t, self.at = self.t + 1, np.clip(self.at + (1 if action > 0 else -1), 0, 7)
        reached = bool(self.at == self.goal)
        over = reached or bool(self.at == self.pit)
        return self.show(), reached - 1.0, over, self.t == self.limit, {"is_success": reached}

    def show(self):
        return {"achieved_goal": np.float32(self.at), "desired_goal": np.float32(self.goal)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(achieved_goal[0] != desired_goal[0])

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])
