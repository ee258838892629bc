import sys

import pytest


@pytest.fixture(autouse=True)
def without_rl(wheels, monkeypatch):
    """Once other tests have imported flame_rl, environments get its packages too."""
    monkeypatch.delitem(sys.modules, "flame_rl.envs", raising=False)
