"""The way from an env's observations to a Stable-Baselines3 network, and connectors that match it.

The two sides stack and transpose differently. So each value is followed by its place: its index in
the flattened array that our connectors give.
"""

import logging
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.connectors import FrameStack, NormalizeObservations, ObservationConnector
from flame_rl.conversion.sb3_networks import sb3_name
from flame_rl.errors import InputError
from flame_rl.spaces import Array, Space, check_supported, from_tree, plain

Parts = dict[str | None, Any]
"""Something for each key of a Dict observation. Any other observation has the one key None."""

_ONLY_WATCHING = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")
_WITH_ITS_ENV = "Load it with the env that it was trained on, as in PPO.load(path, env)"

log = logging.getLogger("flame")


class Stack(NamedTuple):
    """A VecFrameStack, which joins each key's frames along that key's axis."""

    frames: int
    axes: Parts


class Transpose(NamedTuple):
    """A VecTransposeImage, which puts the channels of these keys first."""

    keys: list[str | None]


class Normalize(NamedTuple):
    """A VecNormalize, and the running moments of each key that it scales."""

    wrapper: Any
    moments: Parts


Stage = Stack | Transpose | Normalize


class ObservationPath:
    """What a model's vector env does to observations.

    Attributes:
        space: Of the raw observations.
        normalizer: The VecNormalize that the model learned under, if any.
        connectors: Ours that do the same work, but for the order of the values.
        places: For each key, an array shaped as the network sees it, of each value's place.
        statistics: Each normalized key's mean and variance, flat and in the order of the places.
    """

    def __init__(self, model: Any, normalizer: Any, image_keys: list[str | None]) -> None:
        """`image_keys` are those that go through a CNN."""
        self.normalizer = normalizer = _choose_normalizer(model, normalizer)
        env = model.get_env()
        if env is None and normalizer is not None:
            env = normalizer
        raw, self._stages = _unwrap(env) if env else (model.observation_space, [])
        self._put_normalizer(raw)
        self.space = self._restored(raw)
        check_supported(self.space, "The model's observation_space")
        self.connectors: list[ObservationConnector] = []
        self.places = _places_in(self.space)
        self.statistics: Parts = {}
        for stage in self._stages:
            self._follow(stage, image_keys)
        self._meet(parts_of(model.observation_space))
        if image_keys and not (env and _has_envs(env)):
            log.warning(
                "The model has no env, so the policy takes %s, as far as the model tells. If your "
                "env has its channels last or its frames unstacked: %s.",
                *(self.space, _WITH_ITS_ENV),
            )

    def as_the_model_sees(self, episode: Parts) -> Any:
        """The observations of one episode, with a row for each step."""
        for stage in self._stages:
            if isinstance(stage, Normalize):
                episode = parts_of(stage.wrapper.normalize_obs(whole_of(episode)))
            elif isinstance(stage, Transpose):
                episode = episode | {key: np.moveaxis(episode[key], -1, 1) for key in stage.keys}
            else:
                episode = {k: _stacked(x, stage.frames, stage.axes[k]) for k, x in episode.items()}
        return whole_of(episode)

    def _put_normalizer(self, raw: Space) -> None:
        """In the place of the env's own, or else as near the env as its shapes allow."""
        had = [i for i, stage in enumerate(self._stages) if isinstance(stage, Normalize)]
        if len(had) > 1:
            raise InputError("The model's env has two VecNormalize wrappers. Keep one.")
        self._stages = [stage for stage in self._stages if not isinstance(stage, Normalize)]
        if self.normalizer is None or not self.normalizer.norm_obs:
            return
        moments = parts_of(self.normalizer.obs_rms)
        if None not in moments:
            moments = {key: moments[key] for key in self.normalizer.norm_obs_keys}
        shapes = {key: np.shape(each.mean) for key, each in moments.items()}
        for position in had or range(len(self._stages) + 1):
            places = _places_in(raw)
            for stage in self._stages[:position]:
                places = _moved(places, stage)
            if all(key in places and places[key].shape == shapes[key] for key in shapes):
                if moments:
                    self._stages.insert(position, Normalize(self.normalizer, moments))
                return
        raise InputError(
            f"The normalizer has statistics of shape {whole_of(shapes)}, which do not fit the "
            f"model's observations, {raw}. Give the one that it was trained with."
        )

    def _restored(self, raw: Space) -> Space:
        """A VecNormalize overwrites the spaces of the images in its env's own Dict."""
        parts = parts_of(raw)
        last_seen = getattr(self.normalizer, "__dict__", {}).get("old_obs")
        for key, values in last_seen.items() if isinstance(last_seen, dict) else ():
            if key in parts and values.dtype == np.uint8 and parts[key].dtype == np.float32:
                parts[key] = spaces.Box(0, 255, parts[key].shape, np.uint8)
        return plain(from_tree(whole_of(parts)))

    def _follow(self, stage: Stage, image_keys: list[str | None]) -> None:
        if isinstance(stage, Stack):
            self.connectors.append(FrameStack(stage.frames, zeros=True))
        elif isinstance(stage, Normalize):
            self.connectors.append(self._normalizing(stage, image_keys))
            for key, moments in stage.moments.items():
                order = self.places[key].ravel().argsort()
                self.statistics[key] = np.ravel(moments.mean)[order], np.ravel(moments.var)[order]
        self.places = _moved(self.places, stage)

    def _normalizing(self, stage: Normalize, image_keys: list[str | None]) -> ObservationConnector:
        boxes = [key for key, part in parts_of(self.space).items() if isinstance(part, spaces.Box)]
        options: dict[str, Any] = {}
        if set(boxes) != stage.moments.keys():
            options["keys"] = [key for key in boxes if key in stage.moments]
        if stage.moments.keys() & image_keys:
            options["images"] = True
        return NormalizeObservations(float(stage.wrapper.clip_obs), **options)

    def _meet(self, seen: Parts) -> None:
        """The model itself transposes an image that its env has not."""
        if self.places.keys() == seen.keys():
            late = [k for k, x in self.places.items() if x.ndim == 3 and x.shape != seen[k].shape]
            self._stages.append(Transpose(late))
            self.places = _moved(self.places, self._stages[-1])
            if all(places.shape == seen[key].shape for key, places in self.places.items()):
                return
        raise InputError(
            f"The model takes {from_tree(whole_of(seen))}, which its env or normalizer does not "
            f"give: that starts from {self.space}. {_WITH_ITS_ENV}, with any VecFrameStack."
        )


