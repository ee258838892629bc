"""DQN and SAC: their targets, their budgets, their refusals and what they learn."""

import functools
import signal

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
import small_runs
from drivers import drive
from flame_rl.algorithms import losses, replay
from flame_rl.algorithms.replay import ReplaySettings
from flame_rl.connectors import FrameStack
from flame_rl.policy.torch_networks import MLP
from flame_rl.training.config_file import merge_with_file
from recording import train
from toy_envs import Counter, Cue, FewLegal, ImageCue, Noise, collect_episode

QUICK = {"envs": 4, "horizon": 8, "warm_up": 0, "minibatch": 32, "intensity": 4, "hidden": [16]}


def score(run, env):
    return flame_rl.evaluate(run.policy, env, 40, workers=0).mean


def minibatches(env, **settings):
    """What an off-policy algorithm would learn from, in its last iteration."""
    seen = []

    class Replaying:
        Settings = ReplaySettings

        def __init__(self, settings, task):
            self.actor, self.replay = task.make_actor(), task.make_replay()

        def update(self, experience, progress):
            seen[:] = ((m, self.actor) for m in self.replay.minibatches(experience, progress))

    train(Replaying, env, **QUICK | {"normalize_observations": False} | settings)
    return seen


def test_a_masked_action_is_no_part_of_the_target():
    values, masks = torch.tensor([[100.0, 1.0]]), torch.tensor([[False, True]])
    assert 0 + 0.9 * losses.double_q_values(values, values, masks).item() == pytest.approx(0.9)


def test_double_targets_choose_by_one_network_and_value_by_the_other():
    assert losses.double_q_values(torch.tensor([[2.0, 1]]), torch.tensor([[5.0, 7]]), None) == 5


@pytest.mark.parametrize("double", [False, True])
def test_stacked_minibatches_teach_what_single_ones_do(double, monkeypatch):
    """An iteration has 8 gradient steps, so the target's copies fall inside them."""
    how = QUICK | {"double": double, "target_every": 5, "intensity": 8, "iterations": 4}
    how["n_step"] = 1  # With more, every return would reach its episode's end, and take no value.
    stacked = train("dqn", FewLegal, **how)
    monkeypatch.setattr(replay, "STEPS_AT_ONCE", 1)
    single = train("dqn", FewLegal, **how)
    for name, weights in single.policy._weights.items():
        np.testing.assert_allclose(stacked.policy._weights[name], weights, atol=1e-5)
    for name in ("value_loss", "value_mean"):
        assert stacked.metrics[-1][name] == pytest.approx(single.metrics[-1][name], rel=1e-4)


def test_a_users_network_with_frozen_and_unused_parts_learns():
    def network(seen, outputs):
        body = MLP([4, 8, outputs.shape[0]], "relu", 1.0)
        body.layers[0].requires_grad_(False)
        body.spare = torch.nn.Linear(1, 1)
        return body

    before, after = (
        train("dqn", "CartPole-v1", **QUICK, network=network, lr=rate).policy._weights
        for rate in (0, 0.01)
    )
    changed = {name for name in before if "body" in name and (before[name] != after[name]).any()}
    assert changed == {"actor.body.layers.1.weight", "actor.body.layers.1.bias"}


def test_compressed_values_expand_to_what_they_were():
    values = torch.tensor([-1e6, -3.0, 0.0, 0.01, 8.0, 1e4])
    assert losses.compress_values(values)[4] == pytest.approx(2.008)
    torch.testing.assert_close(
        losses.expand_values(losses.compress_values(values)), values, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "r2d2", "rnnsac"])
@pytest.mark.parametrize("source", ["info", "observation"])
def test_neither_exploring_nor_learning_takes_a_masked_action(algorithm, source):
    env = functools.partial(FewLegal, source)  # It raises at an illegal action.
    run = train(algorithm, env, **QUICK | {"intensity": 1}, iterations=3, max_episode_steps=4)
    assert np.isfinite(run.metrics[-1]["value_loss"])
    assert score(run, env) > 0


def test_replayed_frames_are_those_that_the_policy_saw():
    how = {"connectors": [FrameStack(3)], "horizon": 1, "iterations": 7, "capacity": 30}
    pairs = {
        (*now, *later)
        for steps, _ in minibatches(lambda: Counter(3, first=5), **how, intensity=100)
        for now, later in zip(*(x.tolist() for x in steps.inputs(None)), strict=True)
    }
    assert pairs == {(5, 5, 5, 5, 5, 6), (5, 5, 6, 5, 6, 7), (5, 6, 7, 6, 7, 8)}


@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("burn_in", [0, 3, 9])
def test_sequences_give_each_step_the_features_that_it_was_acted_on(memory, burn_in):
    """Episodes of 1 to 14 steps: some shorter than the burn-in, and most with padding."""
    env = functools.partial(Counter, 1, first=1, spread=13)
    how = {"memory": memory, "burn_in": burn_in, "sequence": 4, "n_step": 2, "horizon": 3}
    for steps, actor in minibatches(env, **how, iterations=8, gamma=1.0):
        whole, _ = actor.memory(torch.arange(1.0, 17)[:, None], steps._burn_in[0][:1] * 0)
        padding = torch.tensor(np.diff(steps._sample.window, axis=0, prepend=-1).ravel() == 0)
        steps._window[padding] = 1e6
        now, later = steps.inputs(actor.memory)
        at = steps._both.elapsed
        torch.testing.assert_close(torch.cat([now, later]), whole[at], atol=1e-4, rtol=0)
        first, last = np.split(at, 2)
        assert steps.returns.tolist() == ((last - first) * (first + last + 1) / 2).tolist()


