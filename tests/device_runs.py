"""Small runs with engine="device", and ways to watch what a rollout does."""

import contextlib

import torch
from gymnasium import spaces
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import flame_rl
from batched_envs import Chase, Gusty, widen
from flame_rl.connectors import FrameStack, PreviousAction, PreviousReward
from flame_rl.device.stepping import Stepper
from flame_rl.envs.tensors import graphs
from flame_rl.nn.tracing import _READS, _Writes
from odd_networks import odd

TINY = {"envs": 6, "horizon": 8, "hidden": (8,), "minibatch": 16, "iterations": 5}
REPLAY = {"warm_up": 60, "intensity": 2, "capacity": 150}


class Doors(Chase):
    """It has a Dict observation, with a mask and a key for the critic, and chooses a direction."""

    observation_space, action_space, max_episode_steps = None, spaces.Discrete(4), 9

    def observe(self):
        allowed = self.xp.concat([self.offset > 0, self.offset <= 0], axis=1)
        return {"seen": self.offset[:, :1], "secret": self.offset, "action_mask": allowed}

    def step(self, actions):
        return super().step(self.xp.asarray([[1.0, 0], [0, 1], [-1, 0], [0, -1]])[actions])


class Mirrored(Gusty):
    def mirror(self, observations, actions):
        return -observations, -actions


PAST = [FrameStack(3), PreviousAction(), PreviousReward()]
CASES = {
    "ppo, with a curriculum": {"env": Gusty, "callbacks": [widen]},
    "ppo, looking back": {"env": Doors, "connectors": PAST, "critic_keys": ["secret"]},
    "ppo, recurrent": {"env": Gusty, "memory": "lstm", "memory_size": 4, "sequence": 4},
    "ppo, symmetric": {"env": Mirrored, "symmetry": True},
    "ppo, own network": {"env": Gusty, "network": odd("batch_norm")},
    "ppo, on a stock env": {"env": "CartPole-v1"},
    "sac": {"env": Mirrored, "algorithm": "sac", "n_step": 3, "symmetry": True, **REPLAY},
    "sac, looking back": {"env": Doors, "algorithm": "sac", "connectors": PAST, **REPLAY},
    "crossq": {"env": Gusty, "algorithm": "crossq", "critic_hidden": (8,), **REPLAY},
    "flashsac": {"env": Gusty, "algorithm": "flashsac", "critic_hidden": (8,), **REPLAY},
    "dqn": {"env": Doors, "algorithm": "dqn", "prioritized": True, **REPLAY},
    "r2d2": {"env": Doors, "algorithm": "r2d2", "memory_size": 4, "sequence": 4, **REPLAY},
}


def arguments(env, algorithm="ppo", **changes):
    usual = {"engine": "device", "device": "cpu", "out": "run", "quiet": True}
    return {"algorithm": algorithm, "env": env} | TINY | usual | changes


def train(env, algorithm="ppo", **changes):
    return flame_rl.train(**arguments(env, algorithm, **changes))


def episodes_of(env, algorithm="ppo", **changes):
    """Also gives the run."""
    seen = []
    run = train(env, algorithm, callbacks=[lambda r, m, pieces: seen.extend(pieces)], **changes)
    return seen, run


class _Reads(TorchFunctionMode):
    """Python's ways to a tensor's values."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in {*_READS, "cpu"}:
            self.found.append(name)
        return function(*args, **kwargs or {})


class _Waits(TorchDispatchMode):
    """The operators whose result or shape the host has to wait for."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        is_masked = name.startswith("index") and any(
            x.dtype == torch.bool for x in tree_leaves(args[1]) if isinstance(x, torch.Tensor)
        )
        if is_masked or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.found.append(name)
        return operator(*args, **kwargs or {})


@contextlib.contextmanager
def watching_host_reads():
    found = []
    with _Reads(found), _Waits(found):
        yield found


def count_host_reads(monkeypatch):
    """A list for each step of a rollout from now on, of the host's reads within it."""
    steps, step = [], Stepper.__call__

    def watched(self):
        with watching_host_reads() as found:
            steps.append(found)
            step(self)

    monkeypatch.setattr(Stepper, "__call__", watched)
    return steps


class TapeSegments(TorchDispatchMode):
    """CUDA graphs, on a CPU. A capture has no effect, and a replay runs no Python: it repeats each
    operator on the very tensors that the capture saw."""

    def __init__(self):
        super().__init__()
        self.replayed, self._tape = 0, []

    @contextlib.contextmanager
    def recording(self):
        writes = _Writes()
        with torch.random.fork_rng([]), writes, self:
            yield
        writes.undo()

    def begin(self):
        self._tape = []

    def end(self):
        tape = self._tape

        def replay():
            self.replayed += 1
            for operator, args, kwargs, results in tape:
                again = tree_leaves(operator(*args, **kwargs))
                for old, new in zip(tree_leaves(results), again, strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

        return replay

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        with _disable_current_modes():
            self._tape.append((operator, args, kwargs or {}, results))
        return results


def capture_on_cpu(monkeypatch):
    segments = TapeSegments()
    monkeypatch.setattr(graphs, "segments_for", lambda device: segments)
    return segments
