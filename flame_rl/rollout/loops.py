"""Runs the user's own `collect_episode` for a whole group at once, each call as a greenlet."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import greenlet
import numpy as np

from flame_rl.data.batch import BatchBuilder
from flame_rl.data.episode import Episode
from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine, reward_terms_in
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng
from flame_rl.rollout import alignment
from flame_rl.rollout.collectors import cannot_act, success_flags, success_in
from flame_rl.rollout.info_totals import InfoTotals
from flame_rl.rollout.loop_env import EngineMirror, EnvProxy, LoopEnv, LoopPolicy
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult
from flame_rl.seeding import EpisodeSeeds
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue

Loop = Callable[[Any, Any, int], Episode]


class _Call:
    """One call of the loop."""

    def __init__(self, loop: Loop, env: LoopEnv, piece: int, masked: bool) -> None:
        self.env, self.slot, self.seed, self.piece = env, env._slot, env._own_seed, piece
        self.policy = LoopPolicy(self.env, masked)
        self.greenlet = greenlet.greenlet(loop)
        self.episode: Any = None

    def info(self) -> Any:
        given, latest = self.policy._info, self.env._last[4]
        return latest if given is None else {**latest, **given}


class LoopCollector:
    """Plays one request with the user's loop, and answers the loops' `policy.act` in one batch."""

    def __init__(
        self,
        loop: Loop,
        spec: EnvSpec,
        stand_in: type[Engine],
        engine: GymnasiumEngine,
        policy: BatchedPolicy,
        request: RolloutRequest,
        rng: Rng,
    ) -> None:
        self._loop, self._engine, self._policy, self._rng = loop, engine, policy, rng
        self._seeds = EpisodeSeeds(request.seed, request.purpose, request.episodes)
        engine.cap = request.max_steps
        self._mirror = EngineMirror.open(spec, engine, stand_in)
        self._builder = BatchBuilder()
        self._history = policy.history(request.slots)
        self._masked = "action_mask" in policy.preprocessor.info_keys
        self._calls: list[_Call] = []
        self._live: list[Any] = [None] * request.slots
        self._pieces = np.zeros(request.slots, np.int64)
        self._info_totals = InfoTotals(request.info_metrics)
        self._reward_terms: dict[str, float] = defaultdict(float)

    def play(self) -> RolloutResult:
        try:
            observations = self._advance(self._live.copy())
            while self._live:
                observations = self._advance(self._act(observations))
        finally:
            for call in self._live:
                if call and call.greenlet:  # Its `finally` blocks run now, and not at some GC.
                    call.greenlet.throw()
        return self._finish()

    def _act(self, observations: Tree) -> list[Any]:
        engine, history, live = self._engine, self._history, self._live
        try:
            engine.observations.check(observations)
        except InvalidValue as invalid:
            raise self._bad_observation(invalid, live[invalid.row]) from None
        infos = self._infos(live, [call.info() for call in live]) if engine.info_keys else {}
        try:
            if history.elapsed.max() >= engine.cap:
                raise InvalidValue(
                    "collect_episode went on past the step cap. Pass `truncated` to episode.add "
                    "and stop when episode.done, or raise max_episode_steps",
                    int(history.elapsed.argmax()),
                )
            step = self._policy.act(history, observations, infos, self._rng)
        except InvalidValue as invalid:
            engine.elapsed[live[invalid.row].slot] = history.elapsed[invalid.row]
            raise cannot_act(engine, live[invalid.row].slot, invalid) from None
        self._builder.add(self._pieces, step)
        if self._mirror:
            self._mirror.step([call.env for call in live], step["actions"])
        return engine.actions.split(step["actions"])

    def _infos(self, calls: list[_Call], infos: list[Any]) -> dict[str, Array]:
        try:
            return self._engine.keep(infos)
        except InvalidValue as invalid:
            call = calls[invalid.row]
            self._engine.seeds[call.slot] = call.seed  # Its slot may have gone on to another.
            raise call.env._locate(invalid) from None

    def _advance(self, actions: list[Any]) -> Tree:
        """Runs each loop on to its next `act`, and returns the observations that they wait on."""
        live, write = self._live, self._engine.observations.write
        observations = self._engine.observations.zeros(len(live))
        acted, free = live.copy(), []
        with self._locating():
            for row, (call, action) in enumerate(zip(acted, actions, strict=True)):
                self._row = row
                value = call.greenlet.switch(action) if call else None
                if call and not call.greenlet.dead:
                    write(observations, row, value)
                    continue
                if call:
                    call.episode = alignment.as_episode(value, call.seed)
                free.append(row)
                live[row] = None
            slots = [acted[row].slot if acted[row] else row for row in free]
            for row, env in zip(free, self._new_envs(slots), strict=False):
                self._row = row
                write(observations, row, self._begin(row, env))
        lasts = [call.env._last for call in acted if call]
        for name, term in reward_terms_in([last[4] for last in lasts]).items():
            self._reward_terms[name] += term.sum()
        if self._info_totals.keys and lasts:
            self._add_infos([call for call in acted if call])
        if self._history.steps:
            self._history.reward(np.array([last[1] for last in lasts], np.float64))
        if free:
            kept = np.array([row for row, call in enumerate(live) if call], np.int64)
            self._live = [call for call in live if call]
            self._pieces = np.array([call.piece for call in self._live], np.int64)
            if len(kept) < len(live):
                self._history.keep(kept)
                return trees.take(observations, kept)
        return observations

    def _add_infos(self, calls: list[_Call]) -> None:
        infos = self._infos(
            calls, [call.env._last[4] if call.greenlet.dead else call.info() for call in calls]
        )
        counted = np.array([not call.env._failed for call in calls])
        ended = np.array([call.greenlet.dead and call.episode.done for call in calls])
        self._info_totals.add(infos, counted, ended)

    @contextlib.contextmanager
    def _locating(self) -> Iterator[None]:
        """Says which episode an error came from."""
        try:
            yield
        except InvalidValue as invalid:
            invalid.row = self._row
            raise self._bad_observation(invalid, self._live[self._row]) from None
        except Exception as error:
            if self._live[self._row] and not hasattr(error, "__notes__"):
                error.add_note(f"In the episode with seed {self._live[self._row].seed}.")
            raise

    def _new_envs(self, slots: list[int]) -> list[LoopEnv]:
        """For as many of these slots as there are episodes left."""
        seeds = self._seeds.take(len(slots)).tolist() if slots else []
        if self._mirror and seeds:
            return self._mirror.envs(slots[: len(seeds)], seeds)
        return [LoopEnv(self._engine, *pair) for pair in zip(slots, seeds, strict=False)]

    def _begin(self, row: int, env: LoopEnv) -> Any:
        """Runs a new call of the loop to its first `act`."""
        piece = int(self._builder.open([env._own_seed])[0])
        call = self._live[row] = _Call(self._loop, env, piece, self._masked)
        self._calls.append(call)
        self._history.elapsed[row] = 0
        value = call.greenlet.switch(EnvProxy(call.env), call.policy, call.seed)
        if call.greenlet.dead:
            alignment.as_episode(value, call.seed)
            raise alignment.breach(call.seed, 1, "it returned without calling policy.act")
        return value

    def _bad_observation(self, invalid: InvalidValue, call: _Call) -> ContractError:
        self._engine.elapsed[call.slot] = self._history.elapsed[invalid.row]
        return ContractError(
            f"After {self._engine.moment(call.slot)} in {self._engine.name}, policy.act was given "
            f"what does not fit the env's observation space: {invalid}. Pass it one observation as "
            "the env gives it; a change of shape belongs in a wrapper or a connector."
        )

    def _finish(self) -> RolloutResult:
        calls, engine = self._calls, self._engine
        episodes = [call.episode for call in calls]
        failed: Array = np.array([call.env._failed for call in calls])
        self._builder.close(
            np.arange(len(calls)),
            engine.observations.zeros(len(calls)),
            self._infos(calls, [call.env._last[4] for call in calls]),
            np.array([episode.terminated for episode in episodes]) & ~failed,
            np.array([episode.truncated for episode in episodes]) & ~failed,
        )
        batch = self._builder.finish()
        alignment.complete(batch, episodes, engine.observations, engine.name)
        for call in calls:
            if call.env._last[2] and not call.episode.done:
                raise alignment.lost_ending(call.seed, call.env._steps)
        if failed.any():
            batch = batch.without_last_step(failed)
        told = {piece: success_in(call.env._last[4]) for piece, call in enumerate(calls)}
        statistics = batch.steps, batch.returns(), batch.lengths, failed
        result = RolloutResult({SOLE_POLICY: batch}, *statistics, reward_terms=self._reward_terms)
        result.successes = success_flags(told, len(calls))
        result.info_totals = self._info_totals.totals
        return result
