"""Simulators of which only so many can be had, and machines that must not be driven twice."""

import functools
import json
import logging
import os
import random
import socket
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.errors import InputError
from small_runs import outcome, train
from toy_games import Nim

ONE = {"envs": 1, "horizon": 8, "iterations": 6}


class Simulator:
    """A server on loopback that accepts one connection, and keeps what it is sent."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.messages = self._listener.getsockname()[1], []
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with self._listener:
            connection = self._listener.accept()[0]
        with connection, connection.makefile("rw") as stream:
            for line in stream:
                self.messages.append(json.loads(line))
                print("ok", file=stream, flush=True)

    def heard(self, word):
        """Once its client has hung up."""
        self._thread.join(30)
        assert not self._thread.is_alive()
        return [value for said, value in self.messages if said == word]


class Client(gymnasium.Env):
    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(2)

    def __init__(self, ports, noise=0.0):
        port = ports if isinstance(ports, int) else ports[flame_rl.env_index()]
        self._connection = port and socket.create_connection(("127.0.0.1", port))
        self._stream = port and self._connection.makefile("rw")
        self._noise, self._level = noise, 1

    def _say(self, word, value=None):
        if self._stream:
            print(json.dumps([word, value]), file=self._stream, flush=True)
            assert self._stream.readline()

    def _observe(self):
        noise = self._noise * random.SystemRandom().random()
        return np.float32([self._position + noise, self._level])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._say("reset", seed)
        self._position, self._steps = self.np_random.uniform(), 0
        return self._observe(), {}

    def step(self, action):
        self._say("step", action)
        self._position, self._steps = self._position + action, self._steps + 1
        return self._observe(), float(action * self._level), False, self._steps == 11, {}

    def set_level(self, level):
        self._say("level", level)
        self._level = level

    def action_masks(self):
        return np.array([True, self._steps % 3 > 0])

    def close(self):
        self._say("close")
        if self._stream:
            self._stream.close()
            self._connection.close()


def note(value):
    with open("notes", "a") as notes:
        print(json.dumps(value), file=notes)


def take_notes():
    lines = Path("notes").read_text().splitlines()
    os.remove("notes")
    return [json.loads(line) for line in lines]


def raise_level(run, metrics, episodes):
    if metrics["iteration"] % 2:
        run.call_envs("set_level", metrics["iteration"] + 1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"workers": 2, "eval_every": 2, "eval_episodes": 3},
        {"eval_every": 1, "eval_episodes": 2, "overlap": True, "one_env": True},
        {"eval_every": 1, "eval_episodes": 2, "overlap": True, "workers": 1},
        {"step_timeout": 30, "eval_every": 2, "eval_episodes": 2},
    ],
    ids=str,
)
def test_a_simulator_that_accepts_one_connection_follows_a_curriculum_and_is_closed_once(settings):
    simulator = Simulator()
    env = functools.partial(Client, simulator.port)
    run = train(env, callbacks=[raise_level], **ONE | settings | {"iterations": 8})
    assert run.metrics[-1]["env_steps"] == 64
    assert simulator.heard("level")[:3] == [2, 4, 6]
    assert simulator.heard("close") == [None]
    assert simulator.messages[-1] == ["close", None]


def test_checking_and_evaluating_connect_once_too():
    simulator = Simulator()
    assert flame_rl.check(functools.partial(Client, simulator.port), envs=1).is_repeatable
    assert simulator.heard("close") == [None]
    simulator = Simulator()
    result = flame_rl.evaluate(None, functools.partial(Client, simulator.port), 20, envs=1)
    assert result.lengths.tolist() == [11] * 20
    assert simulator.heard("close") == [None]


def test_one_game_is_built_once():
    def make():
        note("built")
        return Nim()

    train(make, envs=1, eval_every=1, eval_episodes=2, iterations=2)
    assert take_notes() == ["built"]


def test_each_env_connects_once_to_the_port_of_its_index_and_eval_env_comes_last():
    simulators = [Simulator() for _ in range(4)]
    env = functools.partial(Client, [simulator.port for simulator in simulators])

    def evaluate(run, metrics, episodes):
        assert len(run.evaluate(9).returns) == 9

    train(env, envs=3, groups=2, workers=2, callbacks=[evaluate, raise_level])
    for simulator in simulators[:3]:
        assert simulator.heard("step")
        assert simulator.heard("close") == [None]
    assert not simulators[3].messages
    simulators = [Simulator(), simulators[3]]
    env = functools.partial(Client, [simulator.port for simulator in simulators])
    train(env, eval_env=env, eval_episodes=2, callbacks=[raise_level], out="apart", **ONE)
    assert len(simulators[1].heard("step")) == 22


def test_an_env_that_asks_for_its_index_too_late_is_refused():
    class Late(Client):
        def reset(self, **kwargs):
            flame_rl.env_index()

    assert flame_rl.env_index() == 0
    with pytest.raises(InputError, match="Call it in the env's __init__"):
        train(functools.partial(Late, 0))


@pytest.mark.parametrize(
    ("args", "message"), [(["set_levl", 1], "set_level"), (["set_level"], "level")]
)
def test_a_call_that_cannot_be_made_is_refused_before_it_is_checkpointed(args, message):
    env = functools.partial(Client, 0)
    with pytest.raises(InputError, match=message):
        train(env, callbacks=[lambda run, *_: run.call_envs(*args)], checkpoint_every=1, **ONE)
    assert len(train(env, resume=True, **ONE).metrics) == 6


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lent_env_gives_the_same_weights_across_a_resume(overlap):
    def stop_at(iteration):
        def stop(run, metrics, episodes):
            if metrics["iteration"] == iteration + 1:
                raise KeyboardInterrupt

        return stop

    env = functools.partial(Client, 0)
    settings = ONE | {"eval_every": 1, "eval_episodes": 1, "checkpoint_every": 1}
    settings["overlap"] = overlap
    train(env, callbacks=[raise_level], out="whole", **settings)
    for iteration in range(1, 6):
        with pytest.raises(KeyboardInterrupt):
            train(env, callbacks=[stop_at(iteration), raise_level], resume=True, **settings)
    train(env, callbacks=[raise_level], resume=True, **settings)
    assert outcome("run") == outcome("whole")


def test_evaluation_on_the_only_env_leaves_the_weights_as_they_are():
    env = functools.partial(Client, 0)
    plain = train(env, out="plain", **ONE).policy._weights
    evaluated = train(env, eval_every=1, eval_episodes=1, **ONE).policy._weights
    assert all(np.array_equal(plain[key], evaluated[key]) for key in plain)


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_actions_are_replayed_only_into_an_env_that_is_seen_to_repeat_itself(envs, noise, caplog):
    class Watched(Client):
        def __init__(self):
            super().__init__(0, float(os.path.exists("is_real")))

        def reset(self, *, seed=None, options=None):
            note(seed)
            return super().reset(seed=seed)

    train(Watched, **ONE | {"envs": envs, "iterations": 1})
    unfinished = {seed for seed in take_notes() if seed % 2 == 0}  # Training has the even ones.
    if noise:  # What was a simulator is now the machine itself.
        Path("is_real").touch()
    with caplog.at_level(logging.WARNING):
        train(Watched, resume=True, **ONE | {"envs": envs, "iterations": 2})
    assert len(unfinished) == envs
    assert unfinished & set(take_notes()) == (set() if noise else unfinished)
    assert ("did not repeat itself" in caplog.text) == bool(noise)


def test_with_replay_off_the_only_env_takes_no_step_but_those_of_training():
    simulator = Simulator()
    train(functools.partial(Client, simulator.port), recovery_steps=0, **ONE)
    assert len(simulator.heard("step")) == 48


def test_replay_ends_once_it_has_been_seen_to_differ(caplog):
    class Drifting(Client):
        """Repeats itself in a trial, whose seeds are odd."""

        def reset(self, *, seed=None, options=None):
            self._noise = float(seed % 2 == 0)
            note(seed)
            return super().reset(seed=seed)

    settings = ONE | {"eval_every": 1, "eval_episodes": 1}
    train(functools.partial(Drifting, 0), **settings | {"iterations": 3})
    train(functools.partial(Drifting, 0), resume=True, **settings)
    seeds = [seed for seed in take_notes() if seed % 2 == 0]
    assert len(seeds) - len(set(seeds)) == 1
    assert "could not be replayed and was cut" in caplog.text


def test_an_episode_that_a_call_and_an_evaluation_cut_is_told_of(caplog):
    train(functools.partial(Client, 0), callbacks=[raise_level], eval_every=1, **ONE)
    assert caplog.text.count("could not be replayed and was cut") == 1


def test_an_env_that_asks_for_its_index_has_one_by_default_and_eval_env_is_built_once():
    def make():
        note(flame_rl.env_index())
        return Client(0)

    how = {"iterations": 1, "horizon": 8, "eval_env": make, "eval_episodes": 9, "quiet": True}
    assert flame_rl.train("ppo", make, workers=0, **how).settings.envs == 1
    assert take_notes() == [0, 1]
    flame_rl.train("ppo", make, workers=0, envs=3, **how)
    assert sorted(take_notes()) == [0, 1, 2, 3]


class Reach(Client):
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Client.observation_space)
    )

    def __init__(self):
        super().__init__(0)
        note("built")

    def _observe(self):
        seen = super()._observe()
        return {"observation": seen, "achieved_goal": seen, "desired_goal": np.float32([5, 1])}

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}), *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = 1 if desired_goal[0] == 5 else self._level  # Only hindsight sees the level.
        return -cost * float(abs(achieved_goal[0] - desired_goal[0]) > 0.5)


def test_hindsight_on_the_only_env_is_the_same_on_any_executors_with_overlap():
    how = ONE | {"her": True, "overlap": True, "warm_up": 8, "minibatch": 8, "hidden": (8,)}
    how |= {"eval_every": 1, "eval_episodes": 1, "callbacks": [raise_level], "quiet": True}
    flame_rl.train("dqn", Reach, workers=0, out="alone", **how)
    assert take_notes() == ["built"]
    flame_rl.train("dqn", Reach, workers=1, out="run", **how)
    assert outcome("run") == outcome("alone")