def parts_of(whole: Any) -> Parts:
    return dict(whole.items()) if isinstance(whole, dict | spaces.Dict) else {None: whole}


def whole_of(parts: Parts) -> Any:
    return parts.get(None, parts)


def is_byte_image(space: Space) -> bool:
    """Stable-Baselines3 divides just these by 255."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _choose_normalizer(model: Any, given: Any) -> Any:
    if given is False:
        return None
    normalizer = model.get_vec_normalize_env() if given is None else given
    if normalizer is None and _was_normalized(model):
        raise InputError(
            "The model was trained under a VecNormalize, which its file does not hold. Give that "
            "as normalizer=VecNormalize.load(path, env). If it scaled only rewards, give "
            "normalizer=False."
        )
    if normalizer is None and model.num_timesteps and _has_lost_its_replay(model):
        log.warning(
            "The model's file does not say whether it was trained under a VecNormalize. If it was, "
            "the policy is wrong without that as normalizer=. If not, give normalizer=False."
        )
    if normalizer is not None and sb3_name(normalizer) != "VecNormalize":
        raise InputError(
            f"normalizer must be Stable-Baselines3's own VecNormalize, not {normalizer!r:.60}. "
            "Load a stored one with VecNormalize.load(path, env)."
        )
    return normalizer


def _was_normalized(model: Any) -> bool:
    """By the last observations that it keeps. A model with replay does not always show it."""
    raw, seen = model._last_original_obs, model._last_obs
    if raw is None:
        return False
    if hasattr(model, "rollout_buffer"):  # It keeps raw ones only under a VecNormalize.
        return True
    for key, space in parts_of(model.observation_space).items():
        if seen is not None and isinstance(space, spaces.Box):
            before, after = parts_of(raw)[key], parts_of(seen)[key]
            if before.dtype != after.dtype:
                return True
    return False


def _has_lost_its_replay(model: Any) -> bool:
    """As one has that was loaded from a file."""
    replay = getattr(model, "replay_buffer", None)
    return replay is not None and not replay.size()


def _has_envs(env: Any) -> bool:
    """A VecNormalize that was unpickled alone wraps nothing."""
    return vars(env).get("venv", env) is not None


def _unwrap(env: Any) -> tuple[Space, list[Stage]]:
    """The space of the innermost env, and what is done to its observations, in order."""
    stages: list[Stage] = []
    while "venv" in vars(env):
        name = sb3_name(env)
        if name == "VecNormalize":
            stages.append(Normalize(env, {}))
        elif name == "VecFrameStack":
            stacker = env.stacked_obs
            stackers = getattr(stacker, "sub_stacked_observations", {None: stacker})
            axes = {key: 0 if each.channels_first else -1 for key, each in stackers.items()}
            stages.append(Stack(int(stacker.n_stack), axes))
        elif name == "VecTransposeImage":
            keys = [] if env.skip else vars(env).get("image_space_keys", [None])
            stages.append(Transpose(list(keys)))
        elif name not in _ONLY_WATCHING:
            raise InputError(
                f"from_sb3 cannot tell what the model's {type(env).__name__} does to observations "
                "and actions. Do its work in a Gymnasium wrapper, or leave it off if it only "
                "watches, and load the model with that env, as in PPO.load(path, env)."
            )
        if not _has_envs(env):
            break
        env = env.venv
    return env.observation_space, stages[::-1]


def _places_in(space: Space) -> Parts:
    shapes = {key: part.shape for key, part in parts_of(space).items()}
    return {key: np.arange(int(np.prod(shape))).reshape(shape) for key, shape in shapes.items()}


def _moved(places: Parts, stage: Stage) -> Parts:
    if isinstance(stage, Transpose):
        return places | {key: np.moveaxis(places[key], -1, 0) for key in stage.keys}
    if isinstance(stage, Stack):  # Ours puts whole frames one after the other.
        return {
            key: np.concatenate(
                [x + frame * x.size for frame in range(stage.frames)], stage.axes[key]
            )
            for key, x in places.items()
        }
    return places


def _stacked(steps: Array, frames: int, axis: int) -> Array:
    padded = np.concatenate([np.zeros_like(steps[:1])] * (frames - 1) + [steps])
    shifted = [padded[frame : frame + len(steps)] for frame in range(frames)]
    return np.concatenate(shifted, axis=1 if axis == 0 else -1)
