"""Each built-in loss and update, against numbers worked from its paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx  # noqa: PT013
from torch import nn, tensor

import flame_rl
from flame_rl.algorithms import losses
from flame_rl.algorithms.api import ActionLayout, Generation
from flame_rl.algorithms.ars import ARS
from flame_rl.algorithms.crossq import CrossQ
from flame_rl.algorithms.es import ES
from flame_rl.algorithms.iql import IQL
from flame_rl.algorithms.pgpe import PGPE
from flame_rl.algorithms.sac import SAC
from flame_rl.nn.actors import Actor, SquashedActor
from flame_rl.nn.critics import BatchRenorm
from recording import train
from toy_envs import Counter

LN2 = math.log(2)
STILL = {"lr": 0, "gamma": 0.5, "envs": 1, "normalize_observations": False}
STILL |= {"keep_reward_units": True}


class Constant(nn.Module):
    """Gives 2 for every output, so each of two actions has probability 1/2 and value 2."""

    def __init__(self, observation_space, output_space):
        super().__init__()
        self.value = nn.Parameter(torch.full(output_space.shape, 2.0))

    def forward(self, x):
        return self.value.expand(len(x), -1)


def test_ppos_clipped_objective():
    # Schulman et al., equation 7, with epsilon 0.2: min(3, 2.4), min(-1.5, -1.2), min(0.5, 0.8)
    # and min(-1, -1.6). Only the two that are not clipped have a gradient.
    log_ratios = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = losses.clipped_surrogate_loss(log_ratios, tensor([2.0, -1, 1, -2]), 0.2)
    loss.backward()
    assert loss.item() == approx(-(2.4 - 1.5 + 0.5 - 1.6) / 4)
    assert log_ratios.grad.tolist() == approx([0, 1.5 / 4, -0.5 / 4, 0])


def test_ppos_value_loss_and_entropy():
    # Rewards 1, 2, 3 have returns 2.75, 3.5, 3, learned over their root mean square.
    row = train("ppo", Counter, network=Constant, horizon=3, lam=1, epochs=1, **STILL).metrics[-1]
    returns = np.array([2.75, 3.5, 3])
    assert row["value_loss"] == approx(((2 - returns / np.sqrt((returns**2).mean())) ** 2).mean())
    assert (row["entropy"], row["kl"]) == approx((LN2, 0), abs=1e-6)


def test_reinforces_loss():
    # Williams, equation 11: minus the mean of return times log-probability.
    how = {"episodes_per_iteration": 1, "normalize_returns": False}
    row = train("reinforce", Counter, network=Constant, **how, **STILL).metrics[-1]
    assert row["policy_loss"] == approx((2.75 + 3.5 + 3) / 3 * LN2)


def test_gaussian_log_probs_and_entropy():
    actor = Actor(nn.Identity(), ActionLayout(spaces.Box(-1, 1, (1,))), math.log(2))
    log_prob, entropy = actor(tensor([[1.0]]), tensor([[5.0]]))
    assert log_prob.item() == approx(-2 - math.log(2 * math.sqrt(2 * math.pi)))
    assert entropy.item() == approx(0.5 * math.log(2 * math.pi * math.e * 4))


@pytest.mark.parametrize(
    ("settings", "target", "loss"),
    [
        ({"huber": 0}, 1 + 0.5 * 2, 0),  # Mnih et al., equation 2, halved.
        ({"huber": 0, "gamma": 0}, 1, 0.5),
        ({"huber": 0.25, "gamma": 0}, 1, 0.25 * (1 - 0.125)),
        # Pohlen et al.: h(2) undone is about 7.95, and the target is h(1 + 0.5 * 7.95).
        ({"huber": 9, "compress_values": True}, 4.976, (2 - (math.sqrt(5.976) - 0.995)) ** 2 / 2),
        # With no Huber loss, the error is in the values' own units, times the slope of h.
        ({"compress_values": True}, 4.976, (2.976 * (0.5 / math.sqrt(8.952) + 0.001)) ** 2 / 2),
    ],
)
def test_dqns_target_and_loss(settings, target, loss):
    how = STILL | {"dueling": False, "compress_values": False, "warm_up": 0} | settings
    row = train("dqn", lambda: Counter(1, "truncated"), network=Constant, **how).metrics[-1]
    assert (row["value_mean"], row["value_loss"]) == approx((target, loss), abs=1e-3)


def test_sacs_squashed_log_prob(monkeypatch):
    # Haarnoja et al., equation 26, for a mean of 0.5, a standard deviation of 0.5 and noise of 1.
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    actor = SquashedActor(nn.Identity(), ActionLayout(spaces.Box(-1, 1, (1,))))
    action, _, log_prob = actor(tensor([[0.5, -LN2]]), None)
    density = math.exp(-0.5) / (0.5 * math.sqrt(2 * math.pi))
    assert action.item() == approx(math.tanh(1))
    assert log_prob.item() == approx(math.log(density / (1 - math.tanh(1) ** 2)), abs=1e-6)


def test_soft_values_take_the_lower_critic():
    # Christodoulou, equation 10.
    probs, values = tensor([[0.25, 0.75]]), tensor([[[1.0, 8]], [[4.0, 2]]])
    expected = 0.25 * (1 - 0.5 * math.log(0.25)) + 0.75 * (2 - 0.5 * math.log(0.75))
    assert losses.soft_values(values, probs, probs.log(), tensor(0.5)).item() == approx(expected)


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_sacs_n_step_targets_hold_the_entropy_of_the_steps_between(ending, memory):
    class Probed(SAC):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            networks = nn.ModuleList([self.actor, self.critics, self.target])
            for parameter in networks.parameters():
                parameter.data.zero_()

        def _fit_critics(self, steps, inputs, targets, *rest):
            seen.update(round(x, 4) for x in targets.tolist())
            return super()._fit_critics(steps, inputs, targets, *rest)

    # With critics of 0, each state that is reached is worth its entropy bonus, 0.2 * ln 2.
    seen, bonus = set(), 0.2 * LN2
    last = bonus * (ending == "truncated")
    third = 3 + 0.5 * last
    second = 2 + 0.5 * (bonus + third)
    first = 1 + 0.5 * (bonus + second)
    how = {"warm_up": 0, "n_step": 5, "horizon": 30, "minibatch": 32, "intensity": 4}
    row = train(Probed, lambda: Counter(3, ending), memory=memory, **how, **STILL).metrics[-1]
    assert sorted(seen) == approx(sorted([first, second, third]), abs=1e-3)
    assert (row["policy_loss"], row["entropy"]) == approx((-bonus, LN2))


def test_the_temperature_falls_while_entropy_is_above_its_target():
    # Equation 18. Adam's first step has the length of the learning rate.
    how = STILL | {"lr": 0.01, "warm_up": 0, "horizon": 2, "minibatch": 2, "intensity": 1}
    rows = train("sac", Counter, network=Constant, iterations=2, **how).metrics
    assert [row["temperature"] for row in rows] == approx([0.2, 0.2 * math.exp(-0.01)])


def test_the_approximate_kl_divergence():
    # Schulman's estimator r - 1 - ln r, at ratios of 2 and 1/2.
    found = losses.approximate_kl(tensor([2.0, 0.5]).log())
    assert found.item() == approx((1 - LN2 - 0.5 + LN2) / 2)


def test_the_expectile_loss():
    # Kostrikov et al., equation 5. For targets of 0 and 1, the least loss is at the expectile.
    assert losses.expectile_losses(tensor([2.0, -3]), 0.8).tolist() == approx([3.2, 1.8])
    value = tensor(0.8, requires_grad=True)
    losses.expectile_losses(tensor([0.0, 1]) - value, 0.8).sum().backward()
    assert value.grad.item() == approx(0, abs=1e-6)


@pytest.mark.parametrize("unit", [1, 1000])
def test_advantage_weights_are_capped_and_have_no_unit(unit):
    # The root mean square of 7 and -1 is 5.
    advantages = unit * tensor([7.0, -1])
    assert losses.advantage_weights(advantages, 2).tolist() == approx(np.exp([2.8, -0.4]))
    assert losses.advantage_weights(advantages, 5).tolist() == approx([100, math.exp(-1)])


def test_a_recorded_action_at_a_bound_has_all_the_probability_beyond_it():
    # With a mean of 0.5 and a standard deviation of 0.5, the bounds are 1 and 3 of those away.
    actor = Actor(nn.Identity(), ActionLayout(spaces.Box(-1, 1, (1,))), -LN2)
    found = actor.log_likelihood(torch.full((3, 1), 0.5), tensor([[1.0], [-1], [0]]), None, 0.1)
    inside = -0.5 * (1 + 0.2**2) - math.log(0.5 * math.sqrt(2 * math.pi))
    assert found.tolist() == approx([math.log(0.158655), math.log(0.0013499), inside], rel=1e-4)


def test_a_squashed_actors_likelihood_is_taken_before_tanh():
    actor = SquashedActor(nn.Identity(), ActionLayout(spaces.Box(-1, 1, (1,))))
    outputs = tensor([[0.0, 0], [math.atanh(0.995), 0]])
    found = actor.log_likelihood(outputs, tensor([[math.tanh(2)], [1]]), None, 0.0)
    assert found.tolist() == approx([-2 - math.log(2 * math.pi) / 2, -LN2], rel=1e-4)


def test_bcs_loss():
    data = flame_rl.collect(Counter, None, 10, workers=0)
    row = train("bc", Counter, data=data, network=Constant, steps=1, **STILL).metrics[-1]
    assert (row["policy_loss"], row["held_out_loss"]) == approx((LN2, LN2))


@pytest.mark.parametrize(("ending", "target"), [("terminated", 1), ("truncated", 1 + 0.5 * 2)])
def test_iqls_losses(ending, target):
    class Probed(IQL):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            self._q_values = lambda critics, obs, _: tensor([[5.0], [6]]).expand(2, len(obs))

    # Equations 5, 6 and 7, with V = 2, and critics of 5 and 6: the advantage is 3.
    data = flame_rl.collect(env := lambda: Counter(1, ending), None, 2, workers=0)
    row = train(Probed, env, data=data, network=Constant, beta=1, steps=1, **STILL).metrics[-1]
    assert row["value_loss"] == approx(0.8 * 9)
    assert row["q_loss"] == approx(((5 - target) ** 2 + (6 - target) ** 2) / 2)
    assert row["policy_loss"] == approx(math.e * LN2)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_crossqs_loss_takes_both_steps_in_one_batch_and_no_target(ending):
    class Probed(CrossQ):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            self.actor.draw = lambda x, _: (0 * x[:, :1], 1, torch.full((len(x), 1), -1.0) + zero)
            self.critics.forward = critics

    def critics(inputs, actions, use_batch):
        seen.append((inputs[:, 0].tolist(), use_batch))
        return torch.stack([4 * inputs + 3, 4 * inputs + 5]) + zero

    # Bhatt et al., equation 4. The next state is worth the lower critic's 7, and a bonus of 0.2.
    seen, zero = [], torch.zeros((), requires_grad=True)
    env = type("Env", (Counter,), {"__init__": lambda env: one_action(env, 1, ending)})
    how = STILL | {"warm_up": 0, "horizon": 2, "minibatch": 2, "intensity": 1}
    row, target = train(Probed, env, **how).metrics[-1], 1 + 0.5 * 7.2 * (ending == "truncated")
    assert seen == [([0, 0, 1, 1], True), ([0, 0], False)]
    assert row["value_loss"] == approx(((3 - target) ** 2 + (5 - target) ** 2) / 2)
    assert row["policy_loss"] == approx(-3.2)


def test_batch_renormalization():
    # Ioffe, algorithm 1. The batch has a mean of 2 and a variance of 1, and the past 1 and 4.
    norm, x = BatchRenorm(1), tensor([[1.0], [3]], requires_grad=True)
    norm.mean.fill_(1), norm.variance.fill_(4), norm.updates.fill_(norm.WARM_UP - 1)
    assert norm(x, False).flatten().tolist() == approx([0, 1], abs=1e-3)
    assert norm(x, True).flatten().tolist() == approx([-1, 1], abs=1e-3)
    assert (norm.mean.item(), norm.variance.item()) == approx((1.01, 3.97))
    warm = norm(x, True)
    assert warm.flatten().tolist() == approx(np.array([-0.01, 1.99]) / 3.97**0.5, abs=1e-3)
    assert torch.autograd.grad(warm.sum(), x)[0].flatten().tolist() == approx([0, 0], abs=1e-6)


def one_generation(kind, **settings):
    """Two directions, along the weight and along the bias. Fitness is 4 and 0, then 1 and 3."""

    class Probed(kind):
        def update(self, generation, progress):
            given = Generation(np.array([[4.0, 0], [1, 3]]), np.float32([[2, 0], [0, 1]]))
            return super().update(given, progress)

    env = type("Env", (Counter,), {"__init__": one_action})
    weights = train(Probed, env, population=4, **settings).policy._weights
    return [weights[f"actor.body.layers.0.{x}"].item() for x in ("weight", "bias")], weights


def one_action(env, *how):
    Counter.__init__(env, *how)
    env.action_space = spaces.Box(-1, 1, (1,))


def test_the_update_of_ars():
    # Mania et al., step 7 of algorithm 2: the rewards' standard deviation is the root of 2.5.
    step = 0.1 / (2 * math.sqrt(2.5))
    assert one_generation(ARS, lr=0.1, top=2)[0] == approx([step * 4 * 2, step * -2])


def test_the_update_of_es():
    # Salimans et al.: the ranks' gaps are 1 and -1/3, and Adam's first step keeps only their signs.
    assert one_generation(ES, lr=0.1)[0] == approx([0.1, -0.1])


def test_the_update_of_pgpe():
    # Toklu et al., algorithm 1: the gradient (2, -1/3), at the length step * max_speed.
    moved, weights = one_generation(PGPE, max_speed=0.2, step=0.5, radius=math.sqrt(2))
    assert moved == approx(0.1 * np.array([2, -1 / 3]) / math.hypot(2, 1 / 3))
    assert weights["actor.spread"].tolist() == approx([0.2, 0.2])  # Both pairs' mean rank is 0.


def test_ppo_takes_the_same_step_on_a_large_minibatch_in_tiles(monkeypatch):
    how = {"envs": 64, "horizon": 101, "minibatch": 6464, "epochs": 2, "iterations": 1}
    runs = []
    for units in (2**17, 2**30):
        monkeypatch.setattr("flame_rl.algorithms.ppo._UNITS_IN_A_TILE", units)
        runs.append(flame_rl.train("ppo", "CartPole-v1", **how, workers=0, quiet=True))
    for name in ("policy_loss", "value_loss", "entropy", "kl"):
        assert runs[0].metrics[0][name] == pytest.approx(runs[1].metrics[0][name], rel=1e-3)
    for name, values in runs[0].policy._weights.items():
        np.testing.assert_allclose(values, runs[1].policy._weights[name], atol=1e-5)
