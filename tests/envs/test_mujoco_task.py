"""A MujocoTask: its physics beside plain MuJoCo, its recovery, and its mistakes."""

import pickle
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import flame_rl
from flame_rl import ContractError, InputError
from flame_rl.envs.env_batch import EnvBatch
from flame_rl.envs.spec import EnvSpec
from flame_rl.storage.run_folder import read_config
from robots import FILES, Hop, push_harder, write_model
from small_runs import collect_episode, outcome, resume, train


@pytest.fixture(autouse=True)
def model(in_own_folder):
    return write_model()


def started(kind, size=3, **params):
    batch = EnvBatch(kind(**params), size, 0)
    batch.reset(np.ones(size, bool))
    return batch


def variant(**members):
    return type("Task", (Hop,), members)


def test_its_steps_are_those_of_a_plain_loop_and_hooks_read_the_end_of_each(model):
    batch, rng = started(Hop, push=0.0), np.random.default_rng(0)
    task, twins = batch.env, []
    for row in range(3):
        own = mujoco.MjModel.from_xml_path(model)
        own.geom_friction[:], own.body_mass[:] = task.friction[row], task.mass[row]
        mujoco.mj_setConst(own, data := mujoco.MjData(own))
        mujoco.mj_resetDataKeyframe(own, data, 0)
        data.qpos[:] = task.data.qpos[row]
        mujoco.mj_forward(own, data)
        twins.append((own, data))
    touched = 0
    for _ in range(40):
        seen = batch.step(actions := rng.uniform(-1, 1, (3, 1))).observations
        for row, (own, data) in enumerate(twins):
            data.ctrl[:] = 1 + 3 * (actions[row] * np.cos(data.site("head").xpos[0]))
            mujoco.mj_step(own, data, 3)
            mujoco.mj_forward(own, data)
            mujoco.mj_rnePostConstraint(own, data)
            mujoco.mj_subtreeVel(own, data)
            for field in ("qpos", "qvel", "site_xpos", "qacc", "cfrc_ext", "subtree_linvel"):
                np.testing.assert_array_equal(getattr(task.data, field)[row], getattr(data, field))
            np.testing.assert_array_equal(
                task.data.sensor("imu").data[row], data.sensor("imu").data
            )
            force = data.body("leg").cfrc_ext[3:]
            np.testing.assert_allclose(seen["privileged"][row], force, rtol=1e-5, atol=1e-6)
            touched += force[2] > 0
    assert touched > 10


def test_only_the_stages_that_are_read_are_computed():
    def stage(observe):
        members = {"setup": lambda self: None, "reset": lambda self, mask: None}
        return started(variant(observe=observe, **members)).env._simulation()._stage

    assert stage(lambda self: self.data.qpos) == 0
    assert stage(lambda self: self.data.body("leg").xquat) == mujoco.mjtStage.mjSTAGE_POS
    assert stage(lambda self: self.data.sensor("knee_speed").data) == mujoco.mjtStage.mjSTAGE_VEL
    assert stage(lambda self: self.data.sensordata) == mujoco.mjtStage.mjSTAGE_ACC


def test_a_read_in_reset_follows_each_write():
    heights = []

    def reset(self, mask):
        for height in (1.0, 2.0):
            self.data.qpos[mask, 2] = height
            heights.append(self.data.site("head").xpos[0, 2])

    started(variant(reset=reset))
    assert heights[-2:] == pytest.approx([1.1, 2.1])


def test_a_push_changes_the_velocity_of_the_chosen_envs():
    task = started(Hop).env
    task.push(np.array([True, False, True]), np.full((3, 3), 2.0), "trunk")
    assert task.data.qvel[:, :4].tolist() == [[2, 2, 2, 0], [0, 0, 0, 0], [2, 2, 2, 0]]


HOW = {"envs": 6, "groups": 3, "iterations": 5, "eval_every": 2, "eval_episodes": 3}
HOW |= {"callbacks": [push_harder], "critic_keys": ["privileged"]}


def test_the_weights_are_the_same_on_any_executors_after_a_kill_and_after_a_resume(model):
    how = HOW | {"decay_lr": False, "env_kwargs": {"model": model, "armed": str(Path.cwd() / "a")}}
    alone = outcome(train(Hop, out="alone", **how).folder)
    assert outcome(train(Hop, out="one", workers=1, **how).folder) == alone

    def arm(run, metrics, episodes):
        if metrics["iteration"] == 3:
            Path("a").touch()

    train(Hop, out="three", workers=3, **how | {"callbacks": [push_harder, arm]})
    assert not Path("a").exists()
    assert outcome("three") == alone
    train(Hop, **how | {"iterations": 2})
    resume(iterations=5)
    assert outcome("run") == alone


