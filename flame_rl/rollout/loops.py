"""Runs the user's own `collect_episode` for a whole group at once, each call as a greenlet."""

from collections.abc import Callable
from typing import Any

import greenlet
import numpy as np

from flame_rl.data.batch import BatchBuilder
from flame_rl.data.episode import Episode
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng
from flame_rl.rollout import alignment, success
from flame_rl.rollout.loop_env import EngineMirror, EnvProxy, LoopEnv, LoopPolicy
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult
from flame_rl.rollout.vector import cannot_act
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
        engine: GymnasiumEngine,
        policy: BatchedPolicy,
        request: RolloutRequest,
        rng: Rng,
    ) -> None:
        self._loop, self._engine, self._batched, self._rng = loop, engine, policy, rng
        self._seeds = EpisodeSeeds(request.seed, request.purpose, request.episodes)
        engine.cap = request.max_steps
        self._mirror = EngineMirror.open(spec, engine, request)
        self._builder = BatchBuilder()
        self._history = policy.history(request.slots)
        self._masked = "action_mask" in policy.preprocessor.info_keys
        self._calls: list[_Call] = []
        self._live: list[Any] = [None] * request.slots
        self._pieces = np.zeros(request.slots, np.int64)

    def play_episodes(self) -> RolloutResult:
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
            step = self._batched.act(history, observations, infos, self._rng)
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
        acted, changed = live.copy(), False
        for row, (call, action) in enumerate(zip(acted, actions, strict=True)):
            try:
                value = call.greenlet.switch(action) if call else None
                if not call or call.greenlet.dead:
                    value, changed = self._replace(row, value), True
                    if not live[row]:
                        continue
                write(observations, row, value)
            except InvalidValue as invalid:
                invalid.row = row
                raise self._bad_observation(invalid, live[row]) from None
            except Exception as error:
                if live[row] and not hasattr(error, "__notes__"):
                    error.add_note(f"In the episode with seed {live[row].seed}.")
                raise
        if self._history.steps:
            self._history.reward(np.array([call.env._last[1] for call in acted], np.float64))
        if changed:
            kept = np.array([row for row, call in enumerate(live) if call], np.int64)
            self._live = [call for call in live if call]
            self._pieces = np.array([call.piece for call in self._live], np.int64)
            if len(kept) < len(live):
                self._history.keep(kept)
                return trees.take(observations, kept)
        return observations

    def _replace(self, row: int, returned: Any) -> Any:
        """Takes a finished call's episode, and runs the next call, if any, to its first `act`."""
        slot = row
        if old := self._live[row]:
            old.episode, slot = alignment.as_episode(returned, old.seed), old.slot
        self._live[row] = None
        if not (seeds := self._seeds.take(1)):
            return None
        piece = int(self._builder.open(seeds)[0])
        if self._mirror:
            env = self._mirror.env(slot, seeds[0], piece)
        else:
            env = LoopEnv(self._engine, slot, seeds[0])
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
        told = {piece: success.success_in(call.env._last[4]) for piece, call in enumerate(calls)}
        flags = success.as_flags(told, len(calls))
        statistics = batch.steps, batch.returns(), batch.lengths, failed
        return RolloutResult({SOLE_POLICY: batch}, *statistics, successes=flags)
