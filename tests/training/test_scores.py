"""A score belongs to one policy on one task. Each right value here is worked by hand."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from typer.testing import CliRunner

import flame_rl
from batched_envs import Count
from flame_rl.cli import app
from flame_rl.storage import tensors
from flame_rl.storage.scores import Score, last_score
from flame_rl.training import contents, run_envs
from small_runs import collect_episode, outcome, resume, train


class Shop(gymnasium.Env):
    """Each of its `length` steps pays `size` times `bonus`. Only the last has a "receipt"."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, size=1, bonus=1, length=1):
        self.size, self.bonus, self.length = size, bonus, length

    def set_size(self, size):
        self.size = size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        info = {"receipt": 6} if self.time == self.length else {}
        return np.float32([0]), self.size * self.bonus, self.time == self.length, False, info


class Lottery(Shop):
    """One episode in five ends at once for nothing. The others cost 1 for each of 40 steps."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.size, self.length = (0, 1) if self.np_random.random() < 0.2 else (-1, 40)
        return first


def bare_shop():
    return Shop()


def resize(iteration, size):
    def callback(run, metrics, episodes):
        if metrics["iteration"] == iteration:
            run.call_envs("set_size", size)

    return callback


def evaluated(*flags, folder="run"):
    result = CliRunner().invoke(app, ["eval", folder, "--json", "--workers=0", *flags])
    if result.exception:
        raise result.exception
    return json.loads(result.stdout)


def best(folder="run"):
    return tensors.read_summary(Path(folder, "checkpoints/best.safetensors"))


@pytest.fixture
def shop(monkeypatch):
    """The name of a Shop that a stored run can import."""
    monkeypatch.setitem(sys.modules, "shops", sys.modules[__name__])
    return "shops:Shop"


def test_a_row_says_which_weights_task_and_episodes_its_scores_are_of():
    rows = train(Shop, env_kwargs={"length": 12}, eval_every=4, callbacks=[resize(1, 2)]).metrics
    # Of each env's episodes, the second begins in iteration 2, and ends with iteration 3.
    assert [row["return_mean"] for row in rows] == [None, None, 24, 24]
    task = rows[-1]["task_id"]
    assert Score.of(rows[-1], "return_mean") == Score(24, 1, 3, task, 4)
    assert Score.of(rows[-1], "eval_return_mean") == Score(24, 4, 4, task, 10)


def test_an_earlier_value_stands_in_for_no_nan_policy_or_task():
    first = {
        "iteration": 1,
        "mine": 1,
        "eval_return_mean": 2,
        "eval_episodes": 1,
        "info/x_final": 3,
    }
    assert last_score([first, {"iteration": 2}], "info/x_final").value == 3
    assert last_score([first, {"iteration": 2, "mine": None}], "mine") is None
    assert last_score([first, {"iteration": 2}], "eval_return_mean") is None
    assert last_score([first, {"iteration": 2, "task_id": "a"}], "info/x_final") is None


def test_episodes_that_happen_to_end_first_decide_nothing():
    run = train(Lottery, envs=200, horizon=2, iterations=70, stop_return=-20, minibatch=400)
    assert len(run.metrics) == 70
    assert [row["return_mean"] for row in run.metrics[:19]] == [None] * 19
    assert max(row["return_mean"] or 0 for row in run.metrics) == 0
    assert best()["score"] == pytest.approx(-32, abs=6)


def test_stop_return_is_met_by_the_policy_that_is_kept():
    run = train(Shop, env_kwargs={"size": 5}, stop_return=5)
    assert [row["policy_return_mean"] for row in run.metrics] == [5]


@pytest.mark.parametrize("how", [{}, {"eval_every": 1}])
def test_stop_return_is_not_met_on_a_task_that_has_just_been_left(how):
    how |= {"env_kwargs": {"size": 5}, "stop_return": 5, "callbacks": [resize(1, 1)]}
    assert len(train(Shop, **how).metrics) == 4


def test_a_mean_that_most_running_episodes_have_outlasted_is_withdrawn():
    class Longer(Shop):
        def reset(self, **seeding):
            self.length = 10**6 if hasattr(self, "time") else 4
            return super().reset(**seeding)

    assert [row["return_mean"] for row in train(Longer).metrics] == [4, None, None, None]
    result = flame_rl.compare("run")
    assert not result.groups
    assert "last policy has no value of return_mean" in str(result)


@pytest.mark.parametrize("how", [{}, {"eval_every": 1}, {"horizon": 0}])
def test_the_best_policy_is_of_the_last_task(how):
    train(Shop, env_kwargs={"size": 10}, callbacks=[resize(2, 5)], **how)
    assert best()["score"] == 5


def test_setting_what_is_set_already_is_no_change_of_task():
    def set_again(run, metrics, episodes):
        run.call_envs("set_size", 2)

    again = train(Shop, callbacks=[set_again]).metrics[-1]
    once = train(Shop, callbacks=[resize(3, 2)], out="once").metrics[-1]
    assert (again["task_id"], again["task_changes"]) == (once["task_id"], 1)


def test_a_run_does_not_end_on_a_mean_of_its_short_episodes():
    class Mixed(Shop):
        def reset(self, **seeding):
            first = super().reset(**seeding)
            self.length = 4 if self.np_random.random() < 0.1 else 7
            return first

    how = {"envs": 100, "horizon": 6, "iterations": 1, "max_episode_steps": 7}
    (row,) = train(Mixed, **how).metrics
    assert (row["return_mean"], row["return_since"]) == (pytest.approx(6.7, abs=0.5), 1)


def test_a_run_that_a_callback_stops_has_its_last_policy_evaluated():
    def stop(run, metrics, episodes):
        run.stop()

    assert train(Shop, eval_every=3, callbacks=[stop]).metrics[-1]["eval_return_mean"] == 1


@pytest.mark.parametrize(
    ("how", "score"),
    [
        ({"eval_env": Shop}, 4 * 3),
        ({"eval_env": bare_shop}, 4),
        ({"eval_env": Shop, "eval_env_kwargs": {"bonus": 2}}, 2),
        ({"eval_env_kwargs": {}}, 1),
    ],
)
def test_evaluation_follows_the_runs_task_unless_told_otherwise(how, score):
    run = train(Shop, env_kwargs={"size": 7, "bonus": 3}, callbacks=[resize(1, 4)], **how)
    assert run.metrics[-1]["eval_return_mean"] == score


def test_flame_eval_and_make_env_play_the_runs_task(shop):
    train(shop, env_kwargs={"size": 7, "bonus": 3}, callbacks=[resize(2, 4)], checkpoint_every=1)
    assert evaluated("--allow-imports")["return_mean"] == 12
    assert evaluated(f"--env={shop}")["return_mean"] == 12
    assert evaluated(f"--env={shop}", "--set=env_kwargs={'bonus': 2}")["return_mean"] == 8
    assert evaluated(f"--env={shop}", "--set=eval_env_kwargs={}")["return_mean"] == 1
    assert flame_rl.make_env("run", allow_imports=True).size == 4


def test_flame_eval_keeps_a_fixed_evaluation_task_when_the_env_is_named(shop):
    train(shop, env_kwargs={"size": 7}, eval_env_kwargs={"size": 2}, iterations=1)
    assert evaluated(f"--env={shop}")["return_mean"] == 2


def test_flame_eval_plays_other_episodes_than_chose_the_policy():
    run = train("CartPole-v1", eval_every=4)
    assert evaluated("--seed=0")["return_mean"] == run.metrics[-1]["eval_return_mean"]
    assert evaluated()["returns"] != evaluated("--seed=0")["returns"]


def test_evaluation_plays_a_long_episode_to_its_end_or_gives_no_score(monkeypatch, caplog):
    how = {"env_kwargs": {"length": 12_000}, "workers": 0}
    assert flame_rl.evaluate(None, Shop, 1, **how).mean == 12_000
    monkeypatch.setattr(run_envs, "LONGEST_SCORED", 50)
    with pytest.raises(flame_rl.InputError, match="set max_episode_steps"):
        flame_rl.evaluate(None, Shop, 1, **how)
    assert train(Shop, **how, eval_every=2).metrics[-1]["eval_return_mean"] is None
    assert caplog.text.count("has no return") == 1


class Endless(Count):
    def step(self, actions):
        return self.zeros() + 1, False


@pytest.mark.parametrize(
    ("env", "how"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"engine": "vector"}),
        ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 5}}),
        (lambda: gymnasium.make("Pendulum-v1"), {}),
        ("Swimmer-v5", {}),
        (Endless, {}),
    ],
)
def test_max_episode_steps_raises_an_envs_limit(env, how):
    result = flame_rl.evaluate(None, env, 1, max_episode_steps=1010, workers=0, **how)
    assert result.lengths.tolist() == [1010]


def test_a_stored_run_keeps_the_limit_and_the_evaluation_that_it_had(shop):
    how = {"eval_env": shop, "env_kwargs": {"size": 7}, "eval_env_kwargs": {}}
    train(shop, **how, iterations=1)
    config = Path("run/config.toml")
    text = config.read_text().replace("format = 4", "format = 3").partition("[settings.eval_env")[0]
    config.write_text(text.replace("eval_env_kwargs", "#"))
    assert resume(iterations=2).metrics[-1]["eval_return_mean"] == 1
    assert "keep_time_limits = true" in config.read_text()
    how = {"max_episode_steps": 300, "keep_time_limits": True, "workers": 0}
    assert flame_rl.evaluate(None, "Pendulum-v1", 1, **how).lengths.tolist() == [200]


def test_a_stored_dqn_policy_has_done_exploring_and_its_run_resumes_exactly():
    def stop(run, metrics, episodes):
        if metrics["iteration"] == 2:
            raise KeyboardInterrupt

    how = {"algorithm": "dqn", "iterations": 40, "warm_up": 1000, "epsilon": 0.1, "horizon": 2}
    how = {"env": Shop, "workers": 0, "quiet": True, "checkpoint_every": 1} | how
    with pytest.raises(KeyboardInterrupt):
        flame_rl.train(**how, out="run", callbacks=[stop])
    assert max(flame_rl.load_policy("run").probs([0])) == pytest.approx(0.95)
    resume(callbacks=[])
    assert outcome("run") == outcome(flame_rl.train(**how, out="alone").folder)


def shops(num_envs, length):
    return gymnasium.vector.SyncVectorEnv([lambda: Shop(length=length)] * num_envs)


@pytest.mark.parametrize(
    ("env", "how"),
    [(Shop, {}), (Shop, {"collect": collect_episode}), (shops, {"engine": "vector"})],
)
def test_a_key_that_an_info_lacks_is_not_counted(env, how):
    row = train(env, env_kwargs={"length": 3}, info_keys=["receipt"], **how).metrics[-1]
    assert (row["info/receipt_mean"], row["info/receipt_final"]) == (6, 6)


def test_a_changed_file_starts_the_choice_of_the_best_policy_afresh(caplog):
    def priced(path):
        return Shop(size=float(Path(path).read_text()))

    Path("price.csv").write_text("9")
    train(priced, env_kwargs={"path": "price.csv"}, eval_every=1)
    Path("price.csv").write_text("2")
    resume(env=priced, iterations=5)
    assert best()["score"] == 2
    assert "files of env have changed" in caplog.text


def test_a_fingerprint_follows_code_constants_and_includes_but_not_comments(monkeypatch, tmp_path):
    def fingerprint(name, constant=1, factor=2, comment="", mass=1):
        Path("arm.xml").write_text('<mujoco><include file="hand.xml"/></mujoco>')
        Path("hand.xml").write_text(f'<geom mass="{mass}"/>')
        text = f"PAY = {constant}\ndef pay():\n    return PAY * {factor}  # {comment}\n"
        Path(f"{name}.py").write_text(f"{text}def build():\n    return pay(), 'arm.xml'\n")
        monkeypatch.syspath_prepend(Path.cwd())
        return contents.of_env(f"{name}:build")

    plain = fingerprint("plain_env")
    assert fingerprint("commented_env", comment="Edited.") == plain
    edits = [fingerprint(f"{key}_env", **{key: 5}) for key in ("constant", "factor", "mass")]
    assert len({plain, *edits}) == 4
    assert contents.of_env("CartPole-v1") == ""


def test_whole_episodes_are_learned_from_to_their_end_or_not_at_all(monkeypatch):
    monkeypatch.setattr(run_envs, "_KEPT_CAP", 10)
    monkeypatch.setattr(run_envs, "LONGEST_SCORED", 50)
    how = {"horizon": 0, "episodes_per_iteration": 2, "iterations": 1}
    assert train(env_kwargs={"length": 40}, **how).metrics[0]["length_mean"] == 40
    with pytest.raises(flame_rl.InputError, match="set max_episode_steps"):
        train(env_kwargs={"length": 1000}, out="endless", **how)