def test_the_check_finds_nothing_amiss():
    report = flame_rl.check(Hop)
    assert (report.breaches, report.warnings) == ([], [])


def test_the_model_travels_with_its_assets():
    pickled = pickle.dumps(EnvSpec(Hop))
    shutil.rmtree("robot")
    assert EnvBatch(pickle.loads(pickled).build(), 2, 0).env.model.nmesh == 1


def test_text_finds_its_includes_and_assets_beside_the_class():
    kind = variant(xml=FILES["hopper.xml"], _class_folder=str(Path("robot").absolute()))
    assert started(kind).env.model.nmesh == 1


@pytest.mark.parametrize("name", FILES)
def test_each_file_of_the_model_is_part_of_the_task(name):
    def fingerprint(out):
        return read_config(train(Hop, iterations=1, out=out).folder)["contents"]["env_files"]

    before = fingerprint("before")
    Path("robot", name).write_text(FILES[name] + "\n")
    assert fingerprint("after") != before


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("hopper.xml", "</asset>", "</assets>", r"hopper.xml, line 4: mismatched tag"),
        ("hopper.xml", "timestep=", "timstep=", r"hopper.xml, line 3, <option>.*'timstep'"),
        ("parts/body.xml", "damping=", "dampng=", r"body.xml, line 7, <joint>.*'dampng'"),
        ("parts/body.xml", 'size="0.04"', 'size="-1"', r"body.xml, line 8, <geom>.*positive"),
        ("parts/body.xml", "<freejoint/>", "<freejoint>", r"body.xml, line 10: mismatched tag"),
        ("hopper.xml", "rock.obj", "rok.obj", r"line 4, <mesh>.*rok.obj.*Did you mean 'rock.obj'"),
        ("hopper.xml", "body.xml", "bdy.xml", r"line 7, <include>.*Did you mean 'body.xml'"),
        ("hopper.xml", 'site="head"', 'site="hed"', r"line 10.*Did you mean 'head'"),
        ("hopper.xml", 'joint="knee" ctrl', 'joint="kne" ctrl', r"line 9.*Did you mean 'knee'"),
    ],
)
def test_a_fault_in_the_xml_is_given_with_its_file_and_line(file, old, new, words):
    Path("robot", file).write_text(FILES[file].replace(old, new))
    with pytest.raises(InputError, match=words):
        train(Hop)


