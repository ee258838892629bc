"""Nested numbers become metrics, and a tracker gets nothing but numbers."""

import numpy as np

from recording import train
from toy_envs import Counter


class Detailed(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        parts = {"speed": self.t, "costs": {"fuel": np.float32(0.5)}, "note": "text", "gap": None}
        parts |= {"won": True} if self.t == 3 else {}
        return *result, {
            "parts": parts,
            "pair": [1, self.t],
            "one": [2],
            "rare": None,
            "nan": np.nan if self.t < 3 else 7,
        }


def test_numbers_at_any_depth_of_an_info_become_metrics():
    keys = ["parts", "pair", "one", "rare", "nan"]
    row = train("ppo", Detailed, horizon=3, info_keys=keys).metrics[-1]
    means = {key[5:-5]: x for key, x in row.items() if key.startswith("info/") and "_mean" in key}
    nested = {"parts/speed": 2, "parts/costs/fuel": 0.5, "parts/won": 1}
    assert means == nested | {"pair/0": 1, "pair/1": 2, "one": 2, "nan": 7}
    assert row["info/parts/won_final"] == 1


def test_a_tracker_gets_only_numbers_and_the_rest_can_still_be_read():
    def add(run, metrics, episodes):
        metrics["mine"] = {"a": np.float32(1), "b": {"c": 2, "d": "text"}}

    def track(run, metrics, episodes):
        assert metrics["return_mean"] is metrics.get("return_mean", 0) is None
        assert metrics["mine"]["b"]["d"] == "text"
        logged.update({key: float(value) for key, value in metrics.items()})

    logged = {}
    row = train("ppo", Counter, horizon=1, callbacks=[add, track]).metrics[-1]
    assert (logged["mine/a"], logged["mine/b/c"], logged["iteration"]) == (1, 2, 1)
    assert (row["return_mean"], row["mine/b/c"], row["mine"]["a"]) == (None, 2, 1)