@pytest.mark.parametrize("algorithm", ["dqn", "r2d2"])
@pytest.mark.parametrize(
    "how", [{}, {"envs": 3, "groups": 3, "horizon": 2}, {"collect": collect_episode}]
)
def test_intensity_holds_however_steps_are_collected(algorithm, how):
    settings = QUICK | {"warm_up": 20, "intensity": 1.5, "iterations": 8} | how
    for row in train(algorithm, Noise, **settings).metrics:
        assert 0 <= row["replayed_steps"] - 1.5 * max(0, row["env_steps"] - 20) < 32


@pytest.mark.slow
def test_dqn_resumed_halfway_through_exploring_goes_on_as_it_was():
    how = QUICK | {"algorithm": "dqn", "env": "CartPole-v1", "iterations": 8, "workers": 0}
    how |= {"warm_up": 70, "explore_for": 1.0, "target_every": 7, "quiet": True}
    flame_rl.train(**how, out="alone")
    callbacks = [small_runs.signal_after(4, signal.SIGTERM)]
    assert drive(flame_rl.train, **how, out="run", callbacks=callbacks).status == 143
    assert small_runs.checkpoints()[-1] == 4
    before, after = small_runs.resume(callbacks=[]).metrics[3:5]
    assert 0.3 < after["epsilon"] < before["epsilon"] < 0.7
    assert after["replayed_steps"] - before["replayed_steps"] == 4 * 32
    assert small_runs.outcome("run") == small_runs.outcome("alone")


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("dqn", "Pendulum-v1", {}, "needs a Discrete action space.*Use sac"),
        ("dqn", Cue, {"burn_in": 8}, 'burn_in applies only with memory="lstm"'),
        ("ppo", Cue, {"sequence": 16}, "sequence applies only with memory"),
        ("sac", Cue, {"importance": 0.5}, "applies only with prioritized=true"),
        ("r2d2", Cue, {"sequence": 80, "capacity": 50}, "capacity is 50. Raise capacity"),
        ("r2d2", Cue, {"sequence": 80, "minibatch": 64}, "Raise minibatch"),
        ("dqn", Cue, {"capacity": 8, "connectors": [FrameStack(12)]}, "lookback.*Raise capacity"),
        ("sac", Cue, {"target_entropy": -1}, "a share of the most entropy"),
        ("sac", lambda: Noise(None, spaces.MultiBinary(2)), {}, "Use ppo"),
        ("dqn", ImageCue, {"capacity": 10**11}, r"needs [\d,.]+ GB"),
    ],
)
def test_what_does_not_apply_is_refused_with_what_to_use(algorithm, env, settings, message):
    with pytest.raises(ValueError, match=message):
        train(algorithm, env, **settings)


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
@pytest.mark.parametrize("env", [Cue, ImageCue])
def test_a_cue_is_learned(algorithm, env):
    how = {"iterations": 12, "intensity": 8, "lr": 3e-3, "prioritized": env is Cue}
    assert score(train(algorithm, env, **QUICK | how), env) == 1


class Reach(Cue):
    """Bounds that are lopsided, missing on one side, and missing on both."""

    action_space = spaces.Box(np.float32([10, 0, -np.inf]), np.float32([30, np.inf, np.inf]))
    goals = np.array([[14, 0.5, -2], [27, 2, 1.5]])

    def pay(self, action):
        assert action in self.action_space
        return -float(np.square((action - self.goals[self.side]) / [10, 1, 1]).sum())


def test_sac_reaches_goals_within_any_bounds():
    how = {"iterations": 25, "intensity": 48, "minibatch": 64, "hidden": [48], "lr": 0.01}
    how |= {"temperature": 0.5, "target_entropy": 0}
    assert score(train("sac", Reach, **QUICK | how), Reach) > -0.4


def test_settings_that_do_not_apply_are_left_out_of_the_record():
    config = train("dqn", "toy_envs:Cue", **QUICK).folder / "config.toml"
    changed = merge_with_file({"algorithm": "dqn", "prioritized": True, "memory": "gru"}, config)
    settings = flame_rl.train(**changed, workers=0).settings
    assert (settings.priority_exponent, settings.burn_in) == (0.6, 8)


def test_squared_errors_value_a_rare_large_reward_by_its_mean():
    class Gamble(Cue):
        def pay(self, action):
            return 10.0 * (self.np_random.random() < 0.3) if action else 1.0

    how = QUICK | {"huber": 0, "compress_values": False, "iterations": 30, "lr": 0.01}
    assert train("dqn", Gamble, **how).policy.act(0, deterministic=True) == 1


def test_sac_from_another_run_keeps_its_temperature():
    first = train("sac", Cue, **QUICK, iterations=5, lr=0.05)
    after = train("sac", Cue, **QUICK, init=first.folder, lr=0).metrics[0]["temperature"]
    assert after == pytest.approx(first.metrics[-1]["temperature"], rel=0.2)
    assert after != pytest.approx(0.2, rel=0.2)
