"""Finds an env's action mask, in any of the forms that libraries ask for."""

import functools
import inspect
import itertools
from collections.abc import Iterator, KeysView, Mapping
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from flame_rl.envs.wrappers import layers_of
from flame_rl.spaces import ActionLayout, Array, Space, Tree, as_tree, leaves, trees
from flame_rl.spaces.checks import InvalidValue

USUAL_KEY = "action_mask"
MASK_KEYS = (USUAL_KEY, "action_masks", "valid_action_mask", "legal_action_mask")
"""These can mean nothing else, so each is taken for a mask whatever it holds."""
_INDEX_NAMES = ("legal_actions", "legal_moves", "valid_actions", "available_actions")
_OTHER_KEYS = ("avail_actions", "legal_actions_mask", *_INDEX_NAMES)
_INVERTED_KEYS = ("invalid_action_mask", "illegal_action_mask")
WATCHED_KEYS = (*MASK_KEYS, *_OTHER_KEYS[:2])
MEMBERS = tuple(f"{get}{key}" for get in ("", "get_") for key in (*MASK_KEYS, *_OTHER_KEYS))
"""An env's methods or attributes that may give its mask."""

FORM = (
    f'Give a true or false for each choice as "{USUAL_KEY}", in info or at the top of a Dict '
    'observation, from the reset on. To train without a mask, set masks="none".'
)


class Mask(NamedTuple):
    """Where an env gives an action mask."""

    source: str
    """"observation" or "info". What a method gives is put in the info, under the method's name."""
    key: str
    is_member: bool = False
    problem: str = ""
    """Why it cannot be obeyed, if it cannot."""
    is_doubtful: bool = False
    """Whether it may be something else, so that a run warns of it and goes on."""

    def __str__(self) -> str:
        return f"the env's {self.key}" if self.is_member else f"{self.source}[{self.key!r}]"


def in_values(seen: Space, acts: Space, observation: Any, info: Any) -> Iterator[Mask]:
    """The masks in an observation and its info."""
    if not (choices := ActionLayout(acts).choices):
        return
    tree, info = as_tree(seen), info or {}
    parts = {k: observation[k] for k in tree if k in observation} if isinstance(tree, dict) else {}
    for source, values in (("observation", parts), ("info", info)):
        given = [key for key in MASK_KEYS if key in values]
        yield from (Mask(source, k) for k in given if k == USUAL_KEY or values[k] is not None)
        for key in _OTHER_KEYS:
            if key in values and _is_mask(values[key], choices, key):
                yield Mask(source, key)
            elif key in values and _indices(values[key], acts) is not None:
                yield Mask(source, key, problem="lists actions")
        if "mask" in values and _is_mask(values["mask"], choices, "mask"):
            is_tianshous = source == "observation" and "obs" in values
            problem = "" if is_tianshous else "may mask something else"
            yield Mask(source, "mask", problem=problem, is_doubtful=not is_tianshous)
        for key in values.keys() & _INVERTED_KEYS:
            yield Mask(source, key, problem="may be true for the actions that are not allowed")
        for outer, inner in values.items():
            paths = (
                (path for path, _ in trees.named_leaves(inner, "")) if outer not in given else ()
            )
            if any(f"[{key!r}]" in path for path in paths for key in MASK_KEYS):
                yield Mask(source, outer, problem="is nested")


def first_usable(seen: Space, acts: Space, observation: Any, info: Any) -> Mask | None:
    """The first mask in an observation and its info that can be obeyed."""
    found = in_values(seen, acts, observation, info)
    return next((mask for mask in found if not mask.problem), None)


