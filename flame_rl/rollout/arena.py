"""What an executor keeps between calls for envs of many agents. All of it is only a cache."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flame_rl.envs import factory as factories
from flame_rl.envs.boundary import Misfit
from flame_rl.envs.engine import EnvCall, EnvOptions
from flame_rl.envs.engines import game_engine
from flame_rl.envs.factory import EnvFactory
from flame_rl.envs.games import Game, View, as_game
from flame_rl.envs.spaces import check_supported
from flame_rl.errors import ContractError
from flame_rl.rollout.blueprint import Blueprint, random_blueprint
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.matches import Matches
from flame_rl.rollout.orders import Order, Probe, Result, TeamParcel
from flame_rl.rollout.policy import Policy
from flame_rl.rollout.sides import Side
from flame_rl.seeding import Purpose, derive, isolated
from flame_runner.objects import ObjectRef, get_object

_PROBE_STEPS = 8


class _Loaded(NamedTuple):
    key: str
    pickled: bytes
    blueprint: Blueprint
    decider: Decider


class Arena:
    def __init__(self) -> None:
        self._games: dict[str, list[Game]] = {}
        self._applied: dict[Game, int] = {}
        self._loaded: dict[str, _Loaded] = {}

    def play(
        self, factory: EnvFactory, order: Order, options: EnvOptions, parcel: TeamParcel
    ) -> Result:
        engine = None if parcel.env_calls else game_engine(factory, options)
        if engine:  # Its games cost nothing to build.
            games: Sequence[Game] = [engine() for _ in range(order.slots)]
        else:
            games = self._open(factory, order, options)
        key = order.seed, order.purpose, order.group
        self._loaded = {name: self._loaded[name] for name in parcel.names if name in self._loaded}
        rng, sides = np.random.default_rng([*key, order.call, 1]), {}
        for name in dict.fromkeys(n for lineup in order.lineups for n in lineup.policies.values()):
            _, _, blueprint, decider = self._load(name, parcel.policies[name])
            is_certain = order.deterministic and blueprint.network.head != "uniform"
            sides[name] = Side(blueprint, decider, options.info_keys, None if is_certain else rng)

        for game in games:
            self._catch_up(game, parcel.env_calls)
        with isolated(derive(*key, order.call)):
            return Matches(factory.name, games, sides, order).play()

    def close(self) -> None:
        self._applied.clear()
        while self._games:
            for game in self._games.popitem()[1]:
                factories.close(game.env)

    def _open(self, factory: EnvFactory, order: Order, options: EnvOptions) -> list[Game]:
        """Episodes are whole, so all groups share the envs."""
        if options.one_env and order.env not in self._games:
            self.close()
        games = self._games.setdefault(order.env, [])
        for slot in range(len(games), order.slots):
            with isolated(derive(order.seed, Purpose.BUILDING, slot)):
                games.append(as_game(factory(many_agents=True)))
        return games

    def _catch_up(self, game: Game, calls: Sequence[EnvCall]) -> None:
        for call in calls[self._applied.get(game, 0) :]:
            factories.call_method(game.env, *call)
            self._applied[game] = self._applied.get(game, 0) + 1

    def _load(self, name: str, ref: ObjectRef) -> _Loaded:
        """A policy is fetched when it first plays here, and again only once it has changed."""
        loaded = self._loaded.get(name)
        if not loaded or loaded.key != ref.key:
            pickled, weights, _ = get_object(ref)
            if not loaded or loaded.pickled != pickled:
                blueprint = pickle.loads(pickled)
                loaded = _Loaded("", pickled, blueprint, Decider(blueprint))
            loaded.decider.load(weights)
            loaded = self._loaded[name] = loaded._replace(key=ref.key)
        return loaded


def probe_agents(factory: EnvFactory, options: EnvOptions, seed: int) -> dict[str, Probe]:
    """An agent's first turn shows whether its info has a mask, so this plays a little at random."""
    game = as_game(factory(many_agents=True))
    kind = (game_engine(factory, options) or game).kind

    def probe(name: str, in_info: bool) -> Probe:
        seen, acts = (
            game.env.observation_space(game.ids[name]),
            game.env.action_space(game.ids[name]),
        )
        check_supported(seen, f"The observation space of {name}")
        check_supported(acts, f"The action space of {name}")
        return Probe.of(seen, acts, in_info, 0, kind)

    found: dict[str, Probe] = {}
    try:
        game.reset(seed)
        for step in range(len(game.ids) + _PROBE_STEPS):
            for name, (_, info) in game.waiting.items():
                found[name] = found.get(name) or probe(name, "action_mask" in (info or {}))
            if len(found) == len(game.ids) or not game.env.agents:
                break
            game.step({n: _any_action(found[n], view, step) for n, view in game.waiting.items()})
        like_others = any(each.mask == "info" for each in found.values())
        return {name: found.get(name) or probe(name, like_others) for name in game.ids}
    except Misfit as misfit:
        raise ContractError(
            f"In {factory.name}, in a trial game: {misfit}. Mend the env."
        ) from None
    finally:
        factories.close(game.env)


def _any_action(probe: Probe, view: View, seed: int) -> Any:
    policy = Policy(random_blueprint(probe.observation_space, probe.action_space, probe.mask), {})
    policy.reset(seed)
    return policy.act(view[0], info=view[1])
