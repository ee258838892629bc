"""Reads and writes the datasets of Minari, in its own local folder."""

import contextlib
import dataclasses
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.utils.env_checker import data_equivalence

from flame_rl.data.episode import Episode
from flame_rl.data.recordings import Recording
from flame_rl.envs.spec import is_atari
from flame_rl.envs.wrappers import BlankKeys, blanks_of, layers_of, parse_wrappers
from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.naming.imports import require_extra
from flame_rl.spaces import Space, trees
from flame_rl.storage.declarations import bounds_of

PREFIX = "minari:"
_BLANK_KEYS = "flame_rl_blank_keys"
"""In the metadata: the observation's keys that are left out, as their spaces are not supported."""
_MAKE_ENV, _FILTER = "flame_rl:make_env", "FilterObservation"
_TRIAL_STEPS = 20


def size(name: str) -> tuple[int, int]:
    """Its steps, and the bytes of an observation and an action. Its files may be compressed."""
    with _reading(name) as dataset:
        step = dataset.observation_space.sample(), dataset.action_space.sample()
        return int(dataset.total_steps), sum(np.asarray(x).nbytes for x in trees.leaves(step))


def declared(name: str) -> dict[str, Any]:
    """What it says of its env, as a manifest of ours would."""
    with _reading(name) as dataset:
        return {"env": dataset.env_spec and dataset.env_spec.id, "bounds": bounds_of(dataset)}


def read(name: str) -> Iterator[Recording]:
    with _reading(name) as dataset:
        blanks = dataset.storage.metadata.get(_BLANK_KEYS, ())
        for number, episode in enumerate(dataset.iterate_episodes()):
            place, steps = f"episode {number} of {PREFIX}{name}", len(episode.rewards)
            endings = episode.terminations, episode.truncations
            if np.any([flags[:-1] for flags in endings]):
                raise InputError(
                    f"In {place}, terminations or truncations has a true before the last step. "
                    "Split the episode there."
                )
            infos = {
                key: values
                for key, values in (episode.infos or {}).items()
                if isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
                if values.shape[:1] == (steps + 1,)
            }
            observations = episode.observations
            if blanks:
                observations |= dict.fromkeys(blanks, np.zeros((steps + 1, 0), np.float32))
            arrays = observations, episode.actions, np.asarray(episode.rewards)
            ending = endings[0].any(), endings[1].any()
            yield Recording(place, *arrays, infos, *ending, _seed(dataset, episode.id))


def _seed(dataset: Any, number: int) -> int | None:
    try:
        [about] = dataset.storage.get_episode_metadata([number])
        return int(about["seed"])
    except (KeyError, TypeError, ValueError):  # Minari has several ways to store that it has none.
        return None


def write(name: str, episodes: Iterable[Episode], env: Any, given: Mapping[str, Any]) -> None:
    """Images are stored without loss. A failure leaves no dataset behind.

    Args:
        env: The one that the episodes are from, not yet reset.
        given: The arguments with which `make_env` made it: `env`, `env_kwargs` and `wrappers`.
    """
    require_extra("minari", "to_minari", "minari", "h5py")
    import minari
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(name)
    except (ValueError, TypeError):
        raise InputError(
            f"{name!r} is not a Minari id. Write one such as cartpole/expert-v0."
        ) from None
    if (folder := get_dataset_path(name)).exists():
        raise InputError(f"Minari already has {name}. Give it another name or version.")
    blanks, lengths = list(blanks_of(env)), _Lengths()
    buffers: Any = (_buffer(lengths.count(episode), blanks) for episode in episodes)
    try:
        with warnings.catch_warnings(action="ignore"):  # About the author's name, and the like.
            dataset = minari.create_dataset_from_buffers(
                name,
                buffers,
                observation_space=_kept_space(env),
                action_space=env.action_space,
                jpeg_encoding=False,
            )
            metadata: dict[str, Any] = {_BLANK_KEYS: blanks} if blanks else {}
            if spec := _recoverable_spec(env, given):
                metadata["env_spec"] = _with_time_limit(spec, lengths).to_json()
            dataset.storage.update_metadata(metadata)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@dataclasses.dataclass
class _Lengths:
    """What the episodes so far show of a time limit."""

    longest: int = 0
    truncated: Episode | None = None
    """The shortest of those that were truncated."""

    def count(self, episode: Episode) -> Episode:
        self.longest = max(self.longest, len(episode))
        if episode.truncated and (self.truncated is None or len(episode) < len(self.truncated)):
            self.truncated = episode
        return episode


def _kept_space(env: Any) -> Space:
    if not (blanks := blanks_of(env)):
        return env.observation_space  # type: ignore[no-any-return]
    parts = env.observation_space.items()
    return gymnasium.spaces.Dict([(key, part) for key, part in parts if key not in blanks])


def _recoverable_spec(env: Any, given: Mapping[str, Any]) -> EnvSpec | None:
    """One from which `gymnasium.make` builds this env again, after JSON. There may be none.

    Gymnasium's own needs no flame-rl, but misses whatever a function did to the env that it made.
    """
    inner = env.env if isinstance(env, BlankKeys) else env
    own, by_name = inner.spec, _spec_of_make_env(inner, given)
    for spec in filter(None, (own, by_name) if _is_id(given["env"], own) else (by_name, own)):
        with contextlib.suppress(Exception):  # The env's and its wrappers' code may raise anything.
            stored = EnvSpec.from_json(_with_wrappers(spec, env).to_json())
            with contextlib.closing(gymnasium.make(stored)) as again:
                unfiltered = again.env if blanks_of(env) else again  # type: ignore[attr-defined]
                if spec is by_name or _is_same_env(inner, unfiltered):
                    return stored
    return None


