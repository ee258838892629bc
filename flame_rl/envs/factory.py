"""Turns each way of naming an env into a recipe that builds it in any process."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from flame_rl import extras, import_paths
from flame_rl.envs.spaces import check_supported
from flame_rl.errors import InputError
from flame_runner.errors import suggest

Env = gymnasium.Env[Any, Any]
EnvLike = str | Callable[..., Any]


class ManyAgents(InputError):
    """A PettingZoo env, where one of a single agent was expected."""


class EnvFactory:
    """A registered id travels as its whole spec, so executors need not register it."""

    def __init__(self, env: EnvLike, kwargs: Mapping[str, Any] | None = None) -> None:
        self.kwargs = dict(kwargs or {})
        self.spec: EnvSpec | None = None
        self._wrappers: list[tuple[Callable[..., Any], dict[str, Any]]] = []
        if isinstance(env, gymnasium.Env) or not (isinstance(env, str) or callable(env)):
            raise InputError(
                f"Expected an env's id, its class or a function that builds it, not {env!r:.80}. "
                "Each executor builds envs of its own, and a copy of a live env would lose changes "
                "made to it. Pass a factory: a function that builds the env, changes it and "
                "returns it."
            )
        self.name = env if isinstance(env, str) else getattr(env, "__name__", "the env")
        if brax_task(env):
            self._build: Callable[..., Any] = _no_single_env
            return
        found = _find(env) if isinstance(env, str) else env
        if isinstance(found, EnvSpec):
            self.spec = self._portable(found)
        else:
            self._build = found
            _check_arguments(found, self.kwargs, self.name)

    def __call__(self, many_agents: bool = False) -> Env:
        kwargs = copy.deepcopy(self.kwargs)
        try:
            if self.spec:  # Engines check more than Gymnasium's checker, and at every step.
                env = gymnasium.make(self.spec, **{"disable_env_checker": True, **kwargs})
            else:
                env = self._build(**kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"{self.name} cannot be built: {error}") from None
        except TypeError as error:
            if not any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
                raise
            reason = str(error).partition(" was raised from")[0]
            raise _bad_arguments(self.name, reason) from None
        for wrapper, arguments in self._wrappers:
            env = wrapper(env=env, **arguments)
        if not (many_agents and _has_agents(env)):
            self._check(env)
        return env

    @property
    def is_plain(self) -> bool:
        """Whether this is a registered id, with no arguments or wrappers added."""
        return bool(self.spec and not (self.kwargs or self.spec.kwargs or self._wrappers))

    def _portable(self, spec: EnvSpec) -> EnvSpec:
        """Replaces names in the user's script, which no executor can import, with the code."""
        for wrapper in spec.additional_wrappers:
            self._wrappers.append((load_env_creator(wrapper.entry_point), wrapper.kwargs or {}))
        entry: Any = spec.entry_point
        if isinstance(entry, str) and entry.startswith("__main__:"):
            entry = load_env_creator(entry)
        return dataclasses.replace(spec, entry_point=entry, additional_wrappers=())

    def _check(self, env: Any) -> None:
        try:
            if _has_agents(env):
                raise ManyAgents(
                    f"{self.name} has many agents, so it does not go with VectorEnv, step_timeout "
                    "or env_retries. Give it to train, evaluate or collect, without those."
                )
            inner = getattr(env, "unwrapped", env)  # A wrapper of 0.29 warns at a missing name.
            if hasattr(inner, "num_envs") and hasattr(inner, "single_action_space"):
                raise InputError(f"{self.name} gave a vector env. Return a single env instead.")
            for member in ("reset", "step", "observation_space", "action_space"):
                if getattr(env, member, None) is None:
                    raise InputError(
                        f"{self.name} gave {env!r:.80}, which has no {member}. "
                        "It must give a Gymnasium env."
                    )
            check_supported(env.observation_space, f"{self.name}'s observation_space")
            check_supported(env.action_space, f"{self.name}'s action_space")
        except InputError:
            close(env)
            raise


def brax_task(env: Any) -> str | None:
    """The name in `brax:name`."""
    return env.removeprefix("brax:") if isinstance(env, str) and env.startswith("brax:") else None


def requirements(env: Any) -> list[str]:
    """What executors need for an env, beyond what they need for any."""
    if not brax_task(env):
        return []
    extras.require("brax", env, "brax")
    return ["flame-rl[brax]"]


def _has_agents(env: Any) -> bool:
    """PettingZoo's spaces are methods, which take an agent."""
    return callable(getattr(env, "action_space", None)) and hasattr(env, "possible_agents")


def _no_single_env(**_: Any) -> None:
    raise InputError(
        "A Brax env steps only as a batch, so it does not go with collect=, call_envs, info_keys, "
        'step_timeout, env_retries or engine="gymnasium". Leave those out, or use a Gymnasium env.'
    )


def close(env: Any) -> None:
    getattr(env, "close", lambda: None)()


def call_method(env: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a method of the env, or of the outermost of its wrappers that has it."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    layers.append(getattr(layers[-1], "unwrapped", layers[-1]))  # PettingZoo has its own wrappers.
    for layer in layers:
        if name in dir(layer):
            return getattr(layer, name)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    known = [key for key in dir(layers[-1]) if key[0] != "_"]
    raise InputError(f"{type(layers[-1]).__name__} has no method {name!r}. {suggest(name, known)}")


def _find(text: str) -> EnvSpec | Callable[..., Any]:
    module_name, _, name = text.rpartition(":")
    module = import_paths.import_module(module_name) if module_name else None
    registry = gymnasium.envs.registration.registry
    if name in registry:
        return registry[name]
    if module and hasattr(module, name.partition(".")[0]):
        if not callable(found := import_paths.find(text)) or isinstance(found, gymnasium.Env):
            raise InputError(f"{text} is {found!r:.60}. Name a class or function that builds it.")
        return found  # type: ignore[no-any-return]
    if versions := [spec for key, spec in registry.items() if key.rpartition("-v")[0] == name]:
        return max(versions, key=lambda spec: spec.version or 0)
    # Of one env's versions, only the latest is worth suggesting.
    ordered = sorted(registry.values(), key=lambda spec: spec.version or 0)
    known = list({(spec.namespace, spec.name): spec.id for spec in ordered}.values())
    known += [key for key, value in vars(module).items() if callable(value)] if module else []
    hint = suggest(name, known)
    if not hint.startswith("Did you mean"):
        hint = "Give a Gymnasium id, or module:id or module:function for an env of your own."
    raise InputError(f"There is no env {text!r}. {hint}")


def _check_arguments(build: Callable[..., Any], kwargs: dict[str, Any], name: str) -> None:
    try:
        inspect.signature(build).bind(**kwargs)
    except TypeError as error:
        raise _bad_arguments(name, str(error)) from None
    except ValueError:
        pass  # Native code has no signature.


def _bad_arguments(name: str, reason: str) -> InputError:
    return InputError(f"Cannot build {name}: {reason}. Its arguments come from env_kwargs.")
