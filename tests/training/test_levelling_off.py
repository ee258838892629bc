import psutil
import pytest

import flame_rl
from drivers import drive
from faulty_envs import Match
from small_runs import rows


@pytest.mark.slow
def test_memory_and_open_files_level_off_over_20000_tiny_episodes():
    """Each iteration sends out 270 kB of new weights, so keeping them would cost 40 MB."""

    def measure(run, metrics, episodes):
        if metrics["iteration"] in (50, 200):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            metrics["megabytes"] = [process.memory_info().rss / 1e6 for process in processes]
            metrics["files"] = sum(process.num_fds() for process in processes)
            metrics["mappings"] = sum(len(p.memory_maps(grouped=False)) for p in processes)

    settings = {"envs": 50, "groups": 2, "episodes_per_iteration": 100, "hidden": (256, 256)}
    settings |= {"baseline": False, "lr": 1e-4, "env_kwargs": {"length": 1}, "iterations": 200}
    settings |= {"callbacks": [measure], "out": "run", "workers": 2, "checkpoint_every": 20}
    driver = drive(flame_rl.train, "reinforce", Match, **settings)
    assert driver.status == 0, driver.stderr
    early, late = (row for row in rows("run") if "files" in row)
    assert late["episodes"] == 20_000
    assert all(b - a < 15 for a, b in zip(early["megabytes"], late["megabytes"], strict=True))
    assert late["files"] <= early["files"] + 8
    assert late["mappings"] <= early["mappings"] + 50