def _is_id(named: Any, spec: EnvSpec | None) -> bool:
    if not (spec and isinstance(named, str)):
        return False
    return is_atari(named) or spec.id.startswith(named.rpartition(":")[2])


def _spec_of_make_env(env: Any, given: Mapping[str, Any]) -> EnvSpec | None:
    """A call of `flame_rl.make_env`, if all of its arguments have names."""
    named = given["env"]
    if isinstance(named, os.PathLike) or (isinstance(named, str) and os.path.isdir(named)):
        return None  # A run's folder, which the dataset may outlive.
    named = named if isinstance(named, str) else imports.path_of(named)
    wrappers = parse_wrappers(given["wrappers"])
    if not all(isinstance(x, str) and imports.is_importable(x) for x in (named, *wrappers)):
        return None
    kwargs = {"env": named, "env_kwargs": dict(given["env_kwargs"] or {}), "wrappers": wrappers}
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    return EnvSpec(name, _MAKE_ENV, disable_env_checker=True, kwargs=kwargs)


def _with_wrappers(spec: EnvSpec, env: Any) -> EnvSpec:
    """With every wrapper's arguments, and with one more that drops the keys that are not stored."""
    if spec.entry_point == _MAKE_ENV:
        # Gymnasium takes the wrappers that an entry point has put on for the first of the spec's.
        with contextlib.closing(gymnasium.make(spec)) as made:
            wrappers = [*made.spec.additional_wrappers] if made.spec else []
    else:  # Those that record no arguments may have had none, which the comparison shows.
        wrappers = [dataclasses.replace(x, kwargs=x.kwargs or {}) for x in spec.additional_wrappers]
    if blanks := blanks_of(env):
        kept = {"filter_keys": [key for key in env.observation_space if key not in blanks]}
        wrappers.append(WrapperSpec(_FILTER, f"gymnasium.wrappers:{_FILTER}", kept))
    return dataclasses.replace(spec, additional_wrappers=tuple(wrappers))


def _is_same_env(env: Any, again: Any) -> bool:
    """Whether two new envs have the same layers and plain attributes, and play a little alike."""
    if [*map(_plain_attributes, _layers(env))] != [*map(_plain_attributes, _layers(again))]:
        return False
    env.action_space.seed(0)
    ours, theirs = [env.reset(seed=0)[0]], [again.reset(seed=0)[0]]
    for _ in range(_TRIAL_STEPS):
        action = env.action_space.sample()
        ours.append(step := env.step(action)[:4])
        theirs.append(again.step(action)[:4])
        if any(step[2:]):
            break
    return data_equivalence(ours, theirs, exact=True)


def _layers(env: Any) -> list[Any]:
    """Less those that only check how it is used."""
    checks = gymnasium.wrappers.OrderEnforcing | gymnasium.wrappers.PassiveEnvChecker
    return [layer for layer in layers_of(env) if not isinstance(layer, checks)]


def _plain_attributes(layer: Any) -> tuple[type, dict[str, Any]]:
    values = vars(layer).items()
    return type(layer), {name: x for name, x in values if isinstance(x, int | float | str)}


def _with_time_limit(spec: EnvSpec, lengths: _Lengths) -> EnvSpec:
    """With the limit that the episodes were played under, where that was not the env's own."""
    episode, steps = lengths.truncated, lengths.longest
    if episode is not None and len(episode) == steps != _ending_step(spec, episode):
        spec = dataclasses.replace(spec, max_episode_steps=steps)
    with contextlib.closing(gymnasium.make(spec)) as env:
        limits = (x for x in layers_of(env) if isinstance(x, gymnasium.wrappers.TimeLimit))
        limit = min((x._max_episode_steps for x in limits), default=lengths.longest)
    if limit < lengths.longest:
        raise InputError(
            f"An episode has {lengths.longest} steps, but this env ends them at {limit}. Give the "
            'env with the time limit that they had, as in env_kwargs={"max_episode_steps": N}.'
        )
    return spec


def _ending_step(spec: EnvSpec, episode: Episode) -> int | None:
    """After how many of the episode's actions the env truncates it by itself, if it does."""
    with contextlib.closing(gymnasium.make(spec)) as env:
        env.reset(seed=episode.seed)
        for step in range(len(episode)):
            _, _, terminated, truncated, _ = env.step(trees.take(episode.actions, step))
            if terminated or truncated:
                return step + 1 if truncated else None
    return None


def _buffer(episode: Episode, blanks: Sequence[str]) -> Any:
    from minari.data_collector import EpisodeBuffer

    is_last = np.arange(len(episode)) == len(episode) - 1
    observations = episode.observations
    if blanks:
        observations = {key: part for key, part in observations.items() if key not in blanks}
    return EpisodeBuffer(
        seed=episode.seed,
        observations=observations,
        actions=episode.actions,
        rewards=list(episode.rewards),
        terminations=list(is_last & episode.terminated),
        truncations=list(is_last & episode.truncated),
        infos={key: episode.get_infos(key) for key in episode._infos},
    )


@contextlib.contextmanager
def _reading(name: str) -> Iterator[Any]:
    require_extra("minari", PREFIX + name, "minari", "h5py")
    import minari

    try:
        yield minari.load_dataset(name)
    except FileNotFoundError:
        raise InputError(
            f"Minari has no local dataset {name}. See `minari list local`, or fetch it with "
            "`minari download`."
        ) from None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, AssertionError, RuntimeError) as error:
        raise InputError(
            f"Cannot read {PREFIX}{name}: {error!r:.200}. Download or record it again."
        ) from None
