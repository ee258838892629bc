import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flame_rl.algorithms.losses import gae, standardize
from flame_rl.nn.normalizers import ValueNormalizer
from recording import record
from toy_envs import Counter


def test_advantages_match_numbers_worked_by_hand():
    # The errors are 1 + 2 - 2, 2 + 0 - 4 and, in the truncated piece, 3 + 5 - 6.
    arrays = map(np.array, ([1, 2, 3.0], [2, 4, 6.0], [99, 10.0], [2, 1], [True, False]))
    assert gae(*arrays, gamma=0.5, lam=0.5).tolist() == [1 - 2 / 4, -2, 2]


@pytest.mark.parametrize(
    ("env", "target"),
    [
        (lambda: Counter(1, "truncated"), 10),
        (lambda: Counter(1, "terminated"), 1),
        (lambda: Counter(1, "both"), 1),
        (lambda: Counter(5), 10),
    ],
    ids=["truncated", "terminated", "both", "cut"],
)
def test_only_a_terminated_episode_has_no_future(env, target):
    _, [seen] = record(env, envs=1, horizon=1)
    value, final = torch.tensor([4.0]), torch.tensor([10.0])
    assert (seen.whole.advantages(value, final, 0.9, 0.95) + value).item() == pytest.approx(target)
    assert seen.final_critic_inputs.item() == pytest.approx(1)


def naive(rewards, values, future, gamma, lam):
    values = [*values, future]
    errors = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    steps = range(len(errors))
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in steps]


rates = st.sampled_from([0, 1e-3, 0.5, 0.99, 1])
pieces = st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=5)


@given(pieces, rates, rates)
def test_advantages_agree_with_the_sum_that_defines_them(pieces, gamma, lam):
    lengths, terminated = map(np.array, zip(*pieces, strict=True))
    rng = np.random.default_rng(lengths)
    (rewards, values), finals = rng.normal(size=(2, lengths.sum())), rng.normal(size=len(lengths))
    parts = [np.split(column, np.cumsum(lengths)[:-1]) for column in (rewards, values)]
    expected = [naive(*p, gamma, lam) for p in zip(*parts, finals * ~terminated, strict=True)]
    got = gae(rewards, values, finals, lengths, terminated, gamma, lam)
    np.testing.assert_allclose(got, np.concatenate(expected), atol=1e-9)


def test_a_very_long_episode_neither_overflows_nor_takes_quadratic_time():
    ones, one = np.ones(200_000), np.ones(1)
    got = gae(ones, 0 * ones, one, np.array([len(ones)]), one > 0, 0.9, 1)
    np.testing.assert_allclose(got[[0, 100_000, -2, -1]], [10, 10, 1.9, 1])


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        gae(np.ones(2), np.ones((2, 1)), np.ones(1), np.array([2]), np.array([True]), 1, 1)


@pytest.mark.parametrize("values", [[5.0], [0.0, 0.0], [0.1] * 7, [1e9, 1e9 + 1e-6]])
def test_values_that_do_not_vary_standardize_to_zeros(values):
    assert standardize(np.array(values)).tolist() == [0] * len(values)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_standardizing_does_not_depend_on_scale(scale):
    np.testing.assert_allclose(standardize(np.array([1, 3]) * scale), [-1, 1])


def test_the_return_scale_is_the_root_mean_square_so_far():
    scale = ValueNormalizer()
    scale.update(np.zeros(2))
    assert scale.value == 1
    scale.update(np.array([6.0, -8.0]))
    assert scale.value == pytest.approx(5)
