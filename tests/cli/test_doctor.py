import re
import socket

import pytest
from typer.testing import CliRunner

from flame_rl.cli import app
from wheelhouse import write_files


@pytest.fixture
def doctor(monkeypatch):
    """The exit code, and each subject's verdict and text."""
    monkeypatch.setenv("FLAME_WORKERS", "2")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)

    def doctor(*arguments):
        result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
        assert result.stdout.count(f"{socket.gethostname()}\n  ") == 1
        rows = re.findall(r"^  (ok|note|FAIL) +(.{13}) (.*(?:\n {22}.*)*)", result.stdout, re.M)
        return result.exit_code, {subject.strip(): f"{v} {text}" for v, subject, text in rows}

    return doctor


def test_a_healthy_node_passes_with_or_without_rendering_and_gpus(doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, findings = doctor()
    assert status == 0
    for subject in ("function", "python", "packages", "library path", "episode"):
        assert findings[subject].startswith("ok")
    assert "steps of Hopper-v5" in findings["episode"]
    assert re.match(r"(?s)ok works with MUJOCO_GL=|note .*apt install", findings["rendering"])
    assert "glfw" not in findings["rendering"] or findings["rendering"].startswith("note")
    assert re.match(r"(?s)note none.*nvidia-smi", findings["gpus"])


def test_a_crashing_simulator_fails_the_episode_and_hides_no_other_check(doctor, monkeypatch):
    broken = write_files("broken", {"mujoco.py": "import os; os._exit(5)"})
    monkeypatch.syspath_prepend(broken)
    monkeypatch.setenv("PYTHONPATH", str(broken))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/no/such/folder")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    status, findings = doctor()
    assert status == 1
    assert re.match(r"(?s)FAIL .*status 5.*Reinstall", findings["episode"])
    assert re.match(r"(?s)note egl: exited with status 5.*apt install", findings["rendering"])
    assert re.match(r"(?s)note .*Take /no/such/folder out", findings["library path"])
    assert "2 visible" in findings["gpus"]


def test_a_runner_that_cannot_start_is_the_one_finding(doctor):
    status, findings = doctor("--backend", "locl")
    assert (status, list(findings)) == (1, ["function"])
    assert "Did you mean 'local'" in findings["function"]
