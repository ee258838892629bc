"""How to build and run an env in any process."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium
from gymnasium.envs import registration

from flame_rl.envs import masks
from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.env_batch import SingleEnv
from flame_rl.envs.games import as_game, has_agents
from flame_rl.envs.normalizers import without_normalizers
from flame_rl.envs.physics.models import ModelSource
from flame_rl.envs.physics.task import MujocoTask
from flame_rl.envs.wrappers import BlankKeys, find_wrapper, layers_of, parse_wrappers
from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.naming.imports import require_extra
from flame_rl.spaces import check_supported, with_blanks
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
    least_limit = 0
    """A time limit of the env's own that is under this is raised to it."""
    keep_normalizers = False
    model_source: ModelSource | None = None
    """That of a MujocoTask, which travels with this."""
    is_foreign = False
    """Whether it is another library's vector env of tensors."""

    def __init__(
        self, env: EnvLike, env_kwargs: Any = None, wrappers: Sequence[Any] = (), **settings: Any
    ) -> None:
        vars(self).update(settings)
        may_be_foreign = self.engine == "device"
        if may_be_foreign:  # `engine` is then that of whole episodes, which the host plays.
            self.engine = "auto"
        self.wrappers = [find_wrapper(x, self.engine == "vector") for x in parse_wrappers(wrappers)]
        self.kwargs = dict(env_kwargs or {})
        if 0 < (self.kwargs.get("max_episode_steps") or 0) < self.least_limit:
            self.kwargs["max_episode_steps"] = self.least_limit
        self.registration: registration.EnvSpec | None = None
        self.to_register: registration.EnvSpec | None = None
        """What another process must register, to know this env by its id."""
        self._registered_wrappers: list[Callable[[Any], Any]] = []
        if isinstance(env, gymnasium.Env) or not (isinstance(env, str) or callable(env)):
            raise InputError(
                f"Expected an env's id, its class or a function that builds it, not {env!r:.80}. "
                "Each executor builds envs of its own, and a copy of a live env would lose changes "
                "made to it. Pass a factory: a function that builds the env, changes it and "
                "returns it."
            )
        self.name = self.name_of(env)
        self.entry_point = self.name
        """What batched engines are looked up by."""
        requirements(env)
        if self.engine == "vector" and is_atari(env):
            raise InputError(f'{env} has its own vector envs, so leave out engine="vector".')
        found = _no_single_env if is_brax(env) else _find(env) if isinstance(env, str) else env
        inner = found.func if isinstance(found, functools.partial) else found
        self.is_batched = isinstance(inner, type) and issubclass(inner, BatchedEnv)
        if self.is_batched and self.engine == "vector":
            raise InputError(f'{self.name} is a BatchedEnv, so leave out engine="vector".')
        if may_be_foreign and not (self.is_batched or is_brax(env)) and _takes_num_envs(found):
            self.is_foreign, self.engine = True, "vector"
            if self.wrappers or self.least_limit:
                raise InputError(
                    f"{self.name} builds envs of tensors, which take no wrappers or "
                    "max_episode_steps. Apply those in that function."
                )
        if isinstance(found, registration.EnvSpec):
            self.registration, self.entry_point = self._portable(found), str(found.entry_point)
            if 0 < (found.max_episode_steps or 0) < self.least_limit:
                self.registration.max_episode_steps = self.least_limit
        else:
            self._build = found
            ours = self._vector_arguments(1, 0) if self.engine == "vector" else {}
            _check_arguments(found, self.kwargs | ours, self.name)
        if self.is_batched:  # That only checks its parameters.
            task = self.build()
            if isinstance(task, MujocoTask) and task.xml:
                self.model_source = task._source()

    @staticmethod
    def name_of(env: EnvLike) -> str:
        return env if isinstance(env, str) else getattr(env, "__name__", "the env")

    @property
    def needs_subprocess(self) -> bool:
        return bool(self.step_timeout or self.env_retries)

    @property
    def is_wrapped(self) -> bool:
        return bool(self.wrappers or self._registered_wrappers)

    @property
    def is_plain(self) -> bool:
        """Whether this is a registered id, with no arguments or wrappers added."""
        given = self.registration
        return bool(given and not (self.kwargs or given.kwargs or self.is_wrapped))

    def replace(self, **settings: Any) -> Self:
        vars(changed := copy.copy(self)).update(settings)
        return changed

    def build(self) -> Any:
        """What the env's registration, class or function gives."""
        with self._building() as kwargs:
            if self.registration:  # Engines check more than Gymnasium's checker, at every step.
                return gymnasium.make(self.registration, **{"disable_env_checker": True} | kwargs)
            env: Any = self._build(**kwargs)
        if self.model_source:
            env._model_source = self.model_source
        if self.least_limit:
            _raise_limit(env, self.least_limit)
        return env

    def make(self) -> Any:
        """A new Gymnasium env, or for a PettingZoo env a Game."""
        env = self.build()
        env = SingleEnv(env) if isinstance(env, BatchedEnv) else env
        env = self._wrap(env, [*self._registered_wrappers, *self.wrappers])
        if has_agents(env):
            return as_game(env)
        space: Any = getattr(env, "observation_space", None)
        if isinstance(env, gymnasium.Env) and with_blanks(space)[1]:
            env = BlankKeys(env)
        self._check(env)
        self.expose_masks(env)
        return env

    def expose_masks(self, env: Any) -> None:
        """Has `info` hold any mask that the policy reads and a member of the env gives."""
        for name in set(self.mask_keys).intersection(masks.MEMBERS):
            masks.put_in_info(env, name)

    def make_vector(self, size: int, seed: int) -> Any:
        """What the env's factory or its registration gives for `engine="vector"`."""
        if self.is_foreign:
            return imports.find("flame_rl.envs.tensors.foreign:HostVectorEnv")(self, size, seed)
        with self._building() as kwargs:
            if not self.registration:
                env = self._build(**kwargs | self._vector_arguments(size, seed))
            elif inner := self._registered_wrappers:
                env = gymnasium.make_vec(self.registration, size, "sync", None, inner, **kwargs)
            else:
                env = gymnasium.make_vec(self.registration, size, **kwargs)
        return self._wrap(env, self.wrappers)

    def make_foreign(self, size: int, seed: int) -> Any:
        with self._building() as kwargs:
            return self._build(**kwargs | self._vector_arguments(size, seed))

    @property
    def takes_seed(self) -> bool:
        """Whether it is a factory with a parameter `seed`, as one for EnvPool needs."""
        with contextlib.suppress(ValueError):  # Native code has no signature.
            return not self.registration and "seed" in inspect.signature(self._build).parameters
        return False

    def _vector_arguments(self, size: int, seed: int) -> dict[str, int]:
        ours = {"num_envs": size} | ({"seed": seed % 2**30} if self.takes_seed else {})
        for name in ours.keys() & self.kwargs.keys():
            raise InputError(
                f"Each group's factory is given its own {name}. Take it out of env_kwargs."
            )
        return ours

    @contextlib.contextmanager
    def _building(self) -> Iterator[dict[str, Any]]:
        """Gives a copy of the arguments, and explains a failure to build the env from them."""
        is_mujoco = re.match(r"gymnasium\.envs\.mujoco\.\w+_v5", self.entry_point)
        try:
            with without_deprecations() if is_mujoco else contextlib.nullcontext():
                yield copy.deepcopy(self.kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"{self.name} cannot be built: {error}") from None
        except TypeError as error:
            if not any(f"unexpected keyword argument {key!r}" in str(error) for key in self.kwargs):
                raise
            raise _bad_arguments(self.name, str(error).partition(" was raised from")[0]) from None

    def _wrap(self, env: Any, wrappers: Sequence[Callable[[Any], Any]]) -> Any:
        for number, wrapper in enumerate(wrappers, 1):
            try:
                if (wrapped := wrapper(env)) is None:
                    raise InputError(
                        f"Wrapper {number} of {self.name} returned None. Return the env."
                    )
            except BaseException:
                close_env(env)
                raise
            env = wrapped
        return env if self.keep_normalizers else without_normalizers(env)

    def _portable(self, given: registration.EnvSpec) -> registration.EnvSpec:
        """Replaces names in the user's script, which no executor can import, with the code."""
        wrappers = [
            dataclasses.replace(each, entry_point=_loaded(each.entry_point))
            for each in given.additional_wrappers
        ]
        self._registered_wrappers = [functools.partial(_call_with_env, x) for x in wrappers]
        entry: Any = given.entry_point
        entry = _loaded(entry) if str(entry).startswith("__main__:") else entry
        given = dataclasses.replace(given, entry_point=entry, additional_wrappers=(*wrappers,))
        self.to_register = given
        return dataclasses.replace(given, additional_wrappers=())

    def _check(self, env: Any) -> None:
        try:
            inner = getattr(env, "unwrapped", env)  # A wrapper of 0.29 warns at a missing name.
            if hasattr(inner, "num_envs") and {"single_action_space", "step_async"} & {*dir(inner)}:
                raise InputError(
                    f'{self.name} gave a vector env. Return a single env, or set engine="vector".'
                )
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


