"""An env's wrappers: the setting that names them, and what is looked for through them."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from flame_rl.envs.games import Game
from flame_rl.errors import InputError
from flame_rl.naming import calls, imports
from flame_rl.spaces import with_blanks
from flame_sdk.internal import suggest


def parse_wrappers(given: Any) -> list[Any]:
    """The setting `wrappers` as a list. Each is text, if text can rebuild it."""
    items = calls.split(given) if isinstance(given, str) else [given] if callable(given) else given
    if not isinstance(items, Sequence | None):
        raise _not_a_wrapper(given)
    return list(map(_as_text, items or ()))


def _as_text(wrapper: Any) -> Any:
    if isinstance(wrapper, str):
        if not imports.is_importable(wrapper):  # As a run records one that it cannot rebuild.
            return wrapper
        if not (arguments := calls.arguments_in(wrapper)):
            raise _not_a_wrapper(wrapper)
        return calls.to_text(calls.name_in(wrapper), *arguments).removesuffix("()")
    if not callable(wrapper):
        raise _not_a_wrapper(wrapper)
    bound = functools.partial(wrapper)
    text = calls.to_text(imports.path_of(bound.func), (), bound.keywords)
    is_faithful = imports.is_importable(text) and not bound.args and calls.arguments_in(text)
    return text.removesuffix("()") if is_faithful else wrapper


def find_wrapper(wrapper: Any, is_vector: bool) -> Callable[[Any], Any]:
    """A function of an env. A name with no module is one of Gymnasium's wrappers."""
    if not isinstance(wrapper, str):
        return imports.find_function("A wrapper", wrapper, "env")  # type: ignore[no-any-return]
    name, (args, kwargs) = calls.name_in(wrapper), calls.arguments_in(wrapper) or ((), {})
    module = imports.import_module(
        "gymnasium.wrappers.vector" if is_vector else "gymnasium.wrappers"
    )
    if ":" not in name and not inspect.isclass(getattr(module, name, None)):
        hint = suggest(name, filter(str.isidentifier, dir(module)))
        hint = hint if hint.startswith("Did you mean") else "Name any other as module:Class."
        raise InputError(f"{module.__name__} has no wrapper {name!r}. {hint}")
    kind = imports.find(name if ":" in name else f"{module.__name__}:{name}")
    try:
        inspect.signature(kind).bind("env", *args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"Cannot build the wrapper {wrapper}: {error}. Give its arguments after the env, as "
            "in TimeLimit(max_episode_steps=100)."
        ) from None
    return lambda env: kind(env, *copy.deepcopy(args), **copy.deepcopy(kwargs))


def _not_a_wrapper(given: Any) -> InputError:
    return InputError(
        f"{given!r:.80} is not a wrapper. Give a list of classes or functions that take an env, or "
        "of text such as my_module:Noisy(std=0.1), with plain arguments."
    )


class BlankKeys(gymnasium.Wrapper):
    """Gives empty arrays for the keys whose spaces are not supported, for HideKeys to drop."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.blanks = with_blanks(env.observation_space)

    def reset(self, **arguments: Any) -> Any:
        return self._blank(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._blank(self.env.step(action))

    def _blank(self, result: Any) -> Any:
        if not (isinstance(result, tuple) and isinstance(result[0], dict)):
            return result  # The engine says what is wrong with it.
        return result[0] | dict.fromkeys(self.blanks, np.zeros(0, np.float32)), *result[1:]


def blanks_of(env: Any) -> dict[str, str]:
    return env.blanks if isinstance(env, BlankKeys) else {}


def layers_of(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | Game) or _wraps(layers[-1]):
        layers.append(layers[-1].env)
    inner = getattr(layers[-1], "unwrapped", layers[-1])
    return layers if inner is layers[-1] else [*layers, inner]


def _wraps(env: Any) -> bool:
    """As PettingZoo's and Gym's wrappers do."""
    inner = getattr(env, "__dict__", {}).get("env")
    return inner is not None and getattr(env, "unwrapped", env) is getattr(inner, "unwrapped", None)


def call_method(env: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a method of the env, or of the outermost of its wrappers that has it.

    Gymnasium's sync and async vector envs pass it on to each of their envs.
    """
    layers, (args, kwargs) = layers_of(env), copy.deepcopy((args, kwargs))
    for layer in layers:
        if name in dir(layer):
            return getattr(layer, name)(*args, **kwargs)
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv):
        return layers[-1].call(name, *args, **kwargs)
    raise _no_method(layers[-1], name)


def has_method(name: str, env: Any) -> bool:
    """Whether `call_method` would find it."""
    layers = layers_of(env)
    if any(name in dir(layer) for layer in layers):
        return True
    for build in getattr(layers[-1], "env_fns", ())[:1]:
        with contextlib.closing(build()) as single:
            return has_method(name, single)
    return False


def check_call(call: tuple[str, list[Any], dict[str, Any]], env: Any) -> None:
    """Refuses a call that `call_method` could not make, without making it."""
    name, args, kwargs = call
    holder = next((layer for layer in layers_of(env) if name in dir(layer)), None)
    if holder is None:
        raise _no_method(layers_of(env)[-1], name)
    try:
        with contextlib.suppress(ValueError):  # Native code has no signature.
            inspect.signature(getattr(holder, name)).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"run.call_envs cannot call {type(holder).__name__}.{name}: {error}. Give it the "
            "arguments that the method takes."
        ) from None


def _no_method(env: Any, name: str) -> InputError:
    known = [key for key in dir(env) if key[0] != "_"]
    return InputError(f"{type(env).__name__} has no method {name!r}. {suggest(name, known)}")


def after_calls(made: Sequence[Any], env: Any) -> Any:
    """A wrapper that makes those of a run's recorded calls for which the env has a method."""
    for name, args, kwargs in made:
        if name == "set_env_params" and has_method(name, env):
            known = layers_of(env)[-1].params
            kwargs = {key: value for key, value in kwargs.items() if key in known}
        if has_method(name, env):
            call_method(env, name, args, kwargs)
    return env
