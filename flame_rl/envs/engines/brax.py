"""Steps a Brax env for a whole group in one compiled call, on JAX's default device."""

import functools
import inspect
import json
import os
from typing import Any

import numpy as np

from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import InputError
from flame_rl.spaces import Array, Tree, from_tree, trees, unbounded
from flame_sdk.internal import suggest

# Else the first executor on a GPU takes most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax as jax
from brax import envs
from gymnasium import spaces

_EPISODE_STEPS = 1000


class BraxEngine(Engine):
    """A compiled call has one size, so it works out every slot and keeps only the chosen ones."""

    kind = "Brax"
    size_matters = True

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        compiled, limit = compile_env(spec)
        self._compiled = compiled
        self._actions = np.zeros((size, compiled.action_size), np.float32)
        actions = spaces.Box(-1, 1, (compiled.action_size,))
        seen = from_tree(trees.tree_map(lambda x: unbounded(*x.shape), compiled.shapes.obs))
        super().__init__(spec, size, seen, actions, limit)
        self._state = jax.tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), compiled.shapes)

    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        keys = self.seeds.astype(np.uint32)
        self._state = self._compiled.reset(self._state, keys, self._chosen(slots))
        return _rows(self._state.obs, slots), {}

    def _step(self, slots: Array, actions: Array) -> StepResult:
        self._actions[slots] = actions
        state = self._state = self._compiled.step(self._state, self._actions, self._chosen(slots))
        observations, rewards, ended = _rows((state.obs, state.reward, state.done), slots)
        out_of_time = self.out_of_time(slots)
        return StepResult(observations, {}, rewards.astype(np.float64), ended > 0, out_of_time)

    def _chosen(self, slots: Array) -> Array:
        return np.isin(np.arange(len(self.seeds)), slots)


class _Compiled:
    def __init__(self, env: Any) -> None:
        self.action_size = env.action_size
        self.shapes = jax.eval_shape(env.reset, jax.random.PRNGKey(0))

        def only_chosen(change: Any) -> Any:
            def apply(state: Any, argument: Any, chosen: Any) -> Any:
                # Brax's envs write to the dicts of the state that they are given.
                new = change(jax.tree.map(lambda x: x, state), argument)
                return jax.tree.map(
                    lambda a, b: jax.numpy.where(chosen, a, b).astype(b.dtype), new, state
                )

            return jax.jit(jax.vmap(apply))

        self.reset = only_chosen(lambda _, seed: env.reset(jax.random.PRNGKey(seed)))
        self.step = only_chosen(env.step)


def compile_env(spec: EnvSpec) -> tuple[_Compiled, int]:
    """Also gives its time limit."""
    task, kwargs = spec.name.removeprefix("brax:"), dict(spec.kwargs)
    limit = max(kwargs.pop("max_episode_steps", _EPISODE_STEPS), spec.least_limit)
    return _compile(task, json.dumps(kwargs, sort_keys=True)), limit


@functools.cache
def _compile(task: str, arguments: str) -> _Compiled:
    """Groups of one size in one process share the compiled code."""
    if task not in envs._envs:
        raise InputError(f"Brax has no env {task!r}. {suggest(task, envs._envs)}")
    kwargs, known = json.loads(arguments), inspect.signature(envs._envs[task]).parameters
    for name in kwargs.keys() - known.keys():
        raise InputError(f"brax:{task} takes no {name!r} in env_kwargs. {suggest(name, known)}")
    return _Compiled(envs.get_environment(task, **kwargs))


def _rows(tree: Tree, slots: Array) -> Tree:
    return trees.take(jax.device_get(tree), slots)
