"""The suite that every back end must pass: the Runner's own tests, in tests/sdk."""

import subprocess
import sys
from pathlib import Path

import pytest

each_module = pytest.mark.parametrize(
    "module", sorted(Path(__file__).parent.glob("sdk/test_*.py")), ids=lambda path: path.stem
)


def assert_conforms(backend, cluster, module, folder):
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-pno:cacheprovider", "--tb=short"]
    process = cluster.popen(
        *(*command, "--durations=4", f"--basetemp={folder}/inner", module),
        cwd=folder,
        variables={"TEST_BACKEND": backend},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(process.communicate()[0])
    assert process.returncode == 0
