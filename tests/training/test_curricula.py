"""`run.set_env_params` and `run.call_envs` reach every kind of env, and survive what a run does."""

import functools
import json
import pickle
import signal

import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

import flame_rl
import small_runs
from batched_envs import Chase, Count, Gusty, widen
from drivers import drive
from flame_rl import InputError
from flame_rl.cli import app
from flame_sdk import Runner
from small_runs import after, collect_episode, outcome, signal_after, train

GUSTY = {"envs": 6, "groups": 3, "iterations": 7, "eval_every": 3, "eval_episodes": 3}
CASES = {
    "rollouts": {},
    "overlap": {"overlap": True},
    "whole episodes": {"horizon": 0, "episodes_per_iteration": 6},
    "one env each": {"one_env": True, "envs": 3},
}


@pytest.fixture(scope="module")
def runners():
    with Runner(workers=1) as one, Runner(workers=3) as three:
        yield {1: one, 3: three}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The arguments of a run with a curriculum, and its outcome in this process."""
    arguments, out = GUSTY | CASES[request.param], tmp_path_factory.mktemp("alone")
    train(Gusty, **arguments, callbacks=[widen], out=out)
    return arguments, outcome(out)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_number_of_executors_changes_nothing(case, runners, workers):
    train(Gusty, **case[0], callbacks=[widen], runner=runners[workers])
    assert outcome("run") == case[1]


def test_a_killed_executor_changes_nothing(case, runners, tmp_path):
    armed = tmp_path / "armed"
    how = {"env_kwargs": {"armed": str(armed)}, "callbacks": [widen, after(5, armed.touch)]}
    train(Gusty, **case[0], **how, runner=runners[3])
    assert not armed.exists()
    assert outcome("run") == case[1]


def test_a_driver_killed_and_resumed_across_a_change_of_parameters_changes_nothing(case):
    dying = {"callbacks": [widen, signal_after(6)], "checkpoint_every": 4, "workers": 1}
    assert drive(train, Gusty, **case[0], **dying).status == -signal.SIGKILL
    assert small_runs.checkpoints()[-1] == 4
    small_runs.resume(callbacks=[widen])
    assert outcome("run") == case[1]


def double_pay(run, metrics, episodes):
    run.set_env_params(pay=2.0 ** metrics["iteration"])


def pays(episode):
    return set((episode.rewards / episode.observations[1:, 0]).tolist())


@pytest.mark.parametrize("how", [{}, {"collect": collect_episode}])
def test_parameters_hold_from_the_next_rollout_on(how):
    seen = []

    def watch(run, metrics, episodes):
        seen.append(set().union(*map(pays, episodes)))

    train(Count, callbacks=[watch, double_pay], **how)
    assert seen == [{1}, {2}, {4}, {8}]


def test_single_envs_take_parameters_at_their_next_reset_and_resume_exactly():
    how = {"wrappers": ["OrderEnforcing"], "horizon": 3, "iterations": 6}
    seen = []
    train(Count, **how, out="alone", callbacks=[lambda *x: seen.extend(x[2]), double_pay])
    assert {len(pays(episode)) for episode in seen} == {1}
    assert pays(seen[-1]) == {32}
    with pytest.raises(KeyboardInterrupt):
        train(Count, **how, callbacks=[double_pay, signal_after(3, signal.SIGINT)])
    small_runs.resume(callbacks=[double_pay])
    assert outcome("run") == outcome("alone")


@pytest.mark.parametrize("eval_env", [None, "batched_envs:Count"])
def test_parameters_reach_evaluation_and_the_stored_run(eval_env):
    def returns(*flags):
        line = ["eval", "run", "--json", "--allow-imports", "--seed=0", "--workers=0", *flags]
        return json.loads(CliRunner().invoke(app, line).stdout)["return_mean"]

    how = {"eval_every": 1, "eval_env": eval_env, "checkpoint_every": 1}
    run = train(Count, callbacks=[double_pay], **how)
    first, *later = (row["eval_return_mean"] for row in run.metrics)
    assert later == pytest.approx([2 * first, 4 * first, 8 * first])
    assert run.env_params == flame_rl.make_env("run", allow_imports=True).params == {"pay": 16}
    assert returns() == returns("--env=batched_envs:Count") == pytest.approx(16 * first)
    assert returns("--checkpoint=3") == pytest.approx(8 * first)
    assert returns("--set=env_kwargs={'pay': 1}") == pytest.approx(first)


def test_the_best_policy_is_not_kept_from_an_easier_task():
    def lower_pay(run, metrics, episodes):
        run.set_env_params(pay=0.1)

    train(Count, callbacks=[lower_pay], eval_every=1)
    assert small_runs.tensors("run", "checkpoints/best.safetensors") == small_runs.tensors("run")


class Fixed(Chase):
    params = {"radius": 1.0, "size": 2}

    def setup(self):
        self.offset = self.zeros(self.params.get("size"))


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        (Chase, {"radios": 2}, "no parameter 'radios'. Did you mean .*radius"),
        (Chase, {"radius": float("nan")}, "radius takes a value like 1.0, not nan"),
        (Chase, {"radius": object()}, "must be JSON values"),
        (Fixed, {"size": 3}, "reads its parameter size only in setup"),
        (lambda: Fixed(), {"size": 3}, "reads its parameter size only in setup"),
        ("CartPole-v1", {"gravity": 3}, "is for a BatchedEnv.* run.call_envs"),
    ],
)
def test_a_bad_parameter_is_refused_and_the_run_can_go_on(env, params, message):
    def change(run, metrics, episodes):
        if metrics["iteration"] == 2:
            run.set_env_params(**params)

    with pytest.raises(InputError, match=message):
        train(env, callbacks=[change], checkpoint_every=1)
    assert len(small_runs.resume(env=env, callbacks=[]).metrics) == 4


class Aimed(Chase):
    params = {"radius": 1.0, "goal": np.zeros(2)}

    def observe(self):
        return self.offset - self.params["goal"]

    def lengthen(self, steps):
        self.max_episode_steps = steps


def test_a_later_value_that_fails_is_not_checkpointed():
    def move(run, metrics, episodes):
        run.set_env_params(goal=[1] * (1 + metrics["iteration"]))

    with pytest.raises(flame_rl.TaskError, match="broadcast"):
        train(Aimed, callbacks=[move], checkpoint_every=1)
    assert small_runs.resume(callbacks=[]).env_params == {"goal": [1, 1]}


def test_a_call_may_change_the_time_limit():
    def shorten(run, metrics, episodes):
        run.call_envs("lengthen", 2)

    assert train(Aimed, callbacks=[shorten], horizon=40).metrics[-1]["length_mean"] <= 2


def test_a_python_number_that_changes_only_late_is_told_of_once(caplog):
    class Levelled(Chase):
        max_episode_steps, level = 30, 0

        def setup(self):
            super().setup()
            self.age = self.zeros()

        def step(self, actions):
            self.age += 1
            if self.age.max() > 30:
                self.level += 1
            return super().step(actions)

    train(Levelled, horizon=20)
    assert caplog.text.count("would miss Levelled's attribute level") == 1


class Pole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def add_gravity(self, more):
        self.unwrapped.gravity += more


class Poles(gymnasium.vector.VectorWrapper):
    def add_gravity(self, more):
        self.env.call("add_gravity", more)


def poles(num_envs, wrapped):
    envs = gymnasium.vector.SyncVectorEnv([Pole] * num_envs)
    return Poles(envs) if wrapped else envs


def add_gravity(run, metrics, episodes):
    run.call_envs("add_gravity", 1.0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_calls_reach_a_vector_env_and_are_replayed_where_they_were_made(wrapped, caplog):
    how = {"engine": "vector", "env_kwargs": {"wrapped": wrapped}, "horizon": 3, "iterations": 8}
    train(poles, **how, out="uncalled")
    train(poles, **how, out="alone", callbacks=[add_gravity])
    with pytest.raises(KeyboardInterrupt):
        train(poles, **how, callbacks=[add_gravity, signal_after(5, signal.SIGINT)])
    small_runs.resume(callbacks=[add_gravity])
    assert outcome("run") == outcome("alone") != outcome("uncalled")
    assert "repeatable" not in caplog.text


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v5"])
def test_a_run_says_once_that_calls_leave_the_engine_and_resumes_exactly(env, caplog):
    def call(run, metrics, episodes):
        if metrics["iteration"] >= 2:
            run.call_envs("get_wrapper_attr", "spec")

    train(env, callbacks=[call], out="alone")
    assert caplog.text.count("now leaves the") == 1
    with pytest.raises(KeyboardInterrupt):
        train(env, callbacks=[call, signal_after(2, signal.SIGINT)])
    small_runs.resume(callbacks=[call])
    assert outcome("run") == outcome("alone")
    assert "repeatable" not in caplog.text


def test_a_request_grows_neither_with_earlier_calls_nor_with_a_constant_table():
    sizes = {"group": [], "episodes": []}

    class Measuring(Runner):
        def submit(self, target, args, **options):
            sizes.get(options["label"].split()[0], []).append(len(pickle.dumps(args)))
            return super().submit(target, args, **options)

    class Tabled(Gusty):
        def setup(self):
            super().setup()
            self.table = np.ones(10**6)

    def call(run, metrics, episodes):
        for _ in range(10):
            run.call_envs("raise_level")

    with Measuring(workers=0) as runner:
        how = {"iterations": 30, "groups": 1, "eval_every": 1, "eval_episodes": 1}
        train(functools.partial(Tabled), runner=runner, callbacks=[call], **how)
    for measured in sizes.values():
        assert measured[-1] < min(measured[5] + 50, 10**5)
