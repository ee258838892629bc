"""A Rollout, against a model that keeps each piece as a list."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flame_rl.algorithms.losses import gae
from flame_rl.data.rollout import RolloutBuilder, Rollouts


def collect(rng, horizon, envs):
    """Observations are (piece, step). Returns the Rollout, and each piece's rewards and ending."""
    builder, model = RolloutBuilder(horizon, envs, []), []
    pieces, idle = np.zeros(envs, int), np.arange(envs)

    def seen():
        return np.array([(piece, len(model[piece][0])) for piece in pieces])

    def close(rows, endings):
        for row, ending in zip(rows, endings, strict=True):
            model[pieces[row]][1] = ending
        builder.close(
            pieces[rows], seen()[rows], {}, endings == "terminated", endings == "truncated"
        )

    for _ in range(horizon):
        pieces[idle] = builder.open(idle + 100, idle)
        model += [[[], None] for _ in idle]
        rewards = rng.normal(size=envs)
        step = {"observations": seen(), "actions": pieces, "rewards": rewards}
        builder.add(step | {"extras": {}, "infos": {}})
        endings = rng.choice(["terminated", "truncated", "failed", "", "", "", ""], envs)
        builder.void_last_step(pieces[endings == "failed"])
        for row in np.flatnonzero(endings != "failed"):
            model[pieces[row]][0].append(rewards[row])
        idle = np.flatnonzero(endings)
        close(idle, endings[idle])
    going = np.flatnonzero(endings == "")
    close(going, endings[going])
    kept = [(number, *piece) for number, piece in enumerate(model) if piece[0]]
    return builder.finish(np.zeros(0, int)).nonempty(), kept


shapes = st.tuples(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 5))


@given(shapes)
def test_its_episodes_are_what_was_written(shape):
    rollout, model = collect(np.random.default_rng(shape[0]), *shape[1:])
    episodes = Rollouts([rollout])
    assert rollout.table["rewards"][rollout.step_rows].tolist() == [r for x in model for r in x[1]]
    for episode, (number, rewards, ending) in zip(episodes, model, strict=True):
        assert episode.observations.tolist() == [[number, t] for t in range(len(rewards) + 1)]
        assert episode.rewards.tolist() == rewards
        assert episode.terminated == (ending == "terminated")
        assert episode.truncated == (ending == "truncated")


@given(shapes, st.sampled_from([0, 0.5, 0.99, 1]), st.sampled_from([0, 0.95, 1]))
def test_the_scan_gives_the_bits_of_gae(shape, gamma, lam):
    rng = np.random.default_rng(shape[0])
    steps = Rollouts([collect(rng, *shape[1:])[0] for _ in range(2)])
    values, finals = rng.normal(size=steps.steps), rng.normal(size=len(steps))
    scanned = steps.advantages(values, finals, gamma, lam)
    batch = steps.to_batch()
    rewards = batch.table["rewards"][batch.step_rows]
    expected = gae(rewards, values, finals, batch.lengths, batch.terminated, gamma, lam)
    assert scanned.tolist() == expected.tolist()
