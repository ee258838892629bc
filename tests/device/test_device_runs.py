"""Training with engine="device", on a CPU."""

import collections
import functools

import numpy as np
import pytest
import torch

import flame_rl
from batched_envs import Chase, Count, Gusty, widen
from device_runs import (
    CASES,
    PAST,
    Doors,
    Mirrored,
    arguments,
    capture_on_cpu,
    count_host_reads,
    episodes_of,
    train,
)
from drivers import Driver
from flame_rl.algorithms.teacher import Teacher
from flame_rl.connectors import ClipRewards, HideKeys
from flame_rl.errors import ContractError, InputError
from small_runs import after, checkpoints, outcome, resume, signal_after, tensors


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_a_run_resumes_to_the_same_weights(case):
    train(**case, out="whole")
    stop = [*case.get("callbacks", ()), after(3, lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        train(**case | {"callbacks": stop}, checkpoint_every=1)
    train(**{"callbacks": []} | case, resume=True)
    assert outcome("run") == outcome("whole")
    train(**case, out="other seed", seed=1)
    assert tensors("other seed") != tensors("whole")


def test_a_run_resumes_after_sigkill_to_the_same_weights():
    train(Gusty, callbacks=[widen], out="whole")
    killed = arguments(Gusty, callbacks=[widen, signal_after(4)], checkpoint_every=1)
    with Driver(functools.partial(flame_rl.train, **killed)) as driver:
        assert driver.wait().status == -9
    assert checkpoints()[-1] == 3
    resume(callbacks=[widen])
    assert outcome("run") == outcome("whole")


def test_the_host_reads_no_value_inside_a_rollout(case, monkeypatch):
    reads = count_host_reads(monkeypatch)
    train(**case, iterations=3)
    assert reads == [[]] * 24


def test_replayed_graphs_give_the_same_weights(case, monkeypatch, caplog):
    train(**case, out="eager")
    segments = capture_on_cpu(monkeypatch)
    train(**case)
    assert outcome("run") == outcome("eager")
    assert segments.replayed > 24
    assert "CUDA graph" not in caplog.text


class Peeks(Chase):
    def reset(self, mask):
        if mask.any():
            super().reset(mask)


def test_a_hook_that_reads_a_value_is_counted_named_and_not_captured(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        reads = count_host_reads(patch)
        train(Peeks, out="eager")
    assert all(reads)
    segments = capture_on_cpu(monkeypatch)
    train(Peeks)
    assert "(`if mask.any():`)" in caplog.text
    assert (outcome("run"), segments.replayed) == (outcome("eager"), 0)


def test_episodes_have_their_exact_endings_and_returns():
    pieces, run = episodes_of(Count, stagger_episodes=False)
    assert sum(map(len, pieces)) == run.metrics[-1]["env_steps"] == 5 * 48
    for piece in pieces:
        times, length = (
            np.arange(piece.start, piece.start + len(piece) + 1),
            piece.observations[0, 1],
        )
        assert piece.observations.tolist() == [[time, length] for time in times]
        assert piece.rewards.tolist() == times[1:].tolist()
        assert (piece.terminated, piece.truncated) == (times[-1] == length, times[-1] == 4)
    lengths = [piece.start + len(piece) for piece in pieces if piece.done]
    assert run.metrics[-1]["episodes"] == len(lengths)
    latest = np.array(lengths[-run.metrics[-1]["return_episodes"] :])
    assert run.metrics[-1]["return_mean"] == pytest.approx((latest * (latest + 1) / 2).mean())


def test_staggered_first_episodes_are_cut_and_have_no_return():
    class Endless(Chase):
        max_episode_steps = 24

        def step(self, actions):
            return self.zeros() + 1, False

    pieces, run = episodes_of(Endless, iterations=7)
    ends = {piece.seed: piece.start + len(piece) for piece in pieces}
    assert len({ends[seed] for seed in sorted(ends)[:6]}) == 6
    assert {row["return_mean"] for row in run.metrics} == {None, 24}


def test_it_learns_and_its_policy_goes_on_in_numpy_and_back():
    how = {"steps": 30_000, "quiet": True}
    run = flame_rl.train("ppo", Chase, engine="device", device="auto", **how)
    assert 'device = "cpu"' in (run.folder / "config.toml").read_text()
    policy = flame_rl.load_policy(run.folder)
    score = flame_rl.evaluate(policy, Chase, 40, workers=0).mean
    assert score > flame_rl.evaluate(None, Chase, 40, workers=0).mean / 5
    brief = {"iterations": 1, "lr": 1e-6, "eval_every": 1, "eval_episodes": 40, "quiet": True}
    on_host = flame_rl.train("ppo", Chase, init=run.folder, workers=0, **brief)
    back = flame_rl.train("ppo", Chase, init=on_host.folder, engine="device", **brief)
    for later in (on_host, back):
        assert later.metrics[-1]["eval_return_mean"] == pytest.approx(score, rel=0.05)


@pytest.mark.parametrize("teacher", [{}, {"memory": "gru", "memory_size": 4}])
def test_a_student_is_told_what_its_teacher_would_do(teacher, monkeypatch):
    policy = train(Doors, out="teacher", lr=0.05, **teacher).policy
    told, samples = [], Teacher.samples
    monkeypatch.setattr(Teacher, "samples", lambda *x: told.append(samples(*x)) or told[-1])
    how = {"teacher": "teacher", "connectors": [HideKeys(["secret"])], "iterations": 1}
    expected = []
    for piece in episodes_of(Doors, "distill", **how)[0]:
        policy.reset(0)
        for step in range(len(piece)):
            seen = {key: rows[step] for key, rows in piece.observations.items()}
            expected.append(policy.act(seen, deterministic=True))
    assert told[0][:, 0].tolist() == expected


def test_shards_give_the_same_weights_on_any_executors_and_after_a_resume():
    how = {"shards": 2, "callbacks": [widen]}
    train(Gusty, **how, workers=0, out="alone")
    train(Gusty, **how, workers=2)
    stop = [widen, after(3, lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        train(Gusty, shards=2, workers=0, callbacks=stop, checkpoint_every=1, out="stopped")
    resume("stopped", callbacks=[widen])
    assert outcome("run") == outcome("stopped") == outcome("alone")


class CallsNumpy(Chase):
    def observe(self):
        return np.clip(self.offset, -4, 4)


class CallsUfunc(Chase):
    def observe(self):
        return np.tanh(self.offset)


class NotStandard(Chase):
    def observe(self):
        return self.xp.fliplr(self.offset)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (CallsNumpy, r"in observe, at line \d+ of test_device_runs.py \(`return np.clip.*self.xp"),
        (CallsUfunc, r"calls NumPy .*`return np.tanh\(self.offset\)`.*self.xp in place of np"),
        (NotStandard, r"`return self.xp.fliplr.*xp.fliplr is NumPy's own.*array API standard"),
    ],
)
def test_code_that_only_numpy_runs_is_named_with_its_line(env, words):
    with pytest.raises(ContractError, match=words):
        train(env)


def test_a_nan_is_named_and_never_learned_from():
    class Spoils(Count):
        def step(self, actions):
            terms, terminated = super().step(actions)
            is_due = (self.time == 2) & (self.params["pay"] > 1)
            return {"time": self.xp.where(is_due, self.xp.nan, terms["time"])}, terminated

    def spoil(run, metrics, episodes):
        run.set_env_params(pay=metrics["iteration"])

    with pytest.raises(ContractError, match="after step 2, the reward term 'time' is NaN"):
        train(Spoils, callbacks=[spoil])
    assert all(np.isfinite(x).all() for x in flame_rl.load_policy("run")._weights.values())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": "Pendulum-v1"}, "cannot be stepped with engine=.*BatchedEnv"),
        ({"horizon": 0}, "fixed horizon"),
        ({"overlap": True}, "Leave out overlap"),
        ({"groups": 3}, "Leave groups out"),
        ({"scale": 2}, "Raise envs"),
        ({"connectors": [ClipRewards()]}, "ClipRewards.* does not run"),
        ({"envs": 65_536, "horizon": 10**7}, "Lower envs or horizon"),
        ({"env": Mirrored, "symmetry": True, "connectors": PAST}, "symmetry does not go with"),
    ],
)
def test_what_cannot_run_on_a_device_is_refused_in_one_line(changes, words):
    with pytest.raises(InputError, match=words) as refusal:
        train(**{"env": Chase} | changes)
    assert "\n" not in str(refusal.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_missing_gpu_is_said():
    with pytest.raises(InputError, match=r'torch finds no GPU. Try "cpu"'):
        train(Chase, device="cuda")


def test_envs_that_do_not_fit_in_memory_are_said():
    class Huge(Chase):
        def setup(self):
            super().setup()
            self.map = self.zeros(self.num_envs**3)

    with pytest.raises(
        InputError, match=r"4,096 envs .* do not fit in the memory of cpu. Lower envs"
    ):
        train(Huge, envs=4096)


class Views(Chase):
    """Its state is NumPy's, with views of it, and a scalar that counts."""

    def setup(self):
        self.state, self.clock = np.zeros((self.num_envs, 4)), np.float64(0)
        self.offset, self.last = self.state[:, 1:3], self.state.T[1]

    def reset(self, mask):
        self.state[mask] = self.uniform(-1, 1, 4)[mask]

    def step(self, actions):
        self.state[:, 1:3] -= 0.1 * actions
        self.clock += 1
        return self.last + self.xp.cos(self.clock), False


class Remembers(Chase):
    observation_space = None

    def setup(self):
        self.offset = self.zeros(1)
        self.past = collections.deque([self.offset] * 3, 3)

    def reset(self, mask):
        pass

    def observe(self):
        return self.xp.hstack([*self.past])

    def step(self, actions):
        self.past.append(self.offset)
        self.offset = self.offset + 1
        return self.zeros(), False


class Averages(Chase):
    def setup(self):
        super().setup()
        self.level = self.xp.zeros(())

    def reset(self, mask):
        self.level += self.offset[mask].mean()
        super().reset(mask)

    def step(self, actions):
        terms, terminated = super().step(actions)
        return terms["near"] + self.level, terminated


@pytest.mark.parametrize("env", [Views, Averages])
def test_state_in_views_scalars_and_means_over_the_mask_is_exact(env, monkeypatch):
    train(env, out="whole")
    capture_on_cpu(monkeypatch)
    with pytest.raises(ZeroDivisionError):
        train(env, callbacks=[after(3, lambda: 1 / 0)], checkpoint_every=1)
    resume(callbacks=[])
    assert outcome("run") == outcome("whole")


def test_arrays_that_an_env_keeps_elsewhere_are_not_overwritten():
    pieces, _ = episodes_of(Remembers, stagger_episodes=False, iterations=1)
    assert pieces[0].observations[-1].tolist() == [5, 6, 7]


def test_an_env_that_differs_on_tensors_is_refused_and_check_says_so():
    class Hidden(Views):
        def setup(self):
            super().setup()
            self.parts = {"offset": self.offset}

        def observe(self):
            return self.parts["offset"]

    with pytest.raises(ContractError, match="other observations on tensors than in NumPy"):
        train(Hidden)
    assert "np.tanh" in flame_rl.check(CallsUfunc, engine="device").breaches[0]
    assert flame_rl.check(Gusty, engine="device").ok


def test_a_python_number_that_changes_late_is_said(caplog):
    class Late(Chase):
        hits = 0

        def step(self, actions):
            if self.num_envs == 6:
                self.hits += 1
            return super().step(actions)

    train(Late)
    assert caplog.text.count("would miss Late's attribute hits") == 1
