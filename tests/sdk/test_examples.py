import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(driver_variables):
    def run_example(name):
        command = [sys.executable, "-m", "flame_rl", "run", EXAMPLES / name, "--workers", "2"]
        return subprocess.check_output(command, env=driver_variables, text=True)

    return run_example


def test_pi_is_estimated(run_example):
    estimate = float(re.search(r"pi is about (\S+)", run_example("pi"))[1])
    assert estimate == pytest.approx(math.pi, abs=0.005)


def test_the_parameter_server_learns_from_every_workers_samples(run_example):
    output = run_example("parameter_server")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.02 < 1 < losses[0]
    assert "2560 samples" in output
