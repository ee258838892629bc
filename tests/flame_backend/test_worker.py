"""How the workers of one node share its GPUs."""

import asyncio
from types import SimpleNamespace

import pytest

from flame_runner.backends.flame.worker import Worker
from flame_sdk import SetupError


def test_a_worker_waits_a_while_for_the_gpu_of_one_that_is_leaving(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    leaving, impatient, patient = (SimpleNamespace(_gpus={}, _gpu_seconds=x) for x in (0, 0, 30))

    async def take_turns():
        await Worker._take_gpus(leaving, 1)
        with pytest.raises(SetupError, match="finds 0"):
            await Worker._take_gpus(impatient, 1)
        asyncio.get_running_loop().call_later(0.2, leaving._gpus["3"].close)
        return await Worker._take_gpus(patient, 1)

    assert asyncio.run(take_turns()) == ["3"]
    patient._gpus["3"].close()
