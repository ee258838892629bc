"""One image encoder for actor and critic, standardized pixels, and acting on a device."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.torch_networks import ImageEncoder, TorchNetwork
from small_runs import outcome, resume, tensors, train
from toy_envs import ImageCue

REPLAY = {"warm_up": 0, "intensity": 8, "minibatch": 32, "n_step": 2, "lr": 2e-3, "hidden": (8,)}


def convolutions(folder):
    """How many first layers of a CNN its last checkpoint has, apart from the best policy's."""
    stored = tensors(folder, max(Path(folder).glob("checkpoints/0*")).relative_to(folder))
    shapes = [shape for name, (_, shape, _) in stored.items() if not name.startswith("standing")]
    return sum(len(shape) == 4 and shape[1] == 3 for shape in shapes)


def test_a_new_run_has_one_encoder_and_an_old_one_keeps_two():
    train(ImageCue, iterations=1, out="new")
    train(ImageCue, iterations=1, out="old", images="by_shape", share_encoder=False)
    train(ImageCue, iterations=1, out="from old", init="old")
    train(ImageCue, iterations=1, out="apart", share_encoder=False)
    train(ImageCue, iterations=1, out="from apart", init="apart")
    counts = map(convolutions, ["new", "old", "from old", "apart", "from apart"])
    assert list(counts) == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_shared_encoder_learns_and_resumes_exactly(algorithm):
    how = {"envs": 16, "horizon": 4, "iterations": 8, "workers": 0, "quiet": True}
    own = {"minibatch": 32, "lr": 1e-3, "standardize_pixels": True, "overlap": True}
    how |= own if algorithm == "ppo" else REPLAY
    run = flame_rl.train(algorithm, ImageCue, out="run", checkpoint_every=6, **how)
    assert run.settings.share_encoder
    assert flame_rl.evaluate(run.policy, ImageCue, 50, workers=0).mean >= 0.9
    expected = outcome("run")
    Path("run/checkpoints/00000008.safetensors").unlink()
    Path("run/policy.safetensors").unlink()  # Or a resume that did nothing would pass.
    resume()
    assert outcome("run") == expected


def test_pixel_statistics_are_those_of_all_that_was_seen():
    encoder = ImageEncoder(spaces.Box(0, 255, (12, 12, 3), np.uint8), standardizes=True)
    images = torch.from_numpy(np.random.default_rng(0).integers(256, size=(90, 12, 12, 3)))
    for part in images.to(torch.uint8).split([10, 50, 30]):
        encoder.update_statistics(part)
    torch.testing.assert_close(encoder.mean, images.float().mean(0))
    torch.testing.assert_close(encoder.variance, images.float().var(0, correction=0))


def test_executors_act_on_the_device_with_one_pass_for_a_group(monkeypatch):
    """ "cpu:0" takes the path that "cuda" does."""
    sizes, call = [], TorchNetwork.__call__
    monkeypatch.setattr(TorchNetwork, "__call__", lambda s, x: sizes.append(len(x)) or call(s, x))
    run = train("CartPole-v1", act_device="cpu:0", iterations=1)
    assert sizes == [2] * 16
    there, here = (BatchedPolicy(run.policy._spec, device) for device in ("cpu:0", "cpu"))
    for policy in (there, here):
        policy.load(run.policy._weights)
    inputs = np.float32([[1, 2, 3, 4]])
    np.testing.assert_allclose(there._body(inputs), here._body(inputs), atol=1e-6)
    assert len(resume(act_device="cpu", iterations=2).metrics) == 2


def test_a_device_that_executors_lack_is_named():
    with pytest.raises(flame_rl.FlameError, match="Cannot use act_device 'cuda:99'"):
        train("CartPole-v1", act_device="cuda:99")
