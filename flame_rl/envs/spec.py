"""How to build and run an env in any process."""

import contextlib
import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import gymnasium
from gymnasium.envs import registration

from flame_rl import imports
from flame_rl.envs import masks
from flame_rl.envs.games import as_game, has_agents
from flame_rl.errors import InputError
from flame_rl.imports import require_extra
from flame_rl.spaces import check_supported
from flame_sdk.internal import suggest

EnvLike = str | Callable[..., Any]
EnvCall = tuple[str, list[Any], dict[str, Any]]
"""A method's name and its arguments."""

ENV_SETTINGS = ("env_kwargs", "engine", "info_keys", "step_timeout", "env_retries", "one_env")
"""The settings that an EnvSpec takes."""


class EnvSpec:
    """An env, in any of the ways to name one, and the settings that say how it is run.

    A registered id travels with its whole registration, so executors need not register it.
    """

    engine = "auto"
    info_keys: tuple[str, ...] = ()
    mask_keys: tuple[str, ...] = ()
    """The keys of `info` that a policy reads its mask from."""
    step_timeout = 0.0
    env_retries = 0
    one_env = False

    def __init__(self, env: EnvLike, env_kwargs: Any = None, **settings: Any) -> None:
        vars(self).update(settings)
        self.kwargs = dict(env_kwargs or {})
        self.registration: registration.EnvSpec | None = None
        self._wrappers: list[tuple[Callable[..., Any], dict[str, Any]]] = []
        if isinstance(env, gymnasium.Env) or not (isinstance(env, str) or callable(env)):
            raise InputError(
                f"Expected an env's id, its class or a function that builds it, not {env!r:.80}. "
                "Each executor builds envs of its own, and a copy of a live env would lose changes "
                "made to it. Pass a factory: a function that builds the env, changes it and "
                "returns it."
            )
        self.name = env if isinstance(env, str) else getattr(env, "__name__", "the env")
        self.entry_point = self.name
        """What batched engines are looked up by."""
        found = _no_single_env if requirements(env) else _find(env) if isinstance(env, str) else env
        if isinstance(found, registration.EnvSpec):
            self.registration, self.entry_point = self._portable(found), str(found.entry_point)
        else:
            self._build = found
            _check_arguments(found, self.kwargs, self.name)

    @property
    def needs_subprocess(self) -> bool:
        return bool(self.step_timeout or self.env_retries)

    @property
    def is_plain(self) -> bool:
        """Whether this is a registered id, with no arguments or wrappers added."""
        given = self.registration
        return bool(given and not (self.kwargs or given.kwargs or self._wrappers))

    def replace(self, **settings: Any) -> Self:
        vars(changed := copy.copy(self)).update(settings)
        return changed

    def make(self) -> Any:
        """A new Gymnasium env, or for a PettingZoo env a Game."""
        kwargs = copy.deepcopy(self.kwargs)
        is_mujoco = re.match(r"gymnasium\.envs\.mujoco\.\w+_v5", self.entry_point)
        env: Any
        try:
            with _without_deprecations() if is_mujoco else contextlib.nullcontext():
                if self.registration:  # Engines check more than Gymnasium's checker, at every step.
                    env = gymnasium.make(
                        self.registration, **{"disable_env_checker": True} | kwargs
                    )
                else:
                    env = self._build(**kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"{self.name} cannot be built: {error}") from None
        except TypeError as error:
            if not any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
                raise
            raise _bad_arguments(self.name, str(error).partition(" was raised from")[0]) from None
        for wrapper, arguments in self._wrappers:
            env = wrapper(env=env, **arguments)
        if has_agents(env):
            return as_game(env)
        self._check(env)
        for name in set(self.mask_keys).intersection(masks.MEMBERS):
            masks.put_in_info(env, name)
        return env

    def _portable(self, given: registration.EnvSpec) -> registration.EnvSpec:
        """Replaces names in the user's script, which no executor can import, with the code."""
        load = registration.load_env_creator
        self._wrappers = [(load(w.entry_point), w.kwargs or {}) for w in given.additional_wrappers]
        entry: Any = given.entry_point
        entry = load(entry) if str(entry).startswith("__main__:") else entry
        return dataclasses.replace(given, entry_point=entry, additional_wrappers=())

    def _check(self, env: Any) -> None:
        try:
            inner = getattr(env, "unwrapped", env)  # A wrapper of 0.29 warns at a missing name.
            if hasattr(inner, "num_envs") and {"single_action_space", "step_async"} & {*dir(inner)}:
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
            close_env(env)
            raise


def is_brax(env: Any) -> bool:
    return isinstance(env, str) and env.startswith("brax:")


def requirements(env: Any) -> list[str]:
    """What executors need for an env, beyond what they need for any."""
    if is_brax(env):
        require_extra("brax", env, "brax")
    return ["flame-rl[brax]"] * is_brax(env)


@contextlib.contextmanager
def _without_deprecations() -> Iterator[None]:
    """MuJoCo objects to Gymnasium's own model files, for each env, and in a log file too."""
    import mujoco

    def show(message: str) -> None:
        if "deprecated" not in message:
            print(f"MuJoCo: {message}", file=sys.stderr)

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(show)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def _no_single_env(**_: Any) -> None:
    raise InputError(
        "A Brax env steps only as a batch, so it does not go with collect=, call_envs, info_keys, "
        'step_timeout, env_retries or engine="gymnasium". Leave those out, or use a Gymnasium env.'
    )


def close_env(env: Any) -> None:
    getattr(env, "close", lambda: None)()


def _find(text: str) -> registration.EnvSpec | Callable[..., Any]:
    module_name, _, name = text.rpartition(":")
    module = imports.import_module(module_name) if module_name else None
    registry = registration.registry
    if name in registry:
        return registry[name]
    if module and hasattr(module, name.partition(".")[0]):
        if not callable(found := imports.find(text)) or isinstance(found, gymnasium.Env):
            raise InputError(f"{text} is {found!r:.60}. Name a class or function that builds it.")
        return found  # type: ignore[no-any-return]
    if versions := [spec for key, spec in registry.items() if key.rpartition("-v")[0] == name]:
        return max(versions, key=lambda spec: spec.version or 0)
    # Of one env's versions, only the latest is worth suggesting.
    ordered = sorted(registry.values(), key=lambda spec: spec.version or 0)
    known = list({(spec.namespace, spec.name): spec.id for spec in ordered}.values())
    known += [key for key, value in vars(module).items() if callable(value)] if module else []
    hint = suggest(name, known)
    if text.startswith("ALE/") and not any(key.startswith("ALE/") for key in registry):
        hint = f"Atari's ids are registered by ale-py. Install it, and name the env ale_py:{text}."
    elif not hint.startswith("Did you mean"):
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
