"""What a Box is taken for, how a run says so, and how that is overridden."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl import InputError
from flame_rl.connectors import FrameStack
from flame_rl.policy.torch_networks import ImageEncoder
from flame_rl.spaces.images import interpret, reading_of
from recording import record, train
from toy_envs import Cue, Noise

INF = np.inf
TABLE, PICTURE = spaces.Box(-INF, INF, (8, 10, 5)), spaces.Box(0, 255, (9, 9, 3), np.uint8)
BOXES = {
    "Atari": (spaces.Box(0, 255, (210, 160, 3), np.uint8), "image", True),
    "stacked grey": (spaces.Box(0, 255, (4, 84, 84), np.uint8), "image", False),
    "stacked colour": (spaces.Box(0, 255, (4, 64, 64, 3), np.uint8), "image", True),
    "scaled grey": (spaces.Box(0, 1, (84, 84)), "image", False),
    "depth": (spaces.Box(0, INF, (64, 64, 1)), "image", True),
    "chess": (spaces.Box(0, 1, (8, 8, 111), bool), "board", True),
    "go": (spaces.Box(0, 1, (17, 9, 9), np.int8), "board", False),
    "xiangqi": (spaces.Box(0, 1, (10, 9, 14)), "board", True),
    "MinAtar": (spaces.Box(0, 1, (10, 10, 4), bool), "board", True),
    "prices": (TABLE, "table", False),
    "bounded prices": (spaces.Box(0, 1e6, (30, 60, 5)), "table", False),
    "counts": (spaces.Box(0, 10**6, (10, 10, 3), np.int64), "table", False),
    "Connect Four": (spaces.Box(0, 1, (6, 7, 2), np.int8), "table", False),
    "window": (spaces.Box(-INF, INF, (64, 40)), "table", False),
}


@pytest.mark.parametrize("name", BOXES)
def test_what_people_bring_is_taken_for_what_it_is(name):
    box, *expected = BOXES[name]
    assert list(reading_of(interpret(box, "auto"))[:2]) == expected


@pytest.mark.parametrize("box", [spaces.Box(-INF, INF, (10, 20)), spaces.Box(0, 255, (64,), "B")])
def test_stacking_frames_makes_no_image_of_a_table(box):
    _, [got] = record(lambda: Noise(box), connectors=[FrameStack(16)])
    assert got.inputs.shape[1:] == (16 * np.prod(box.shape),)


def test_every_cell_of_a_board_is_seen():
    board = torch.ones(1, 8, 8, 111, requires_grad=True)
    ImageEncoder(interpret(BOXES["chess"][0], "auto"))(board).sum().backward()
    assert board.grad.abs().sum(dim=3).all()


def test_an_image_without_bounds_is_normalized():
    _, seen = record(lambda: Noise(BOXES["depth"][0]), iterations=2, horizon=4)
    assert seen[0].inputs[0].mean() > 5
    assert abs(seen[1].inputs[0].mean()) < 0.5


def test_the_first_lines_tell_the_guess_and_a_setting_overrides_it_for_good(capsys):
    env = lambda: Noise(spaces.Dict(eye=PICTURE, prices=TABLE))  # noqa: E731
    train("ppo", env, quiet=False, horizon=2)
    said = capsys.readouterr().out
    assert (
        "observation['eye'] of shape (9, 9, 3) is taken for an image of 9 by 9, channels last"
        in said
    )
    assert "observation['prices'] of shape (8, 10, 5) is taken for a table" in said
    run = train("ppo", env, horizon=2, images='{"eye": "none", "prices": "Channels_First"}')
    later = train("ppo", env, horizon=2, init=run.folder)
    flame_rl.resume(later.folder, env=env, iterations=2, workers=0)
    weights = flame_rl.load_policy(later.folder)._weights
    assert weights["actor.body.encoders.1.layers.0.weight"].shape[1] == 8


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Noise, {"images": "channel_last"}, "Did you mean 'channels_last'"),
        (Noise, {"images": {"eye": "none"}}, "names 'eye', which the observation lacks"),
        (lambda: Noise(spaces.Discrete(10**12)), {}, "network= with an embedding"),
        (lambda: Noise(action_space=spaces.Discrete(10**12)), {}, "parts of a MultiDiscrete"),
        (lambda: Noise(PICTURE), {"horizon": 10**9}, "Lower envs or horizon"),
    ],
)
def test_what_is_unknown_or_too_large_is_refused_at_once(env, settings, message):
    with pytest.raises(InputError, match=message):
        train("ppo", env, **settings)


def test_a_cameras_frames_get_a_small_network_and_a_replay_that_cannot_fit_gets_none(monkeypatch):
    camera = spaces.Box(0, 255, (480, 640, 3), np.uint8)
    assert sum(p.numel() for p in ImageEncoder(interpret(camera, "auto")).parameters()) < 10**7
    monkeypatch.delattr(ImageEncoder, "__init__")
    with pytest.raises(InputError, match="Lower capacity"):
        train("dqn", lambda: Noise(camera), capacity=10**8)


@pytest.mark.parametrize(
    ("box", "value", "message"),
    [
        (spaces.Box(-INF, INF, (1,)), 1.7e9, "nothing scales it"),
        (spaces.Box(-INF, INF, (1,)), 1e-15, "too small to be normalized"),
        (spaces.Box(0, 255, (9, 9, 3)), 0.5, "Give the space its true bounds"),
    ],
)
def test_a_scale_that_no_network_learns_from_is_warned_of(box, value, message, caplog):
    members = {"observation_space": box, "show": lambda _: np.full(box.shape, value)}
    train("ppo", type("Env", (Cue,), members), normalize_observations=False, horizon=1)
    assert message in caplog.text


def test_an_image_far_outside_its_bounds_is_refused():
    box = spaces.Box(0, 1, (9, 9, 3))
    members = {"observation_space": box, "show": lambda _: np.full(box.shape, 200)}
    with pytest.raises(InputError, match="Give the space its true bounds"):
        train("ppo", type("Env", (Cue,), members), horizon=1)