def _takes_num_envs(build: Any) -> bool:
    if isinstance(build, registration.EnvSpec):
        return False
    with contextlib.suppress(ValueError):  # Native code has no signature.
        return "num_envs" in inspect.signature(build).parameters
    return False


def _raise_limit(env: Any, least: int) -> None:
    for layer in layers_of(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = max(layer._max_episode_steps, least)
        elif isinstance(layer, BatchedEnv):
            layer._least_limit = least


def builder_of(env: EnvLike, may_import: bool = True) -> Any:
    """The class or function that builds an env, with the arguments that its name fixes."""
    if is_brax(env):
        return None
    found = _find(env) if isinstance(env, str) else env
    if not isinstance(found, registration.EnvSpec):
        return found
    entry = found.entry_point
    if not entry or not (may_import or callable(entry) or entry.partition(":")[0] in sys.modules):
        return None
    return functools.partial(_loaded(entry), **found.kwargs)


def kwargs_for(env: EnvLike, kwargs: Mapping[str, Any], given_to: EnvLike) -> dict[str, Any]:
    """Those of another env's arguments that this one takes, and does not fix for itself."""
    if not kwargs or env == given_to or (is_brax(env) and is_brax(given_to)):
        return dict(kwargs)
    if not (builder := builder_of(env)):
        return {}
    bound = functools.partial(builder)
    if isinstance(bound.func, type) and issubclass(bound.func, BatchedEnv):
        names = {*bound.func.params, *inspect.signature(bound.func).parameters}
    else:
        parameters = inspect.signature(bound).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        # Gymnasium's envs take any argument, and pass it on to a base class that does not.
        passes_on = str(getattr(bound.func, "__module__", "")).startswith("gymnasium.")
        names = {*kwargs} if takes_any and not passes_on else {*parameters}
    return {key: value for key, value in kwargs.items() if key in names - {*bound.keywords}}


def is_brax(env: Any) -> bool:
    return isinstance(env, str) and env.startswith("brax:")


def is_atari(env: Any) -> bool:
    """Unless the user has a module of that name. A mere folder, as of runs, is none."""
    is_named = isinstance(env, str) and env.startswith("atari:")
    return is_named and not getattr(importlib.util.find_spec("atari"), "origin", None)


def requirements(env: Any) -> list[str]:
    """What executors need for an env, beyond what they need for any."""
    for extra, module, applies in (("brax", "brax", is_brax), ("atari", "ale_py", is_atari)):
        if applies(env):
            require_extra(extra, env, module)
            return [f"flame-rl[{extra}]"]
    return []


def _loaded(entry_point: Any) -> Any:
    return entry_point if callable(entry_point) else registration.load_env_creator(entry_point)


def _call_with_env(wrapper: Any, env: Any) -> Any:
    return wrapper.entry_point(env=env, **wrapper.kwargs or {})


@contextlib.contextmanager
def without_deprecations() -> Iterator[None]:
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
        "wrappers, step_timeout, env_retries or engine=. Leave those out, or use a Gymnasium env."
    )


