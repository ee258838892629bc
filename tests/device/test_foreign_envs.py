"""Other libraries' envs of tensors."""

import threading

import gymnasium
import numpy as np
import pytest

import counting_envs as counting
import flame_rl
from device_runs import REPLAY, capture_on_cpu, episodes_of, train
from flame_rl.errors import InputError
from small_runs import outcome, resume

EXACT = [counting.IsaacLab, counting.Mjlab, counting.ManiSkill, counting.bare_maniskill]
EXACT.append(counting.rsl_rl)
WITHOUT_FINALS = [counting.OldIsaacLab, counting.rsl_rl_without_final]


@pytest.mark.parametrize("env", EXACT + WITHOUT_FINALS)
def test_transitions_and_endings_are_exact(env):
    pieces, run = episodes_of(env, horizon=7)
    episodes = {}
    for piece in pieces:
        seen = next(iter(piece.observations.values())).astype(int).tolist()
        (slot, number, _), end = seen[0], piece.start + len(piece)
        expected = [[slot, number, time] for time in range(piece.start, end + 1)]
        if env in WITHOUT_FINALS and piece.terminated:
            expected[-1] = expected[-2]
        assert seen == expected
        assert piece.rewards.tolist() == [*range(piece.start + 1, end + 1)]
        assert piece.actions.all()
        limit = counting.LIMIT - (env in WITHOUT_FINALS)
        assert piece.terminated == (end == slot + 1 <= counting.LIMIT)
        assert not piece.truncated or end >= limit
        assert piece.done or env in WITHOUT_FINALS or end < limit
        episodes.setdefault((slot, number), []).extend(piece.rewards.tolist())
    for slot in range(6):
        length = min(slot + 1, counting.LIMIT)
        kept = length - (env in WITHOUT_FINALS and slot >= counting.LIMIT)
        whole = [x for (each, _), x in episodes.items() if each == slot][: 35 // length]
        assert whole == [[*range(1, kept + 1)]] * (35 // length)
    assert run.metrics[-1]["episodes"] == sum(35 // min(n, counting.LIMIT) for n in range(1, 7))
    assert run.settings.critic_keys == ("critic",)


@pytest.mark.parametrize("env", [counting.OldIsaacLab, counting.ManiSkill, counting.rsl_rl])
def test_whole_episodes_are_played_and_returns_count_every_step(env):
    run = train(env, horizon=12, eval_every=5, eval_episodes=6)
    returns = flame_rl.evaluate(run.policy, env, 6, engine="device").returns
    assert returns.tolist() == [1, 3, 6, 10, 10, 10]
    last = run.metrics[-1]
    assert last["eval_return_mean"] == pytest.approx(returns.mean())
    assert last["return_mean"] == pytest.approx(np.average(returns, weights=[12, 6, 4, 3, 3, 3]))
    assert last.get("success_rate") == (
        pytest.approx(25 / 31) if env is counting.ManiSkill else None
    )


def test_the_envs_are_built_once_closed_once_and_need_no_pickle():
    built, lock = [], threading.Lock()

    def make(num_envs):
        with lock:
            built.append(counting.IsaacLab(num_envs))
        return built[-1]

    run = flame_rl.train("ppo", make, engine="device", steps=2000, info_keys=["log"], quiet=True)
    assert [(env.num_envs, env.closed) for env in built] == [(run.settings.envs, 1)]
    assert run.metrics[-1]["info/log/height"] == 2.5


@pytest.mark.parametrize("how", [{"algorithm": "sac", **REPLAY}, {"algorithm": "distill"}])
def test_no_actor_sees_the_critics_keys(how):
    if how["algorithm"] == "distill":
        how = how | {"teacher": train(counting.OldIsaacLab, out="teacher").policy}
    policy = train(counting.OldIsaacLab, **how).policy
    assert policy.act({"policy": np.ones(3, np.float32)}).shape == (2,)


def test_a_resume_starts_new_episodes_and_says_so_once(caplog):
    train(counting.IsaacLab)
    assert resume(iterations=8).metrics[-1]["env_steps"] == 8 * 48
    assert caplog.text.count("no longer exactly repeatable") == 1


def test_graphs_are_replayed_around_the_envs_own_step(monkeypatch):
    train(counting.Mjlab, out="eager")
    segments = capture_on_cpu(monkeypatch)
    train(counting.Mjlab)
    assert (outcome("run"), segments.replayed) == (outcome("eager"), 2 * 37)


def test_shards_each_build_their_own():
    assert train(counting.rsl_rl, shards=2, workers=0).metrics[-1]["env_steps"] == 5 * 48


class Late(counting.IsaacLab):
    metadata = {"autoreset_mode": "NextStep"}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda num_envs: counting.IsaacLab(3), "Pass num_envs on"),
        (Late, "a step after its episode ends"),
        (
            lambda num_envs: gymnasium.make_vec(
                "Pendulum-v1", num_envs, vector_kwargs={"autoreset_mode": "SameStep"}
            ),
            'NumPy arrays takes engine="vector"',
        ),
    ],
)
def test_an_env_that_would_be_misread_is_refused(env, words):
    with pytest.raises(InputError, match=words):
        train(env)


def test_a_reward_that_is_paid_only_in_dropped_steps_is_said(caplog):
    class PaysAtTheLimit(counting.OldIsaacLab):
        def advance(self, actions):
            terminated, truncated = super().advance(actions)
            self.rewards.copy_(truncated)
            return terminated & False, truncated

    train(counting.OldIsaacLab, out="dense")
    assert "not learned from" not in caplog.text
    train(PaysAtTheLimit)
    assert caplog.text.count("not learned from") == 1
