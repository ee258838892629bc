"""Gymnasium's MuJoCo models, less the work that changes no bit of a step.

A small model's step spends much of its time looking for geoms that may touch, and for bodies that
move apart from each other. Both searches have the same answer every time.
"""

import copy
import functools
import inspect
import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from flame_rl.envs.physics.models import fingerprint
from flame_rl.envs.spec import without_deprecations

COMPARED_VERSIONS = ("4.2.",)
"""Versions of MuJoCo in which a lean model has been seen to give the same bits."""
LEANEST = 2
_STRUCTURE = operator.attrgetter(
    *("body_parentid", "jnt_type", "jnt_bodyid", "geom_bodyid", "geom_type", "geom_contype"),
    *("geom_conaffinity", "geom_priority", "geom_solref", "geom_solimp", "geom_adhesion"),
    *("geom_surfacevel", "npair", "nexclude", "neq", "nflex", "nmocap", "nplugin"),
    "opt.disableflags",
)


def lean_model(env: Any, leanness: int) -> Any:
    """A model that steps as the env's does, and may not be drawn. It is shared, so only read it.

    A leanness of 0 is a copy, 1 leaves out scenery and islands, and 2 also lists the pairs.
    """
    with without_deprecations():
        if leanness and mujoco.__version__.startswith(COMPARED_VERSIONS) and _is_like_stock(env):
            return _compile(env.fullpath, leanness > 1, fingerprint(env.model))
    return copy.copy(env.model)


def _is_like_stock(env: Any) -> bool:
    """Whether it has the bodies, joints and rules of contact of its task's own model.

    With others, the order of contacts may differ where no short trial would reach.
    """
    from gymnasium.envs.mujoco.mujoco_env import expand_model_path  # Gymnasium 0.29 has none.

    stock = expand_model_path(inspect.signature(type(env)).parameters["xml_file"].default)
    if env.fullpath == stock:
        return True
    ours, theirs = (_STRUCTURE(x) for x in (env.model, mujoco.MjModel.from_xml_path(stock)))
    return all(map(np.array_equal, ours, theirs))


@functools.lru_cache(maxsize=16)
def _compile(path: str, list_pairs: bool, _fingerprint: bytes) -> Any:
    spec = mujoco.MjSpec.from_file(path)
    for scenery in (*spec.cameras, *spec.lights):
        spec.delete(scenery)
    for number, geom in enumerate(spec.geoms):
        geom.name = geom.name or f"geom {number}"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        for pair in _pairs(spec.compile()) if list_pairs else ():
            spec.add_pair(**pair)
        model = spec.compile()
    if list_pairs:  # No others are looked for.
        model.geom_contype = model.geom_conaffinity = 0
        model.body_contype = model.body_conaffinity = 0
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
    model.vis.global_.bvactive = 0
    return model


def _pairs(model: Any) -> Iterator[dict[str, Any]]:
    """The geoms that can touch, with the contact that MuJoCo gives two of equal priority."""
    for one, other in itertools.combinations(map(model.geom, range(model.ngeom)), 2):
        may_touch = (one.contype & other.conaffinity) | (other.contype & one.conaffinity)
        if may_touch and not _are_joined(model, one, other):
            yield {
                "geomname1": one.name,
                "geomname2": other.name,
                "condim": max(one.condim[0], other.condim[0]),
                "friction": np.maximum(one.friction, other.friction)[[0, 0, 1, 2, 2]],
                "solref": (one.solref + other.solref) / 2,
                "solimp": (one.solimp + other.solimp) / 2,
                "margin": one.margin[0] + other.margin[0],
                "gap": one.gap[0] + other.gap[0],
            }


def _are_joined(model: Any, one: Any, other: Any) -> bool:
    """Whether they are on one rigid part, or on a moving part and its child."""
    parent, child = sorted(model.body_weldid[geom.bodyid[0]] for geom in (one, other))
    return bool(parent == child or 0 < parent == model.body_weldid[model.body_parentid[child]])
