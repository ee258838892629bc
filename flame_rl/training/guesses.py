"""What a run has taken its env and network for, and what it will not do as their author meant."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.connectors import ActionMask, NormalizeObservations
from flame_rl.connectors.actions import natural_ranges
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import FORM
from flame_rl.errors import InputError
from flame_rl.policy.spec import PolicySpec
from flame_rl.rollout.request import ActingPolicies
from flame_rl.spaces import ActionLayout, Array, as_tree, has_bounds, leaves, trees
from flame_rl.spaces.images import interpret, is_image, reading_of, sides_of

_LARGE, _TINY = 1e5, 1e-12


class Guesses(NamedTuple):
    """Lines for the start of a run."""

    notes: list[str]
    warnings: list[str]


def examine(env: EnvInfo, acting: ActingPolicies, masks: str, notes: list[str]) -> Guesses:
    """Raises for a mask that cannot be obeyed. `masks` is that setting."""
    found = Guesses([*notes, *env.notes], [*env.warnings, *env.flaws])
    _examine_normalizers(env, found)
    # In a game, the first agent's connectors stand for all that are trained.
    spec = next(each.spec for each in acting.policies.values() if each.weights)
    for agent in env.agents.values() or [env]:
        _examine_masks(agent, spec, masks, found)
        _examine_observations(agent, spec, found)
        found.notes.extend(_action_notes(agent, spec))
    return Guesses(*(list(dict.fromkeys(lines)) for lines in found))


def check_normalizers(env: EnvInfo) -> None:
    """Refuses a wrapper with running statistics that could not be taken off."""
    for name in (each.name for each in env.normalizers if not each.is_removed):
        raise InputError(
            f"{name} keeps running statistics in each env, which no policy can be saved with. "
            "Remove it, and any wrapper that clips what it gives: policies normalize and clip "
            "observations themselves, and learners normalize rewards. To go on with it all the "
            "same, set keep_normalizers=true."
        )


def _examine_normalizers(env: EnvInfo, found: Guesses) -> None:
    for name, is_of_observations, is_removed in env.normalizers:
        if not is_removed:
            found.warnings.append(
                f"{name} keeps statistics in each env, which are not saved. So the saved policy "
                "will score otherwise than in training."
            )
        elif is_of_observations:
            found.notes.append(
                f"The policy does the work of {name}, and saves its statistics. In a loop of your "
                "own, leave that wrapper off."
            )
        else:
            found.notes.append(
                f"The learner does the work of {name}, so returns are the env's own."
            )


def _examine_masks(env: EnvInfo, spec: PolicySpec, masks: str, found: Guesses) -> None:
    given = [c for c in spec.pipelines.env_to_policy if isinstance(c, ActionMask)]
    if given and (not env.mask or given[0].key != env.mask.key):
        return  # The user's own connector says where it is.
    if env.mask:
        found.notes.append(f"Actions are masked by {env.mask}. masks=none turns that off.")
    elif mask := min(env.masks, key=lambda mask: mask.is_doubtful, default=None):
        if not mask.is_doubtful:
            raise InputError(f"The mask in {mask} cannot be obeyed, as it {mask.problem}. {FORM}")
        found.warnings.append(f"{mask} is not obeyed as an action mask: it {mask.problem}. {FORM}")
    elif env.dropped and masks != "none":
        found.warnings.append(
            f"This run does not obey the mask in {env.dropped}. A new run would, with masks=auto."
        )


def _examine_observations(env: EnvInfo, spec: PolicySpec, found: Guesses) -> None:
    is_normalized = any(isinstance(c, NormalizeObservations) for c in spec.pipelines.env_to_policy)
    for name, box, first in _first_boxes(env):
        if len(box.shape) > 1:
            found.notes.append(_reading_note(name, box, spec.network.kind == "own"))
        if (
            first is not None
            and first.size
            and (problem := _scale_problem(box, first, is_normalized))
        ):
            found.warnings.append(f"{name} {problem}")


def _reading_note(name: str, box: spaces.Box, has_own_network: bool) -> str:
    reading = reading_of(box)
    start = f"{name} of shape {box.shape} is taken for"
    if reading.kind == "table":
        return f"{start} a table of numbers, not an image. The setting images changes that."
    height, width = sides_of(box, reading.channels_last)
    order = "last" if reading.channels_last else "first"
    channels = f", channels {order}" if len(box.shape) > 2 else ""
    note = f"{start} {'an image' if reading.kind == 'image' else 'a board'} of {height} by {width}"
    is_coarse = reading.kind == "image" and min(height, width) < 36 and not has_own_network
    if is_coarse and not (height % 2 and width % 2):
        return f"{note}{channels}, less its last row or column. images=board keeps every cell."
    return f"{note}{channels}. The setting images changes that."


def check_images(env: EnvInfo) -> None:
    """Refuses an image that is far outside the bounds by which it would be scaled."""
    for agent in env.agents.values() or [env]:
        for name, box, first in _first_boxes(agent):
            if first is not None and is_image(box) and has_bounds(box).all():
                largest = float(abs(first.astype(np.float64)).max())
                if largest > 2 * max(abs(box.low).max(), float(box.high.max())):
                    raise InputError(f"{name} {_out_of_scale(box, largest)}")


def _first_boxes(env: EnvInfo) -> Iterator[tuple[str, spaces.Box, Array | None]]:
    """Each Box of the observation but a mask, with its name and its first value."""
    tree = as_tree(interpret(env.observation_space, env.images))
    parts = list(trees.named_leaves(tree, "observation"))
    firsts = [None] * len(parts) if env.first_observation is None else leaves(env.first_observation)
    for (name, box), first in zip(parts, firsts, strict=True):
        if isinstance(box, spaces.Box) and not (env.mask and name.endswith(f"[{env.mask.key!r}]")):
            yield name, box, first


def _out_of_scale(image: spaces.Box, largest: float) -> str:
    return (
        f"reaches {largest:g}, but images are scaled by their space's bounds, here "
        f"{image.low.min():g} to {image.high.max():g}. Give the space its true bounds."
    )


def _scale_problem(box: spaces.Box, first: Array, is_normalized: bool) -> str | None:
    largest = float(abs(first.astype(np.float64)).max())
    if is_image(box) and has_bounds(box).all():
        if box.dtype.kind == "f" and box.high.max() == 255 and 0 < largest <= 1:
            return _out_of_scale(box, largest)  # Or the first frame is only dark.
    elif largest > _LARGE and not is_normalized:
        return f"reaches {largest:.3g}, and nothing scales it. Set normalize_observations=true."
    elif 0 < largest < _TINY:
        return f"reaches only {largest:.3g}, too small to be normalized. Give it in larger numbers."
    return None


def _action_notes(env: EnvInfo, spec: PolicySpec) -> Iterator[str]:
    ranges = spec.action_ranges()
    if ranges is not None and not np.array_equal(ranges, natural_ranges(spec.action_space)):
        shown = ", ".join(f"{low:.4g} to {high:.4g}" for low, high in ranges)
        yield (
            f"The policy's -1 to 1 stands for actions of {shown:.120}, and not for the env's "
            "bounds. action_range=[] changes that."
        )
    elif not ActionLayout(env.action_space).bounded.all():
        yield (
            "Actions that lack a bound are explored in steps of about 1. If that is not their "
            "size, give them bounds, or set action_range."
        )
    box: Any
    for name, box in trees.named_leaves(as_tree(env.action_space), "action"):
        if isinstance(box, spaces.Box) and (bounded := has_bounds(box)).any():
            widest = (box.high[bounded].astype(float) - box.low[bounded]).max()
            if widest > _LARGE:
                yield (
                    f"{name} is drawn from all of its bounds, which are {widest:.3g} apart. If "
                    "they stand for no bound, make them infinite."
                )
