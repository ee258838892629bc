"""An env's code gives on tensors what it gives in NumPy."""

import numpy as np
import pytest
import torch

from device_runs import watching_host_reads
from flame_rl.envs.tensors.namespace import TorchNamespace

IN_FIXED_SHAPES = """
x[m] = y[m]
x[m] = 0
x[m, 1:] += 2 * y[m, :2] - [1, 2]
x[m, 0] = xp.sin(y[m][:, 1]) * x[m, 2]
x[m] = TABLE[0] + abs(y)[m]
x[m] = [1, 2, 3]
x[x < 0] = 0.5
n[m] = (4 * y[m, 0]).astype(int)
old = x[m]; x[m] = 7; y[m] = old
kept = x[m]; kept *= 2; y[m] = kept
x = xp.where(m[:, None], 0.0, x) + TABLE
x = TABLE * x / np.float64(2) - (1, 2, 3)
x = xp.maximum(x, 0) + xp.clip(y, -0.5, [0.1, 0.2, 0.3]) + y.clip(0)
x = x.max(axis=1, keepdims=True) - x.min(1)[:, None] + x.std(axis=0) + y.var()
x = (1 - m)[:, None] * x + (x > 0).mean(axis=1)[:, None]
x = x[:, [2, 0, 1]] + y[n] + x[xp.arange(3), n][:, None]
x[:, [0, 2]] = 1.5
x[:, 1:] = x[:, :2]
x = xp.cross(x, y) + xp.cross(x, [0, 0, 1]) + xp.linalg.norm(y, axis=1)[:, None]
x = xp.hstack([x[:, :1], xp.ones((3, 1)), n[:, None]]) + xp.stack([n, n, m], axis=1)
x = xp.asarray([y[:, 0], y[:, 2], x[:, 1]]).T @ TABLE
a, b, c = x.T; a += xp.arctan2(b, c)
x = x.repeat(2, axis=1)[:, 1:4] + x.transpose() + xp.flip(y, axis=1) + xp.roll(y, 1, axis=0)
y = x.copy(); y[:, 0] = xp.sqrt(2.0)
a = x.flatten(); a /= 10; b = +x; b += 1; c = x[0, 0]; x[0, 0] = 5; y[0, 0] = c
a = xp.reshape(TABLE, (9,)); a += 1; x = x + xp.reshape(a, (3, 3))
x = xp.stack([x, y])[1, :, n] + xp.dot(x, y) + (x > 0).argmax(axis=1); y.fill(2)
x = x + xp.zeros((3, 3), int) + xp.zeros_like(y, dtype=bool) + xp.einsum("ij,ij->i", x, y)
"""
BY_THE_HOST = """
x += x[m].sum(axis=0)
x[m] = y[m].mean(axis=0)
x[~m] = y[~m]
x[m] = y[m] + y[:2]
x[m] = y[:2]
x *= len(y[m])
rows = y[m]; rows[0] = 9; x[m] = rows
rows = y[m]; m[:] = [False, True, True]; x[m] = rows
x[m, [0, 1]] = 5
(rows,) = m.nonzero(); x[rows] = 1
"""


def run(code, xp):
    rng = np.random.default_rng(0)
    x, y, table = rng.normal(size=(3, 3, 3))
    arrays = {"x": x, "y": y, "m": np.array([True, False, True]), "n": np.array([2, 0, 1])}
    names = {name: xp.asarray(values) for name, values in arrays.items()}
    names |= {"xp": xp, "np": np, "TABLE": table}
    with watching_host_reads() as reads:
        exec(code, names)
    return [names[name] for name in arrays], reads


@pytest.mark.parametrize("code", (IN_FIXED_SHAPES + BY_THE_HOST[1:]).strip().splitlines())
def test_an_idiom_gives_numpys_result(code):
    ours, reads = run(code, TorchNamespace(torch.device("cpu")))
    for tensor, array in zip(ours, run(code, np)[0], strict=True):
        np.testing.assert_allclose(tensor.plain().numpy(), array, rtol=1e-5, atol=1e-5)
    assert bool(reads) == (code in BY_THE_HOST.splitlines())


@pytest.mark.parametrize("code", IN_FIXED_SHAPES.strip().splitlines())
def test_an_idiom_leaves_nothing_on_the_host(code):
    assert all(x.plain().is_meta for x in run(code, TorchNamespace(torch.device("meta")))[0])
