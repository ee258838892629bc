"""Gymnasium's MuJoCo tasks keep their engine with a user's own model, arguments and info keys."""

from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest

import flame_rl
from flame_rl.envs.engines import open_engine
from flame_rl.envs.engines.mujoco import MujocoEngine
from flame_rl.envs.spec import EnvSpec
from small_runs import resume, train

ASSETS = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
COMMON = {"forward_reward_weight": 2.5, "ctrl_cost_weight": 0.3, "reset_noise_scale": 0.05}
COMMON |= {"frame_skip": 3, "exclude_current_positions_from_observation": False}
ARGUMENTS = {
    "HalfCheetah-v5": {"max_episode_steps": 25},
    "Swimmer-v5": {},
    "Hopper-v5": {"healthy_z_range": [1.0, 2.0], "healthy_state_range": (-3, 3)},
    "Walker2d-v5": {"terminate_when_unhealthy": False, "healthy_angle_range": (-0.2, 0.3)},
    "Ant-v5": {"main_body": "aux_1", "contact_force_range": (-2, 3), "healthy_reward": 2}
    | {"include_cfrc_ext_in_observation": False},
    "Humanoid-v5": {"contact_cost_range": (0.01, 0.2), "include_cvel_in_observation": False},
}
EDITS = {
    "heavier": ('settotalmass="14"', 'settotalmass="20"'),
    "a geom of higher priority": ('name="floor"', 'name="floor" priority="1" friction=".9 .1 .1"'),
    "an excluded pair": (
        "<actuator>",
        '<contact><exclude body1="world" body2="torso"/></contact><actuator>',
    ),
    "a sensor on a camera": (
        "<actuator>",
        '<sensor><framepos objtype="camera" objname="track"/></sensor><actuator>',
    ),
}


def edited(old, new):
    text = (ASSETS / "half_cheetah.xml").read_text()
    assert old in text
    Path("cheetah.xml").write_text(text.replace(old, new))
    return {"xml_file": "./cheetah.xml"}


def assert_as_the_real_env(env, **settings):
    assert isinstance(open_engine(EnvSpec(env, **settings), 1, 0), MujocoEngine)
    how = {"episodes": 3, "seed": 1, "workers": 0, "max_episode_steps": 400} | settings
    ours, real = (flame_rl.collect(env, engine=x, **how) for x in ("auto", "gymnasium"))
    np.testing.assert_array_equal(ours.table["observations"], real.table["observations"])
    np.testing.assert_allclose(ours.table["rewards"], real.table["rewards"], atol=1e-5)
    np.testing.assert_equal((ours.terminated, ours.truncated), (real.terminated, real.truncated))
    assert ours.table["infos"].keys() == real.table["infos"].keys()
    for key, values in real.table["infos"].items():
        np.testing.assert_allclose(ours.table["infos"][key], values, atol=1e-5)
    return ours


@pytest.mark.parametrize("env", ARGUMENTS)
def test_every_kind_of_argument_and_every_info_key_is_reproduced(env):
    real = gymnasium.make(env)
    real.reset()
    keys = tuple(real.step(real.action_space.sample())[4])
    episodes = assert_as_the_real_env(env, env_kwargs=COMMON | ARGUMENTS[env], info_keys=keys)
    assert {*episodes.table["infos"]} == {*keys}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_model_is_reproduced(edit):
    assert_as_the_real_env("HalfCheetah-v5", env_kwargs=edited(*edit))


def test_a_file_that_is_edited_again_is_read_again():
    for mass in (20, 5):
        assert_as_the_real_env("HalfCheetah-v5", env_kwargs=edited('mass="14"', f'mass="{mass}"'))


def test_an_env_that_differs_takes_its_own_step_and_the_run_says_why(monkeypatch):
    kind = type(gymnasium.make("HalfCheetah-v5").unwrapped)
    monkeypatch.setattr(kind, "control_cost", lambda self, action: 7.0)
    report = flame_rl.check("HalfCheetah-v5", env_kwargs={"ctrl_cost_weight": 0.123})
    assert report.path.startswith("its own step")
    assert "not the batched engine's: its reward differs at step 1" in str(report)


def test_a_model_with_other_geoms_is_stepped_as_it_is():
    box = '<geom type="box" pos="8 0 0" size="1 1 .1" conaffinity="1"/></worldbody>'
    models = [
        open_engine(EnvSpec("HalfCheetah-v5", edited(*edit)), 1, 0).batch.env.model
        for edit in (("</worldbody>", box), EDITS["heavier"])
    ]
    assert not models[0].npair
    assert bool(models[1].npair) == mujoco.__version__.startswith("4.2.")


def test_a_variant_that_format_2_stored_keeps_its_own_step():
    how = {"env_kwargs": {"ctrl_cost_weight": 0.3}, "decay_lr": False}
    train("Hopper-v5", iterations=1, **how)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("format = 4", "format = 2"))
    assert resume(iterations=2).settings.engine == "gymnasium"
