import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flame_rl.rollout.recovery import ActionLog
from flame_sdk import Runner
from small_runs import train


@given(st.integers(0, 2**32), st.integers(0, 30), st.integers(1, 5))
def test_the_log_holds_each_unfinished_episodes_actions(seed, limit, horizon):
    rng, log, episodes = np.random.default_rng(seed), ActionLog(limit), [[], [], []]
    for _ in range(12):
        actions = rng.integers(1, 100, (3, horizon))
        for episode, row in zip(episodes, actions.tolist(), strict=True):
            for action in row:
                episode.append(action)
                if rng.random() < 0.1:
                    episode.clear()
        elapsed = np.array(list(map(len, episodes)))
        state = {"open": elapsed > 0, "elapsed": elapsed, "digests": None}
        log.add(state, {"move": actions})
        whole = log.attach(state)
        for episode, logged in zip(episodes, whole["actions"]["move"].tolist(), strict=True):
            assert len(episode) > limit or logged[: len(episode)] == episode
        if rng.random() < 0.3:  # As a checkpoint and a resume do.
            log = ActionLog(limit)
            assert log.detach(whole).keys() == state.keys()


def test_a_call_does_not_grow_with_the_episode():
    sizes = []

    class Measuring(Runner):
        def submit(self, target, args, **options):
            future = super().submit(target, args, **options)
            if options["label"].startswith("group"):
                sizes.append(len(pickle.dumps((args, future.get()))))
            return future

    with Measuring(workers=0) as runner:
        train(env_kwargs={"length": 10_000}, runner=runner, iterations=40, groups=1)
    assert len(sizes) == 40
    assert sizes[-1] < sizes[2] + 20
