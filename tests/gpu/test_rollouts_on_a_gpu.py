"""`engine="device"` on CUDA. Without a GPU, all of these are skipped."""

import pytest
import torch

import counting_envs
import flame_rl
from batched_envs import Chase, Gusty
from device_runs import CASES, train
from flame_rl.envs.physics import warp_simulation
from flame_rl.envs.tensors import graphs
from flame_rl.errors import InputError
from robots import Hop, push_harder, write_model
from small_runs import after, outcome, resume

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."),
    pytest.mark.timeout(400),
]
ON_WARP = {"warp": {"env": Hop, "callbacks": [push_harder], "envs": 64}}


@pytest.fixture(params=[*ON_WARP, *CASES])
def case(request):
    write_model()
    return (CASES | ON_WARP)[request.param] | {"device": "cuda"}


def test_it_resumes_exactly_and_its_graphs_change_no_bit(case, monkeypatch, caplog):
    train(**case, out="whole")
    stop = [*case.get("callbacks", ()), after(3, lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        train(**case | {"callbacks": stop}, checkpoint_every=1)
    train(**{"callbacks": []} | case, resume=True)
    assert outcome("run") == outcome("whole")
    assert "Rollouts are not run as a CUDA graph" not in caplog.text
    monkeypatch.setattr(graphs, "segments_for", lambda device: None)
    monkeypatch.setattr(warp_simulation, "_can_capture", lambda device: False)
    train(**case, out="eager")
    assert outcome("eager") == outcome("whole")


def test_a_foreign_env_on_the_host_feeds_a_policy_on_the_gpu():
    rows = train(counting_envs.Mjlab, device="cuda", horizon=12).metrics
    assert rows[-1]["episodes"] == 5 * 31


def test_a_run_goes_from_the_gpu_to_a_cpu_and_back():
    run = train(Gusty, device="auto")
    assert 'device = "cuda"' in (run.folder / "config.toml").read_text()
    assert resume(device="cpu", iterations=7).metrics[-1]["iteration"] == 7
    policy = resume(device="cuda", iterations=9).policy
    assert flame_rl.evaluate(policy, Gusty, 2, workers=0).lengths.all()


def test_shards_give_the_same_weights_in_one_process_and_in_two():
    for workers in (0, 2):
        train(Gusty, device="cuda", shards=2, workers=workers, out=f"on {workers}")
    assert outcome("on 0") == outcome("on 2")


def test_a_capture_that_fails_leaves_the_run_eager(monkeypatch, caplog):
    class Peeks(Chase):
        def observe(self):
            return self.offset * bool(self.offset.sum() < 1e9)

    train(Peeks, device="cuda", out="seen ahead")
    monkeypatch.setattr(graphs._HostTraffic, "first", property(lambda _: "", lambda *_: None))
    train(Peeks, device="cuda")
    assert outcome("run") == outcome("seen ahead")
    assert caplog.text.count("Rollouts are not run as a CUDA graph") == 2


def test_envs_that_do_not_fit_are_said():
    class Huge(Chase):
        def setup(self):
            super().setup()
            self.map = self.zeros(self.num_envs**3)

    with pytest.raises(InputError, match="do not fit in the memory of cuda"):
        train(Huge, device="cuda", envs=4096)