def close_env(env: Any) -> None:
    getattr(env, "close", lambda: None)()


def _find(text: str) -> registration.EnvSpec | Callable[..., Any]:
    module_name, _, name = text.rpartition(":")
    if is_atari(text):
        return imports.find("flame_rl.envs.atari:registration_of")(name)  # type: ignore[no-any-return]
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
        hint = f"{atari_advice(text)} For its raw frames, install ale-py and name it ale_py:{text}."
    elif not hint.startswith("Did you mean"):
        hint = "Give a Gymnasium id, or module:id or module:function for an env of your own."
    raise InputError(f"There is no env {text!r}. {hint}")


def atari_advice(env_id: str) -> str:
    name = env_id.rpartition("/")[2].partition("-")[0]
    game = re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    return f"atari:{game} is this game with the standard preprocessing, and settings that suit it."


def _check_arguments(build: Callable[..., Any], kwargs: dict[str, Any], name: str) -> None:
    try:
        inspect.signature(build).bind(**kwargs)
    except TypeError as error:
        raise _bad_arguments(name, str(error)) from None
    except ValueError:
        pass  # Native code has no signature.


def _bad_arguments(name: str, reason: str) -> InputError:
    remedy = "Its arguments come from env_kwargs."
    if "num_envs" in reason:
        remedy = (
            'A factory of vector envs takes num_envs, and goes with engine="vector" or "device".'
        )
    return InputError(f"Cannot build {name}: {reason}. {remedy}")
