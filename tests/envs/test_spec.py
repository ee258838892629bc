import subprocess
import sys

import gymnasium
import pytest

import flame_rl
from flame_rl.errors import InputError
from recording import train
from toy_envs import Counter

SCRIPT = """
import os
import gymnasium
from gymnasium.envs.registration import WrapperSpec
import flame_rl
from flame_sdk import Runner

DRIVER = os.getpid()

class Pays(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay):
        assert os.getpid() != DRIVER
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, False, False, {}

class Times(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor

times = (WrapperSpec("Times", "__main__:Times", {"factor": 10}),)
gymnasium.register("ByClass-v0", Pays, max_episode_steps=3, kwargs={"pay": 2})
gymnasium.register(
    "my/ByName-v1", "__main__:Pays", max_episode_steps=4, kwargs={"pay": 1},
    additional_wrappers=times,
)
with Runner("envs", workers=1) as runner:
    for env, kwargs in [
        ("ByClass-v0", {}), ("my/ByName-v1", {}), ("my/ByName", {"pay": 5}),
        ("mazes:Short-v0", {}), ("mazes:build", {"steps": 6}),
    ]:
        print(flame_rl.evaluate(None, env, 1, runner=runner, env_kwargs=kwargs).mean)
"""

MODULE = """
import gymnasium

def build(steps):
    return gymnasium.make("CartPole-v1", max_episode_steps=steps)

gymnasium.register("Short-v0", "mazes:build", kwargs={"steps": 5})
"""


def test_envs_that_a_script_or_module_registers_work_on_executors(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    (tmp_path / "mazes.py").write_text(MODULE)
    done = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["6.0", "40.0", "200.0", "5.0", "6.0"], done.stderr


@pytest.mark.parametrize("env", [Counter, "toy_envs:Counter", lambda length: Counter(length)])
def test_env_kwargs_reach_a_class_a_path_or_a_function(env):
    run = train("reinforce", env, env_kwargs={"length": 5}, episodes_per_iteration=2)
    assert run.metrics[0]["length_mean"] == 5


def test_no_two_envs_share_a_mutable_argument():
    def popping(lengths):
        return Counter(lengths.pop())

    result = flame_rl.evaluate(None, popping, 16, workers=0, env_kwargs={"lengths": [9, 2]})
    assert set(result.lengths) == {2}


def test_a_live_env_is_refused_with_advice():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    with pytest.raises(InputError, match=r"would lose changes .* Pass a factory"):
        train("ppo", env)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("toy_envs:Countr", {}, "Did you mean 'Counter'"),
        ("no_such_module:Maze-v0", {}, "no module 'no_such_module'"),
        ("toy_envs.py:Counter", {}, "not a module's name"),
        ("toy_envs:Faulty", {}, "'spoil'.*env_kwargs"),
        (Counter, {"lenght": 3}, "'lenght'.*env_kwargs"),
        ("Pendulum-v1", {"gravity": 3}, "'gravity'.*env_kwargs"),
        (lambda: None, {}, "gave None, which has no reset"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "gave a vector env"),
    ],
)
def test_an_env_that_cannot_be_built_is_explained(env, kwargs, message):
    with pytest.raises(InputError, match=message):
        flame_rl.evaluate(None, env, workers=0, env_kwargs=kwargs)
