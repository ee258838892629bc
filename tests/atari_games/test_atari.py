"""`atari:GAME`: its frames, its whole games, and what learning sees of them."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from drivers import flame
from flame_rl.data.replay import ReplayStorage
from flame_rl.envs.spec import EnvSpec
from flame_rl.experiments.plan import SweepPlan
from flame_rl.rollout.inspection import inspect_env
from flame_rl.spaces import trees
from flame_sdk import Runner
from small_runs import after, outcome, resume

ale = pytest.importorskip("ale_py.vector_env")
SHORT = {"envs": 2, "groups": 2, "horizon": 16, "epochs": 1, "learner_threads": 1, "quiet": True}


class Watching:
    """Learns nothing, and keeps what it was given to learn from."""

    Settings = flame_rl.Settings
    seen = None

    def __init__(self, settings, task):
        self.actor = task.make_actor()

    def update(self, experience, progress):
        Watching.seen.append((experience.episodes, experience.inputs, experience.log_probs))
        np.testing.assert_allclose(
            experience.log_probs_under(self.actor), experience.log_probs, atol=1e-5
        )
        return {}


def test_the_earlier_protocol_has_the_frames_and_rewards_of_ale_pys_vector_env():
    theirs = ale.AtariVectorEnv("space_invaders", 1, num_threads=1, reward_clipping=False)
    with flame_rl.make_env("atari:SpaceInvaders", env_kwargs={"protocol": "ale-py"}) as ours:
        np.testing.assert_array_equal(ours.reset(seed=7)[0], theirs.reset(seed=7)[0][0, -1])
        score = 0
        for action in np.random.default_rng(0).integers(6, size=150):
            (frame, reward, *_), (stack, rewards, *_) = ours.step(action), theirs.step(action[None])
            np.testing.assert_equal((frame, reward), (stack[0, -1], rewards[0]))
            score += reward
    assert score > 5


def test_no_ops_come_before_fire_and_so_vary_the_serve():
    directions = set()
    with flame_rl.make_env("atari:breakout") as env:
        for seed in range(6):
            frames = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(8))]
            fields = [frame[45:72, 5:79].max(axis=0) for frame in frames]
            columns = [int(field.argmax()) for field in fields if field.any()]
            directions.add(np.sign(columns[-1] - columns[0]))
    assert directions == {-1, 1}


@pytest.mark.parametrize(("end_at_lost_life", "left"), [(True, 0), (False, 4)])
def test_fire_starts_each_life_that_learning_takes_for_an_episode(end_at_lost_life, left):
    how = {"env_kwargs": {"end_at_lost_life": end_at_lost_life}, "max_episode_steps": 600}
    [game] = flame_rl.collect("atari:breakout", lambda obs: 0, 1, workers=0, **how)
    assert (game.get_infos("lives")[-1], game.terminated) == (left, not left)


def test_a_sweep_from_before_the_protocol_keeps_the_one_that_it_had():
    given = {"algorithm": "ppo", "env": "atari:pong", "env_kwargs": {"frames": 2}}
    plan = SweepPlan(given, {}, 1, None, "return_mean", earlier={"settings": {}, "seeds": 1})
    assert plan.config({}).settings["env_kwargs"] == {"frames": 2, "protocol": "ale-py"}
    assert "protocol" not in plan.config({"env": "CartPole-v1"}).settings["env_kwargs"]


def test_learning_sees_clipped_lives_and_the_metrics_whole_games(monkeypatch):
    monkeypatch.setattr(Watching, "seen", [])
    games = []
    how = {"envs": 1, "groups": 1, "horizon": 250, "iterations": 5, "workers": 0, "quiet": True}
    run = flame_rl.train(
        Watching, "atari:space_invaders", callbacks=[lambda *x: games.extend(x[2])], **how
    )
    lives = [piece for episodes, *_ in Watching.seen for piece in episodes]
    last = next(number for number, piece in enumerate(games) if piece.terminated)
    score = sum(piece.rewards.sum() for piece in games[: last + 1])
    assert run.metrics[last]["return_mean"] == score > 10
    assert max(piece.rewards.max() for piece in lives) == 1
    assert sum(x.terminated for x in lives if x.seed == games[0].seed) == 3
    assert sum(map(len, lives)) == 1250
    assert (games[0].observations.shape, games[0].observations.dtype) == ((251, 84, 84), np.uint8)
    assert trees.leaves(Watching.seen[0][1])[0].shape == (250, 4, 84, 84)


def test_replay_holds_each_frame_once():
    batch = flame_rl.collect("atari:pong", episodes=1, max_episode_steps=20, workers=0)
    replay = ReplayStorage(10, trees.take({"observations": batch.table["observations"]}, slice(1)))
    assert trees.row_bytes(replay.table) < 84 * 84 + 100
    how = {"envs": 2, "horizon": 16, "warm_up": 0, "minibatch": 8, "intensity": 1, "quiet": True}
    run = flame_rl.train("dqn", "atari:breakout", iterations=2, workers=0, **how)
    assert run.metrics[-1]["replayed_steps"] > 0
    assert run.settings.capacity == 100_000


def test_a_killed_executor_and_a_resume_change_nothing(caplog):
    how = SHORT | {"env_kwargs": {"repeat_action_probability": 0.25}}
    flame_rl.train("ppo", "atari:pong", iterations=4, workers=0, out="alone", **how)
    with Runner(workers=1) as runner:
        victim = runner.service(os.getpid)().get()
        faults = [after(1, lambda: os.kill(victim, signal.SIGKILL)), after(4, lambda: 1 / 0)]
        how |= {"callbacks": faults, "checkpoint_every": 3}
        with pytest.raises(ZeroDivisionError):
            flame_rl.train("ppo", "atari:pong", iterations=4, runner=runner, out="run", **how)
        assert runner.service(os.getpid)().get() != victim
    assert resume(callbacks=[]).settings.recovery_steps == 27_000
    assert outcome("run") == outcome("alone")
    assert "repeatable" not in caplog.text
    assert Path("run/checkpoints/00000004.safetensors").stat().st_size < 30e6


def test_a_run_is_evaluated_and_recorded_without_imports():
    imageio = pytest.importorskip("imageio.v3")
    flame_rl.train("ppo", "atari:pong", iterations=1, workers=0, out="run", **SHORT)
    flags = "--episodes=1", "--set=max_episode_steps=20", "--workers=0", "--video=pong.gif"
    assert flame("eval", "run", *flags).status == 0
    frames = imageio.imread("pong.gif")
    assert frames.shape[1:] == (210, 160, 3)
    assert (frames[0] != frames[-1]).any()


def test_a_raw_id_says_that_atari_exists():
    report = flame_rl.check("ale_py:ALE/MsPacman-v5", max_episode_steps=2, envs=1)
    assert str(report).count("atari:ms_pacman is this game") == 1


def test_an_unknown_game_gets_a_hint():
    with pytest.raises(flame_rl.InputError, match=r"no Atari game 'pongg'.*pong"):
        flame_rl.make_env("atari:pongg")


def test_a_folder_named_atari_is_no_module(monkeypatch):
    Path("atari").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    assert flame_rl.make_env("atari:pong").observation_space.shape == (84, 84)


def test_a_users_module_named_atari_comes_first(monkeypatch):
    Path("atari.py").write_text("import gymnasium\npong = lambda: gymnasium.make('CartPole-v1')")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert flame_rl.make_env("atari:pong").observation_space.shape == (4,)
    finally:
        del sys.modules["atari"]


@pytest.mark.parametrize(
    ("wrapper", "stacks"), [("ReshapeObservation((84, 84, 1))", 1), ("FrameStackObservation(2)", 0)]
)
def test_frames_are_stacked_unless_a_wrapper_does_that(wrapper, stacks):
    info = inspect_env(EnvSpec("atari:pong", None, [wrapper]), 0)
    assert info.connectors.count("FrameStack(4)") == stacks


def test_another_vector_engine_is_refused():
    with pytest.raises(flame_rl.InputError, match="leave out engine"):
        flame_rl.evaluate(None, "atari:pong", engine="vector")


def test_collected_games_can_be_cloned_and_others_need_their_lives():
    [game] = flame_rl.collect("atari:Breakout", None, 1, workers=0)
    how = {"steps": 1, "minibatch": 4, "eval_every": 0, "workers": 0, "quiet": True}
    assert flame_rl.train("bc", "atari:Breakout", data=[game], **how).metrics
    logged = flame_rl.Episode(game.observations[0])
    logged.add(0, game.observations[1], 0, False, True)
    with pytest.raises(flame_rl.InputError, match="end_at_lost_life=false"):
        flame_rl.train("bc", "atari:Breakout", data=[logged], **how)
    how["env_kwargs"] = {"end_at_lost_life": False}
    assert flame_rl.train("bc", "atari:Breakout", data=[logged], **how).metrics


def test_a_game_for_two_players_is_refused():
    with pytest.raises(flame_rl.InputError, match="needs two players"):
        flame_rl.make_env("atari:joust")


def test_a_run_from_before_the_protocol_resumes_with_the_one_that_it_had():
    how = SHORT | {"workers": 0, "decay_lr": False, "keep_time_limits": True}
    earlier = {"frames": 2, "protocol": "ale-py"}
    flame_rl.train("ppo", "atari:breakout", iterations=2, out="alone", env_kwargs=earlier, **how)
    flame_rl.train("ppo", "atari:breakout", iterations=1, out="run", env_kwargs=earlier, **how)
    config = Path("run/config.toml")
    text = config.read_text().replace('protocol = "ale-py"\n', "")
    config.write_text(text.replace("format = 4", "format = 3"))
    assert 'ale-py"' not in text
    how |= {"env_kwargs": {"frames": 2}, "resume": True}
    flame_rl.train("ppo", "atari:breakout", iterations=2, out="run", **how)
    assert outcome("run") == outcome("alone")
