"""Runs the user's own `collect_episode` for a whole group at once, each call as a greenlet."""

from collections.abc import Callable
from typing import Any

import greenlet
import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.boundary import Misfit
from flame_rl.envs.engine import Engine
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.episode import Episode
from flame_rl.episodes.recorder import Recorder
from flame_rl.errors import ContractError
from flame_rl.rollout import alignment
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import Rng
from flame_rl.rollout.lockstep import cannot_act
from flame_rl.rollout.orders import Order, Result
from flame_rl.rollout.players import LoopEnv, LoopPolicy
from flame_rl.rollout.shadow import Shadow
from flame_rl.seeding import EpisodeSeeds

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


class Loops:
    def __init__(
        self,
        loop: Loop,
        engine: OrdinaryEngine,
        decider: Decider,
        order: Order,
        rng: Rng,
        twin: Engine | None,
    ) -> None:
        self._loop, self._engine, self._decider, self._rng = loop, engine, decider, rng
        self._seeds = EpisodeSeeds(order.seed, order.purpose, order.episodes)
        self._shadow = twin and Shadow(twin, engine, order)
        self._recorder = Recorder()
        self._history = decider.history(order.slots)
        self._masked = "action_mask" in decider.preprocessor.info_keys
        self._calls: list[_Call] = []
        self._live: list[Any] = [None] * order.slots
        self._pieces = np.zeros(order.slots, np.int64)

    def play_episodes(self) -> Result:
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
        except Misfit as misfit:
            raise self._bad_observation(misfit, live[misfit.row]) from None
        infos = self._infos(live, [call.info() for call in live]) if engine.info_keys else {}
        try:
            if history.elapsed.max() >= engine.cap:
                raise Misfit(
                    "collect_episode went on past the step cap. Pass `truncated` to episode.add "
                    "and stop when episode.done, or raise max_episode_steps",
                    int(history.elapsed.argmax()),
                )
            step = self._decider.act(history, observations, infos, self._rng)
        except Misfit as misfit:
            engine.elapsed[live[misfit.row].slot] = history.elapsed[misfit.row]
            raise cannot_act(engine, live[misfit.row].slot, misfit) from None
        self._recorder.add(self._pieces, step)
        if self._shadow:
            self._shadow.step([call.env for call in live], step["actions"])
        return engine.actions.split(step["actions"])

    def _infos(self, calls: list[_Call], infos: list[Any]) -> dict[str, Array]:
        try:
            return self._engine.keep(infos)
        except Misfit as misfit:
            call = calls[misfit.row]
            self._engine.seeds[call.slot] = call.seed  # Its slot may have gone on to another.
            raise call.env._locate(misfit) from None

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
            except Misfit as misfit:
                misfit.row = row
                raise self._bad_observation(misfit, live[row]) from None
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
        piece = int(self._recorder.open(seeds)[0])
        if self._shadow:
            env = self._shadow.env(slot, seeds[0], piece)
        else:
            env = LoopEnv(self._engine, slot, seeds[0])
        call = self._live[row] = _Call(self._loop, env, piece, self._masked)
        self._calls.append(call)
        self._history.elapsed[row] = 0
        value = call.greenlet.switch(call.env, call.policy, call.seed)
        if call.greenlet.dead:
            alignment.as_episode(value, call.seed)
            raise alignment.breach(call.seed, 1, "it returned without calling policy.act")
        return value

    def _bad_observation(self, misfit: Misfit, call: _Call) -> ContractError:
        self._engine.elapsed[call.slot] = self._history.elapsed[misfit.row]
        return ContractError(
            f"After {self._engine.moment(call.slot)} in {self._engine.name}, policy.act was given "
            f"what does not fit the env's observation space: {misfit}. Pass it one observation as "
            "the env gives it; a change of shape belongs in a wrapper or a connector."
        )

    def _finish(self) -> Result:
        calls, engine = self._calls, self._engine
        episodes = [call.episode for call in calls]
        failed: Array = np.array([call.env._failed for call in calls])
        self._recorder.close(
            np.arange(len(calls)),
            engine.observations.zeros(len(calls)),
            self._infos(calls, [call.env._last[4] for call in calls]),
            np.array([episode.terminated for episode in episodes]) & ~failed,
            np.array([episode.truncated for episode in episodes]) & ~failed,
        )
        batch = self._recorder.finish()
        alignment.complete(batch, episodes, engine.observations, engine.name)
        for call in calls:
            if call.env._last[2] and not call.episode.done:
                raise alignment.lost_ending(call.seed, call.env._steps)
        if failed.any():
            batch = batch.without_last_step(failed)
        return Result(batch, None, batch.steps, batch.returns(), batch.lengths, failed)
