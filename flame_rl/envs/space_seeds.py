"""Seeds an env's spaces for each episode, for the envs and loops that sample from them."""

from typing import Any

from flame_rl.envs.spaces import Space, as_tree
from flame_rl.envs.trees import leaves

_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835


class SpaceSeeder:
    """`Space.seed` takes longer than a short episode, so this sets each generator's state."""

    def __init__(self, env: Any) -> None:
        layers = (env, getattr(env, "unwrapped", env))
        spaces = [
            getattr(e, n, None) for e in layers for n in ("action_space", "observation_space")
        ]
        found = [leaf for space in spaces for leaf in leaves(as_tree(space))]  # type: ignore[arg-type]
        self._leaves: list[Space] = list(
            {id(x): x for x in found if hasattr(x, "np_random")}.values()
        )
        for leaf in self._leaves:
            leaf.seed(0)  # So that each has a generator of its own, of the usual kind.

    def seed(self, seed: int) -> None:
        for index, leaf in enumerate(self._leaves):
            leaf.np_random.bit_generator.state = {
                "bit_generator": "PCG64",
                "state": {
                    "state": (seed + 1) * _SPREAD % 2**128,
                    "inc": (2 * index + 1) * _SPREAD % 2**128,
                },
                "has_uint32": 0,
                "uinteger": 0,
            }
