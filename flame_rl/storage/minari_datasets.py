"""Reads and writes the datasets of Minari, in its own local folder."""

import contextlib
import shutil
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flame_rl.data.episode import Episode
from flame_rl.data.recordings import Recording
from flame_rl.errors import InputError
from flame_rl.naming.imports import require_extra
from flame_rl.spaces import trees

PREFIX = "minari:"


def size(name: str) -> tuple[int, int]:
    """Its steps, and the bytes of an observation and an action. Its files may be compressed."""
    with _reading(name) as dataset:
        step = dataset.observation_space.sample(), dataset.action_space.sample()
        return int(dataset.total_steps), sum(np.asarray(x).nbytes for x in trees.leaves(step))


def env_id(name: str) -> str | None:
    with _reading(name) as dataset:
        return dataset.env_spec.id if dataset.env_spec else None


def read(name: str) -> Iterator[Recording]:
    with _reading(name) as dataset:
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
            arrays = episode.observations, episode.actions, np.asarray(episode.rewards)
            ending = endings[0].any(), endings[1].any()
            yield Recording(place, *arrays, infos, *ending, _seed(dataset, episode.id))


def _seed(dataset: Any, number: int) -> int | None:
    try:
        [about] = dataset.storage.get_episode_metadata([number])
        return int(about["seed"])
    except (KeyError, TypeError, ValueError):  # Minari has several ways to store that it has none.
        return None


def write(name: str, episodes: Iterable[Episode], env: Any) -> None:
    """Images are stored without loss. A failure leaves no dataset behind."""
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
    try:
        with warnings.catch_warnings(action="ignore"):  # About the author's name, and the like.
            buffers: Any = map(_buffer, episodes)
            minari.create_dataset_from_buffers(name, buffers, env, jpeg_encoding=False)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _buffer(episode: Episode) -> Any:
    from minari.data_collector import EpisodeBuffer

    is_last = np.arange(len(episode)) == len(episode) - 1
    return EpisodeBuffer(
        seed=episode.seed,
        observations=episode.observations,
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
