"""Estimates pi from the share of random points that fall inside a quarter circle."""

import numpy as np

from flame_sdk import Runner

BATCHES, POINTS = 10, 1_000_000


def count_inside(seed):
    x, y = np.random.default_rng(seed).random((2, POINTS))
    return np.count_nonzero(x * x + y * y <= 1)


with Runner("pi") as runner:
    count = runner.service(count_inside)
    inside = runner.get([count(seed) for seed in range(BATCHES)])

print(f"pi is about {4 * sum(inside) / (BATCHES * POINTS):.5f}")