def first_allowed(space: Space, layout: ActionLayout, masks: Array) -> Tree:
    """For each row of masks, the first choices that it allows, and the values nearest to 0."""
    samples = np.zeros((len(masks), layout.continuous + len(layout.counts)), np.float32)
    samples[:, layout.continuous :] = ((masks[:, layout.places] != 0) & layout.real).argmax(axis=2)

    def within_bounds(leaf: Any, values: Array) -> Array:
        return values.clip(leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else values

    return layout.cast(trees.tree_map(within_bounds, as_tree(space), layout.decode(samples)))


def in_members(env: Any) -> list[Mask]:
    """The env's members that give a mask, or seem to. The env must have been reset."""
    choices, found = ActionLayout(env.action_space).choices, []
    for name in member_names(env) if choices else ():
        member = functools.partial(Mask, "info", name, True)
        if (layer := _holder(env, name)) is None:
            if "mask" in name:
                found.append(member("needs arguments", is_doubtful=True))
            continue
        try:
            value = _read(layer, name)
        except (NotImplementedError, AttributeError):
            continue
        except Exception as error:
            found.append(member(f"raised {error!r:.80}", is_doubtful="mask" not in name))
            continue
        is_list = _lists(name) and _indices(value, layer.action_space) is not None
        if (
            is_list
            or (name in MASK_KEYS and hasattr(value, "__len__"))
            or _is_mask(value, choices, name)
        ):
            between = itertools.takewhile(lambda outer, x=layer: outer is not x, layers_of(env))  # type: ignore[misc]
            changer = next((type(x).__name__ for x in between if _changes_actions(x)), "")
            return [
                member(changer and f"is for the actions that {changer} gives, not those it takes")
            ]
    return found


def member_names(env: Any) -> list[str]:
    names = {name for layer in layers_of(env) for name in dir(layer)}
    return [name for name in MEMBERS if name in names]


def in_game_members(game: Any) -> list[Mask]:
    """A game's methods are not called, since it is not known whose mask they give."""
    layers = layers_of(game)
    methods = [
        n for n in member_names(game) if any(callable(getattr(type(x), n, None)) for x in layers)
    ]
    return [Mask("info", n, True, "is not read in a game", "mask" not in n) for n in methods]


def _changes_actions(wrapper: Any) -> bool:
    return (
        isinstance(wrapper, gymnasium.ActionWrapper)
        or wrapper.action_space != wrapper.env.action_space
    )


def _lists(name: str) -> bool:
    return name.removeprefix("get_") in _INDEX_NAMES


def put_in_info(env: Any, name: str) -> None:
    """Has the env's results hold what its member gives. The env stays what it was to a loop."""
    if _holder(env, name) is not None:
        env.reset, env.step = _WithMask(env, env.reset, name), _WithMask(env, env.step, name)


class _WithMask:
    def __init__(self, env: Any, method: Any, name: str) -> None:
        self._layer, self._space = _holder(env, name), env.action_space
        self._method, self._name = method, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._method(*args, **kwargs)
        if not (isinstance(result, tuple) and isinstance(result[-1], dict)):
            return result  # The engine names that breach.
        if self._name in result[-1] or (len(result) == 5 and result[2]):  # None is needed.
            return result
        return *result[:-1], {
            **result[-1],
            self._name: as_mask(self._name, _read(self._layer, self._name), self._space),
        }


def as_mask(member: str, value: Any, space: Space) -> Any:
    """What one of an env's MEMBERS gave, which under some names may be a list of actions."""
    if not _lists(member) or np.asarray(value).dtype == bool:
        return value
    if isinstance(space, spaces.Discrete) and _is_mask(value, int(space.n), member):
        return value
    if (indices := _indices(value, space)) is None:
        raise InvalidValue(f"{member} gave {value!r:.60}, not a list of different actions")
    return np.isin(np.arange(cast(spaces.Discrete, space).n), indices)


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has this member, unless it is a method that needs arguments."""
    layer = next((layer for layer in layers_of(env) if name in dir(layer)), None)
    if callable(inspect.getattr_static(layer, name, None)):
        try:
            inspect.signature(getattr(layer, name)).bind()
        except TypeError:
            return None
    return layer


def _read(layer: Any, name: str) -> Any:
    value = getattr(layer, name)
    value = value() if callable(value) else value
    return list(value) if isinstance(value, range | set | Iterator | KeysView) else value


def _flat(value: Any) -> Any:
    try:
        parts = leaves(value) if isinstance(value, Mapping | tuple) and len(value) else [value]
        parts = [list(x) if isinstance(x, set) else x for x in parts if x is not None]
        return np.concatenate([np.ravel(part) for part in parts])
    except (TypeError, ValueError):
        return np.array([None])


def _is_mask(value: Any, choices: int, name: str) -> bool:
    """Under a name that lists may have, [0, 1] is a list of both of two actions."""
    flat = _flat(value)
    if flat.dtype.kind not in "biuf" or flat.size != choices or not np.isin(flat, (0, 1)).all():
        return False
    may_be_list = _lists(name) and flat.dtype.kind in "iu"
    return not (may_be_list and len(set(flat.tolist())) == choices)


def _indices(value: Any, space: Space) -> Any:
    """The places of the actions that a list names, or None if it is no such list."""
    if not (
        isinstance(space, spaces.Discrete)
        and isinstance(value, list | tuple | set | range | np.ndarray)
    ):
        return None
    if (flat := _flat(value)).size and flat.dtype.kind not in "iu":
        return None
    places = flat - space.start
    are_actions = ((places >= 0) & (places < space.n)).all()
    return places if are_actions and len(set(places.tolist())) == len(places) else None