def change_model_late(self):
    Hop.setup(self)
    self.model.opt.timestep = 0.001


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"xml": "robot/hoper.xml", "_class_folder": "."}, "no model.*Did you mean 'hopper.xml'"),
        ({"keyframe": "lo"}, "no keyframe 'lo'. Did you mean 'low'"),
        ({"contacts": ["fot"]}, "no geom or body 'fot'. Did you mean 'foot'"),
        ({"contacts": []}, "contacts does not name 'foot'"),
        ({"substeps": 0}, "substeps is 0"),
        (
            {"observe": lambda self: self.data.sensor("imo").data},
            "sensor 'imo'. Did you mean 'imu'",
        ),
        ({"observe": lambda self: self.data.site("hed").xpos}, "site 'hed'. Did you mean 'head'"),
        ({"observe": lambda self: self.data.site("head").pos}, "no 'pos'. Did you mean 'xpos'"),
        ({"observe": lambda self: self.data.qpose}, "no field 'qpose'. Did you mean 'qpos'"),
        ({"observe": lambda self: self.data.body_mass}, r"self.expand\('body_mass'\)"),
        ({"setup": lambda self: self.expand("geom_frictoin")}, "did you mean 'geom_friction'"),
        ({"reset": lambda self, mask: self.expand("dof_damping")}, "in setup, and keep its array"),
        ({"reset": lambda self, mask: setattr(self.data, "xpos", 0)}, "follows from the state"),
        ({"reset": lambda self, mask: self.model.body_mass.fill(9)}, "which no env would see"),
        ({"reset": lambda self, mask: setattr(self, "mass", +self.mass)}, "self.mass.*in place"),
        ({"reset": lambda self, mask: self.push(mask, self.zeros(2))}, r"velocity \[num_envs, 3"),
        ({"camera": "side"}, "no camera 'side'"),
        ({"action_space": Box(-1, 1, (2,)), "control": flame_rl.MujocoTask.control}, "1 actuators"),
        ({"setup": change_model_late}, "which no env would see"),
        ({"control": lambda self, actions: self.data.ctrl.fill(np.nan)}, "control wrote NaN"),
        ({"reward": flame_rl.MujocoTask.reward}, "has no method reward"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_names(members, words):
    with pytest.raises(flame_rl.FlameError, match=words):
        train(variant(**members))


class Unstable(Hop):
    params = Hop.params | {"chance": 0.01}

    def control(self, actions):
        super().control(actions)
        self.data.qvel[self.uniform(0, 1) < self.params["chance"], -1] = 1e12


@pytest.mark.parametrize(
    "how", [{}, {"wrappers": ["OrderEnforcing"]}, {"collect": collect_episode}, {"horizon": 0}]
)
def test_a_blow_up_cuts_its_episode_and_is_counted(how, capfd):
    seen = []
    keep = [lambda run, metrics, episodes: seen.extend(episodes)]
    run = train(Unstable, **{"envs": 8, "iterations": 3, "horizon": 16, "callbacks": keep} | how)
    assert 0 < run.metrics[-1]["env_failures"] < 20
    assert all(abs(episode.observations["policy"]).max() < 100 for episode in seen)
    assert not Path("MUJOCO_LOG.TXT").exists()
    assert "unstable" not in capfd.readouterr().err


def test_a_blown_up_episode_has_no_return():
    result = flame_rl.evaluate(None, Unstable, 12, env_kwargs={"chance": 0.1}, workers=0)
    assert 0 < np.isnan(result.returns).sum() < 12
    assert (result.lengths[np.isnan(result.returns)] < 11).all()


def test_frequent_blow_ups_stop_the_run():
    with pytest.raises(ContractError, match=r"has blown up in.*timestep"):
        train(Unstable, env_kwargs={"chance": 0.2}, iterations=10)


def test_the_check_refuses_frequent_blow_ups():
    (breach,) = flame_rl.check(Unstable, env_kwargs={"chance": 1.0}).breaches
    assert "blew up" in breach


class Ball(flame_rl.MujocoTask):
    xml = """<mujoco><worldbody><geom type="plane" size="0 0 1"/>
      <body pos="0 0 0.3"><freejoint/><geom size="0.05" mass="1"/></body>
    </worldbody></mujoco>"""
    action_space, substeps = Discrete(2), 500

    def control(self, actions):
        pass

    def observe(self):
        return self.data.qpos

    def reward(self):
        return self.zeros()


def test_a_change_to_the_model_in_setup_acts_as_one_in_the_xml():
    def setup(self):
        self.model.geom_size[1, 0], self.model.body_mass[1] = 0.2, 30

    def height(**members):
        batch = started(type("Task", (Ball,), members))
        return batch.step(np.zeros(3, int)).observations[0, 2]

    edited = Ball.xml.replace('size="0.05" mass="1"', 'size="0.2" mass="30"')
    assert height(setup=setup) == pytest.approx(height(xml=edited), abs=1e-4)


def test_a_change_that_mujoco_cannot_follow_has_a_remedy():
    def setup(self):
        self.expand("body_ipos")[:, 1, 0] = 0.01

    with pytest.raises(ContractError, match='simple="false"'):
        started(type("Task", (Ball,), {"setup": setup})).step(np.zeros(3, int))


@pytest.mark.parametrize(("bound", "control"), [(1, 2.5), (2, 0.5)])
def test_only_actions_from_minus_one_to_one_span_the_control_range(bound, control):
    members = {"action_space": Box(-bound, bound, (1,)), "control": flame_rl.MujocoTask.control}
    batch = started(variant(**members))
    batch.step(np.full((3, 1), 0.5))
    assert batch.env.data.ctrl[0, 0] == control


@pytest.mark.parametrize(
    ("old", "new"),
    [('mass="0.5"', 'mass="9"'), ("<geom name=", '<body><site name="toe"/></body><geom name=')],
)
def test_a_resume_after_an_edit_of_the_model_plays_the_new_one(old, new):
    class Weigh(Hop):
        def reward(self):
            return {"leg": self.mass[:, 2], "bodies": self.zeros() + self.mass.shape[1]}

    def seen(run):
        return run.metrics[-1]["reward/leg"], run.metrics[-1]["reward/bodies"]

    before = seen(train(Weigh, iterations=1))
    Path("robot/parts/body.xml").write_text(FILES["parts/body.xml"].replace(old, new))
    after = seen(train(Weigh, iterations=2, resume=True))
    assert after == seen(train(Weigh, iterations=1, out="new")) != before
