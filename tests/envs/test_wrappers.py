"""`wrappers=`, lists of calls as text, and hidden keys of any space."""

import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import flame_rl
from drivers import flame
from flame_rl.connectors import HideKeys
from flame_rl.naming import calls
from small_runs import TINY_FLAGS, collect_episode, outcome, resume, train
from toy_envs import Cue

WRAPPERS = ["TimeLimit(max_episode_steps=5)", "ClipReward(0, 0.5)"]
literals = st.recursive(st.text("a,'\"()[]\\ ") | st.integers() | st.none(), st.lists, max_leaves=4)


@given(st.lists(st.lists(literals, max_size=3), max_size=3))
def test_a_list_of_calls_splits_as_it_was_joined(arguments):
    texts = [calls.to_text("m:F", args, {}) for args in arguments]
    assert calls.split(", ".join(texts)) == calls.split(f"[{','.join(texts)},]") == texts
    assert calls.split(json.dumps(texts)) == texts
    assert [calls.arguments_in(text)[0] for text in texts] == arguments


def test_a_run_keeps_its_wrappers_for_resume_eval_check_and_make_env():
    flags = ["--env=CartPole-v1", *(f"--wrapper={text}" for text in WRAPPERS)]
    assert flame("train", "ppo", *flags, *TINY_FLAGS, "--iterations=2", "--out=run").status == 0
    assert resume(iterations=4).metrics[-1]["return_mean"] == 2.5
    report = json.loads(flame("eval", "run", "--json", "--workers=0").stdout)
    assert report["returns"] == [2.5] * 10
    other = flame("eval", "run", "--json", "--workers=0", "--wrapper=TimeLimit(3)")
    assert json.loads(other.stdout)["returns"] == [3] * 10
    assert "its own step" in flame("check", *flags).stdout
    env = flame_rl.make_env("run")
    env.reset(seed=0)
    assert env.step(0)[1] == 0.5
    with pytest.raises(flame_rl.InputError, match="wrappers was"):
        resume(wrappers=WRAPPERS[:1])


def test_text_classes_and_partials_are_the_same_wrappers():
    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=5)
    train("CartPole-v1", wrappers=[limit, gymnasium.wrappers.FlattenObservation], out="code")
    train("CartPole-v1", wrappers="TimeLimit(5), FlattenObservation", iterations=2, decay_lr=False)
    train("CartPole-v1", wrappers=[lambda env: limit(env)], decay_lr=False, out="function")
    resume(iterations=4)
    assert outcome("run") == outcome("function")
    assert resume("code", iterations=5).metrics[-1]["return_mean"] == 5
    with pytest.raises(flame_rl.InputError, match=r"has wrappers = .*cannot be imported"):
        resume("function", iterations=5)


def test_make_env_has_the_runs_time_limit():
    train("Pendulum-v1", iterations=1, max_episode_steps=1)
    (env := flame_rl.make_env("run")).reset()
    assert env.step([0.0])[3]


def test_a_stored_wrapper_is_imported_only_when_allowed():
    Path("run").mkdir()
    train("CartPole-v1", wrappers=[gymnasium.Wrapper], iterations=1)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("gymnasium.core:", "not_imported:"))
    with pytest.raises(flame_rl.InputError, match=r"needs not_imported:.*allow_imports=True"):
        flame_rl.make_env("run")
    assert "--allow-imports" in flame("eval", "run", "--workers=0").stderr


@pytest.mark.parametrize(
    ("wrappers", "words"),
    [
        (["TimeLimmit(5)"], "Did you mean 'TimeLimit'"),
        (["TimeLimit(steps=5)"], "Cannot build the wrapper"),
        (["TimeLimit(open('x'))"], "is not a wrapper"),
        ([7], "is not a wrapper"),
        ([lambda env: None], "returned None"),
    ],
)
def test_a_bad_wrapper_is_refused(wrappers, words):
    with pytest.raises(flame_rl.InputError, match=words):
        train("CartPole-v1", wrappers=wrappers)


@pytest.mark.parametrize("where", ["--set", "file"])
def test_several_connectors_take_arguments(where):
    Path("a.toml").write_text('connectors = ["FrameStack(2)", "ClipRewards(-1, high=0.5)"]')
    flag = "--set=connectors=FrameStack(2), ClipRewards(-1, high=0.5)"
    flag = "--config=a.toml" if where == "file" else flag
    flame("train", "ppo", "--env=CartPole-v1", flag, *TINY_FLAGS, "--iterations=1", "--out=run")
    shown = str(resume(iterations=2).policy.connectors)
    assert "FrameStack(2)" in shown
    assert "ClipRewards(-1, high=0.5)" in shown


class Briefed(Cue):
    observation_space = spaces.Dict(
        side=spaces.Discrete(2), mission=spaces.Text(9), log=spaces.Sequence(spaces.Discrete(2))
    )

    def show(self):
        return {"side": self.side, "mission": "go", "log": (1,) * self.side}


@pytest.mark.parametrize("how", [{}, {"collect": collect_episode}, {"step_timeout": 30}])
def test_hidden_keys_may_be_of_any_space(how):
    hiding = [HideKeys(["mission", "log"])]
    train(Briefed, connectors=hiding, lr=0.05, iterations=8, **how)
    policy = flame_rl.load_policy("run")
    for side in (0, 1):
        assert policy.act({"side": side, "mission": "stop", "log": ()}, deterministic=True) == side
    assert flame_rl.evaluate(policy, Briefed, workers=0).mean == 1


def test_such_a_key_that_is_not_hidden_is_refused_with_the_connector_to_use():
    with pytest.raises(flame_rl.InputError, match=r"Text.*HideKeys\(\['mission'\]\)"):
        train(Briefed, connectors=[HideKeys(["log"])])


def test_minigrid_trains_with_its_mission_hidden():
    pytest.importorskip("minigrid")
    run = train("minigrid:MiniGrid-Empty-5x5-v0", connectors="HideKeys(['mission'])", iterations=1)
    assert np.isfinite(run.metrics[-1]["value_loss"])
