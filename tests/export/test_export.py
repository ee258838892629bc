"""An exported graph, run in onnxruntime, acts as the loaded policy does."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from torch import nn
from typer.testing import CliRunner

import flame_rl
from flame_rl.cli import app
from flame_rl.connectors import (
    FrameStack,
    HideKeys,
    ObservationConnector,
    PreviousAction,
    PreviousReward,
)
from flame_rl.envs.spec import EnvSpec
from flame_rl.export import graph as exporting
from flame_rl.spaces import trees
from recording import train
from toy_envs import Cue, FewLegal, ImageCue, Noise
from toy_games import Sides

NESTED = spaces.Dict(
    linear=spaces.Box(-50, 200, (3,), np.float64),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    secret=spaces.Box(0, 1),
)
MIXED = spaces.Dict(
    gear=spaces.MultiDiscrete([2, 3], start=[4, -1]),
    level=spaces.Box(0, 9, (), np.int32),
    push=spaces.Box(np.float32([10, 0]), np.float32([30, np.inf])),
)
PAST = [PreviousAction(), PreviousReward(), FrameStack(3)]
REPLAY = {"warm_up": 0, "intensity": 8, "minibatch": 16}


def own_network(observation_space, output_space):
    return nn.Sequential(nn.LayerNorm(3), nn.Linear(3, output_space.shape[0]))


def export(folder, *flags):
    result = CliRunner().invoke(app, ["export", str(folder), "out/policy.onnx", *flags])
    if result.exception:
        raise result.exception
    assert b".py" not in Path("out/policy.onnx").read_bytes()
    return onnxruntime.InferenceSession("out/policy.onnx")


def named(tree, name=""):
    if not isinstance(tree, dict | tuple):
        return {name or "observation": tree}
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, x in pairs for k, v in named(x, f"{name}.{key}".strip(".")).items()}


@pytest.mark.parametrize(
    ("algorithm", "env", "how", "inputs"),
    [
        (
            *("ppo", functools.partial(Noise, NESTED, MIXED, [2, 3])),
            {"connectors": PAST, "critic_keys": ["secret"]},
            "linear parts.0 parts.1 action_mask previous_reward policy_state",
        ),
        ("r2d2", functools.partial(FewLegal, "observation"), REPLAY, "action_mask t policy_state"),
        (
            *("rnnsac", functools.partial(Noise, ImageCue.observation_space, MIXED["push"])),
            REPLAY | {"memory": "gru"},
            "observation policy_state",
        ),
        ("ppo", ImageCue, {"standardize_pixels": True, "lr": 1e-3}, "observation"),
        (
            *("ppo", functools.partial(Noise, NESTED, MIXED["push"])),
            {
                "connectors": [HideKeys(["secret"]), FrameStack(2, keys=["linear"])],
                "activation": "elu",
            },
            "linear parts.0 parts.1 policy_state",
        ),
        ("bc", Noise, {"steps_per_iteration": 5}, "observation"),
        ("ppo", Noise, {"network": own_network}, "observation"),
    ],
)
def test_the_graph_acts_as_the_loaded_policy(algorithm, env, how, inputs, monkeypatch):
    monkeypatch.setattr(own_network, "__module__", "recording")
    monkeypatch.setattr("recording.own_network", own_network, raising=False)
    how = how | ({"data": flame_rl.collect(env, None, 3, workers=0)} if algorithm == "bc" else {})
    run = train(algorithm, env, envs=4, horizon=8, iterations=2, **{"lr": 0.02} | how)
    session, live = export(run.folder, "--allow-imports"), EnvSpec(env).make()
    policy = flame_rl.load_policy(run.folder, allow_imports=True)
    ends = {end.name: end for end in session.get_inputs()}
    assert list(ends) == inputs.split()
    kinds = {name: end.type[7:-1].replace("float", "float32") for name, end in ends.items()}
    outputs, taken = [end.name for end in session.get_outputs()], set()
    for seed in range(12):
        (observation, info), reward, done = live.reset(seed=seed), 0.0, False
        state = np.zeros(ends["policy_state"].shape[1]) if "policy_state" in ends else None
        policy.reset()
        while not done:
            given = named(observation) | info | {"previous_reward": reward, "policy_state": state}
            feed = {name: np.array([given[name]] * (1 + seed % 3), kinds[name]) for name in ends}
            got = {n: x[-1] for n, x in zip(outputs, session.run(None, feed), strict=True)}
            state, action = (
                got.pop("next_policy_state", None),
                policy.act(observation, True, info, reward=reward),
            )
            assert list(got) == list(named(action, "action"))
            for ours, theirs in zip(got.values(), trees.leaves(action), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
                assert ours.dtype == np.asarray(theirs).dtype
            taken.add(str(action))
            observation, reward, done, _, info = live.step(action)
    assert len(taken) > 1


def test_one_policy_of_many_is_chosen_by_name():
    how = {"mapping": {"same": "x", "other": "y"}, "episodes_per_iteration": 32, "lr": 0.01}
    session = export(train("ppo", Sides, iterations=5, **how).folder, "--policy", "y")
    assert session.run(None, {"observation": np.array([0, 1])})[0].tolist() == [1, 0]


class Doubled(ObservationConnector):
    def __call__(self, steps):
        return 2 * steps.observations()


def test_a_connector_that_cannot_be_exported_is_named(tmp_path):
    run = train("ppo", Noise, envs=2, horizon=4, connectors=[Doubled()])
    with pytest.raises(ValueError, match="Doubled"):
        export(run.folder)

    with pytest.raises(ValueError, match=r"Doubled\(\) cannot be exported"):
        exporting.export(run.policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("**/*.onnx"))


class Clock(Cue):
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def show(self):
        return np.array([1.7e9 + 10 * self.side])


@pytest.mark.parametrize("connectors", [[], [FrameStack(2)]])
def test_values_that_float32_would_round_away_go_in_as_float64(connectors):
    policy = train("ppo", Clock, iterations=4, horizon=16, lr=0.01, connectors=connectors).policy
    inputs, _ = exporting.export(policy, Path("a.onnx"))
    given = {name: np.zeros_like(example.numpy()) for name, example in inputs.items()}
    given["observation"] = 1.7e9 + np.array([[0.0], [10.0]])
    assert onnxruntime.InferenceSession("a.onnx").run(None, given)[0].tolist() == [0, 1]
