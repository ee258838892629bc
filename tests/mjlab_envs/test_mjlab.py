"""The real mjlab, on a CPU. It pins another MuJoCo, so it needs an environment of its own."""

import mjlab.tasks  # noqa: F401
import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg

import flame_rl
from device_runs import episodes_of

pytestmark = pytest.mark.timeout(900)
LIMIT = 5


class Recording(ManagerBasedRlEnv):
    """It keeps what the critic would have seen just before each reset."""

    finals = []

    def _reset_idx(self, env_ids=None):
        if self.episode_length_buf.any():
            self.finals.extend(self.obs_buf["critic"][env_ids].tolist())
        super()._reset_idx(env_ids)


def make(num_envs):
    config = load_env_cfg("Mjlab-Cartpole-Swingup")
    config.scene.num_envs = num_envs
    config.episode_length_s = (LIMIT - 0.5) * config.sim.mujoco.timestep * config.decimation
    return Recording(config, device="cpu")


def behind_rsl_rl(num_envs):
    return RslRlVecEnvWrapper(make(num_envs))


def test_episodes_end_at_its_limit_with_their_real_final_observations():
    Recording.finals.clear()
    pieces, run = episodes_of(make, stagger_episodes=False)
    ended = [piece for piece in pieces if piece.done]
    assert {(x.start + len(x), x.terminated, x.truncated) for x in ended} == {(LIMIT, False, True)}
    finals = [piece.observations["critic"][-1].tolist() for piece in ended]
    assert sorted(finals) == sorted(Recording.finals)
    for piece in ended:  # The pole has not jumped, as it would in a reset.
        assert abs(np.diff(piece.observations["critic"][-2:, :3], axis=0)).max() < 0.5
    assert run.settings.critic_keys == ("critic",)
    assert flame_rl.evaluate(run.policy, make, 4, engine="device").lengths.tolist() == [LIMIT] * 4


def test_behind_its_wrapper_for_rsl_rl_a_time_out_is_cut_a_step_early():
    pieces, run = episodes_of(behind_rsl_rl, stagger_episodes=False)
    assert {x.start + len(x) for x in pieces if x.done} == {LIMIT - 1}
    assert run.metrics[-1]["length_mean"] == LIMIT


def test_by_default_its_first_episodes_are_staggered_and_a_seed_repeats():
    (pieces, run), (_, again) = (episodes_of(make, out=out, info_keys=["log"]) for out in "ab")
    assert len({len(piece) for piece in pieces if piece.seed < 2 * 64 * 12}) > 1
    assert run.metrics[-1]["length_mean"] == LIMIT
    assert any(name.startswith("info/log/Episode_Reward") for name in run.metrics[-1])
    for name, values in run.policy._weights.items():
        assert torch.equal(torch.tensor(values), torch.tensor(again.policy._weights[name]))
