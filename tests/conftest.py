"""Keeps every test to a folder and a cache of its own, away from the user's, and seeds it."""

import os
import signal

import pytest
from hypothesis import settings

from flame_rl.seeding import seed_globals

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FLAME_")]:
            if "TEST_BACKEND" not in os.environ or not name.endswith(("ENDPOINT", "LEASE_SECONDS")):
                patch.delenv(name)
        patch.setenv("UV_PYTHON_DOWNLOADS", "never")
        patch.setenv("FLAME_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seeded_generators():
    """So that a test's draws do not depend on the tests that its worker ran before it."""
    seed_globals(0)
