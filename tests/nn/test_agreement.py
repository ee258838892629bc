"""The NumPy policy that collects and the torch network that learns are the same function."""

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from recording import record
from space_strategies import any_space, choice_counts
from toy_envs import Cue, Noise

networks = st.fixed_dictionaries(
    {
        "hidden": st.lists(st.integers(1, 20), max_size=3),
        "activation": st.sampled_from(["tanh", "relu"]),
        "seed": st.integers(0, 99),
    }
)


@settings(max_examples=30)
@given(any_space, any_space, st.booleans(), networks)
def test_log_probabilities_agree(seen, acts, masked, network):
    counts = choice_counts(acts) if masked else ()
    _, iterations = record(lambda: Noise(seen, acts, counts), iterations=2, **network)
    for got in iterations:
        assert (got.masks is not None) == bool(counts)
        torch.testing.assert_close(got.log_probs_again, got.log_probs, atol=2e-4, rtol=1e-4)


@settings(max_examples=15)
@given(any_space, st.integers(1, 4), st.integers(2, 6), networks)
def test_outputs_agree(seen, values, choices, network):
    acts = spaces.Tuple([spaces.Discrete(choices), spaces.Box(-np.inf, np.inf, (values,))])
    how = {"normalize_observations": False, **network}
    run, [got] = record(lambda: Noise(seen, acts, [choices]), **how)
    steps = [(episode, t) for episode in got.episodes for t in range(len(episode))]
    for (episode, t), outputs, mask in zip(steps, got.outputs, got.masks, strict=True):
        choice, means = run.policy.act(episode.get_observations(t), True, {"action_mask": mask})
        np.testing.assert_allclose(means, outputs[:values], atol=1e-3, rtol=1e-4)
        assert choice == outputs[values:].where(mask, -torch.inf).argmax()


def test_draws_follow_the_distribution_that_the_learner_scores():
    class Constant(Cue):
        action_space = spaces.Tuple([spaces.Box(-np.inf, np.inf), spaces.MultiDiscrete([2, 3])])

        def show(self):
            return 0

    _, [got] = record(Constant, envs=100, horizon=40)
    mean, *logits = got.outputs[0].split([1, 2, 3])
    deviation = got.samples[:, 0].std()
    parts = [torch.distributions.Categorical(logits=part) for part in logits]
    for column, part in zip(got.samples[:, 1:].T, parts, strict=True):
        torch.testing.assert_close(column.long().bincount() / 4000, part.probs, atol=0.03, rtol=0)
    parts.insert(0, torch.distributions.Normal(mean, deviation))
    assert abs(got.samples[:, 0].mean() - mean) < 0.05
    assert abs(got.entropies[0] - sum(part.entropy() for part in parts)) < 0.05
    expected = sum(part.log_prob(x) for part, x in zip(parts, got.samples.T, strict=True))
    assert (got.log_probs - expected).abs().mean() < 0.05
