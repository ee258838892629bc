"""MujocoTasks on MuJoCo Warp, on a CPU. The first run compiles its kernels for a few minutes."""

import functools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from device_runs import arguments, capture_on_cpu, count_host_reads, episodes_of, train
from drivers import Driver
from flame_rl.errors import ContractError, InputError
from flame_rl.storage import checkpoints
from robots import Hop, push_harder, write_model
from small_runs import outcome, resume, signal_after

pytestmark = pytest.mark.timeout(900)
WALK = Path(__file__).parents[2] / "examples/quadruped/walk.py"


@pytest.fixture(autouse=True)
def model(in_own_folder):
    return Path(write_model())


def test_a_run_repeats_and_resumes_after_sigkill():
    train(Hop, callbacks=[push_harder], out="whole")
    killed = arguments(Hop, callbacks=[push_harder, signal_after(4)], checkpoint_every=1)
    with Driver(functools.partial(flame_rl.train, **killed)) as driver:
        assert driver.wait().status == -9
    resume(callbacks=[push_harder])
    assert outcome("run") == outcome("whole")


def test_the_host_reads_nothing_and_graphs_replay_around_the_physics(monkeypatch):
    with monkeypatch.context() as patch:
        reads = count_host_reads(patch)
        train(Hop, callbacks=[push_harder], out="eager")
    assert reads == [[]] * 40
    segments = capture_on_cpu(monkeypatch)
    train(Hop, callbacks=[push_harder])
    assert segments.replayed
    assert outcome("run") == outcome("eager")


class Scripted(Hop):
    """Each env has a mass and a friction of its own, and nothing is drawn."""

    max_episode_steps = 6

    def reset(self, mask):
        own = self.xp.arange(self.num_envs) / self.num_envs
        self.friction[mask, -1, 0], self.mass[mask, 1] = 0.2 + own[mask], 0.5 + 3 * own[mask]
        self.data.qpos[mask, 2] = 0.155 + 0.01 * own[mask]
        self.data.qvel[mask, 0] = own[mask]

    def control(self, actions):
        self.data.ctrl[:] = 0.1 * self.xp.cos(40 * self.data.time[:, None])

    def observe(self):
        data = self.data
        derived = data.body("leg").xmat, data.subtree_linvel[:, 1], data.body("leg").cvel
        return super().observe() | {"more": self.xp.hstack(derived), "mass": self.mass[:, 1:2]}

    def terminated(self):
        return self.data.qpos[:, 0] > 0.04


def test_it_gives_mujocos_own_steps_to_rounding():
    found = []
    for how in ({}, {"engine": "auto", "groups": 1, "workers": 0, "out": "host"}):
        pieces, _ = episodes_of(Scripted, iterations=1, horizon=9, stagger_episodes=False, **how)
        found.append(sorted(pieces, key=lambda x: (x.observations["mass"][0, 0], not x.done)))
    for ours, theirs in zip(*found, strict=True):
        assert (ours.terminated, ours.truncated) == (theirs.terminated, theirs.truncated)
        np.testing.assert_allclose(ours.rewards, theirs.rewards, atol=1e-4)
        for key, values in ours.observations.items():
            np.testing.assert_allclose(values, theirs.observations[key], rtol=2e-3, atol=2e-3)
    assert {(x.terminated, x.truncated) for x in found[0]} >= {(True, False), (False, True)}


def test_a_full_contact_buffer_grows_and_no_contact_is_lost(model):
    feet = "".join(f'<geom size="0.01" pos="{i / 50} {i % 2 / 9} -0.15"/>' for i in range(30))
    body = model.parent / "parts/body.xml"
    body.write_text(body.read_text().replace("<site", f"{feet}<site"))

    class Stands(Hop):
        def reset(self, mask):
            self.data.qpos[mask, 2] = 0.158

        def control(self, actions):
            pass

        def observe(self):
            return self.xp.hstack([self.data.qpos[:, :3], self.data.qvel[:, :3]])

    how = {"iterations": 1, "stagger_episodes": False}
    ours = episodes_of(Stands, **how)[0][0]
    theirs = episodes_of(Stands, **how, engine="auto", workers=0, out="host")[0][0]
    np.testing.assert_allclose(ours.observations, theirs.observations, atol=2e-3)
    stored = checkpoints.latest(Path("run"))["standing"]["cursors"][0]
    assert stored["envs"]["physics"]["sizes"]["njmax"] >= 4 * 30


def test_a_simulation_that_blows_up_is_cut_before_that_step():
    class Explodes(Hop):
        def control(self, actions):
            is_due = (self.data.time > 0.04) & (self.xp.arange(self.num_envs) == 0)
            self.data.qvel[is_due] = 1e9

    pieces, run = episodes_of(Explodes, stagger_episodes=False)
    assert run.metrics[-1]["env_failures"] == 10
    assert sum(map(len, pieces)) == run.metrics[-1]["env_steps"] == 240 - 10
    assert max(abs(x.observations["policy"]).max() for x in pieces) < 1e3


class MovesFloor(Hop):
    def setup(self):
        super().setup()
        self.places = self.expand("geom_pos")

    def reset(self, mask):
        self.places[mask, 0, 2] = -0.1


class ReadsInverse(Hop):
    def reward(self):
        return self.data.qfrc_inverse[:, 0]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("Humanoid-v5", "cannot simulate this model: .*PGS"),
        (MovesFloor, "does not move a static geom when geom_pos changes.*mocap"),
        (ReadsInverse, "no data.qfrc_inverse"),
    ],
)
def test_what_warp_lacks_is_refused_by_name(env, words):
    with pytest.raises((InputError, ContractError), match=words):
        train(env)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco_warp", None)
    with pytest.raises(InputError, match=r'pip install "flame-rl\[warp\]"'):
        train(Hop)


@pytest.mark.slow
def test_the_examples_quadruped_runs_unchanged(monkeypatch):
    reads, walk = count_host_reads(monkeypatch), runpy.run_path(WALK)["Walk"]
    walk.xml = WALK.with_name("quadruped.xml")
    run = train(walk, symmetry=True, critic_keys=["privileged"], iterations=2, eval_every=2)
    assert reads == [[]] * 16
    assert run.metrics[-1]["reward/track"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5"])
def test_a_stock_task_steps_as_gymnasiums_does(name):
    how = {"env_kwargs": {"reset_noise_scale": 0.0}, "stagger_episodes": False, "iterations": 1}
    piece, env = (
        episodes_of(name, **how)[0][0],
        flame_rl.make_env(name, env_kwargs=how["env_kwargs"]),
    )
    env.reset(seed=0)
    for time, action in enumerate(piece.actions[:3]):
        observation, reward, *_ = env.step(action)
        np.testing.assert_allclose(piece.observations[time + 1], observation, rtol=0.02, atol=0.02)
        assert piece.rewards[time] == pytest.approx(reward, abs=0.02)
