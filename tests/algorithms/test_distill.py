"""A student that a stored teacher corrects."""

import shutil

import numpy as np
import pytest
from gymnasium.spaces import Box

import flame_rl
from batched_envs import Chase
from flame_rl import InputError
from flame_rl.connectors import FrameStack, HideKeys, PreviousAction, PreviousReward
from recording import train
from small_runs import outcome
from toy_envs import FewLegal


class Drift(flame_rl.BatchedEnv):
    """The best action is the velocity, which shows only in how the position changes."""

    action_space, max_episode_steps = Box(-2, 2, (1,)), 8

    def setup(self):
        self.position, self.velocity = self.zeros(1), self.zeros(1)

    def reset(self, mask):
        self.position[mask], self.velocity[mask] = (
            self.normal(1)[mask],
            self.uniform(-1, 1, 1)[mask],
        )

    def observe(self):
        return {"position": self.position, "velocity": self.velocity}

    def step(self, actions):
        self.position += self.velocity
        return -abs(actions - self.velocity)[:, 0], False


def test_a_student_with_a_memory_makes_up_for_a_key_that_it_cannot_see():
    data = flame_rl.collect(Drift, lambda obs: obs["velocity"], 50, workers=0)
    how = {"hidden": (32,), "eval_every": 0, "lr": 0.01}
    teacher = train("bc", Drift, data=data, steps_per_iteration=200, minibatch=64, **how).folder
    how |= {"teacher": teacher, "connectors": [HideKeys(["velocity"])], "horizon": 8, "envs": 64}
    blind = train("distill", Drift, iterations=10, **how).policy
    student = train("distill", Drift, iterations=40, memory="gru", memory_size=16, **how).policy
    errors = [-flame_rl.evaluate(x, Drift, 40, workers=0).mean / 8 for x in (student, blind)]
    assert errors[0] < 0.15 < errors[1]
    assert student.act({"position": np.zeros(1)}).shape == (1,)


@pytest.mark.parametrize(
    ("env", "algorithm", "how"),
    [
        (Chase, "ppo", {"memory": "lstm", "connectors": [FrameStack(3), PreviousReward()]}),
        (Chase, "sac", {"warm_up": 0, "minibatch": 8, "intensity": 1}),
        (FewLegal, "dqn", {"warm_up": 0, "minibatch": 8, "intensity": 1}),
    ],
)
def test_the_teacher_acts_as_it_would_have_over_each_whole_episode(env, algorithm, how):
    teacher = train(algorithm, env, hidden=(8,), horizon=8, lr=0.1, **how).policy
    steps = {}

    class Watcher:
        Settings = flame_rl.Settings

        def __init__(self, settings, task):
            self.actor, self.teacher = task.make_actor(), task.make_teacher(teacher)

        def update(self, experience, progress):
            samples = iter(self.teacher.samples(experience).numpy())
            for piece in experience.episodes:
                for t in range(len(piece)):
                    info = {key: piece.get_infos(key)[t] for key in piece._infos}
                    step = piece.get_observations(t), info, piece.rewards[t], next(samples)
                    steps.setdefault(piece.seed, []).append(step)

    train(Watcher, env, envs=3, horizon=5, iterations=4, max_episode_steps=12)
    assert len(steps) > 3
    for episode in steps.values():
        teacher.reset()
        reward = 0.0
        for observation, info, next_reward, sample in episode:
            expected = teacher.act(observation, True, info, reward=reward)
            np.testing.assert_allclose(sample, np.ravel(expected), atol=1e-4)
            reward = next_reward


def test_a_run_resumes_with_its_teachers_memory_and_only_with_that_teacher():
    teacher = {"memory": "gru", "connectors": [PreviousAction()], "horizon": 8, "lr": 0.1}
    train("ppo", Chase, out="teacher", **teacher)
    how = {"teacher": "teacher", "envs": 3, "horizon": 5, "decay_lr": False, "hidden": (8,)}
    train("distill", Chase, out="alone", iterations=4, **how)
    train("distill", Chase, out="run", iterations=2, **how)
    flame_rl.resume("run", iterations=4, workers=0, quiet=True)
    assert outcome("run") == outcome("alone")
    shutil.rmtree("teacher")
    train("ppo", Chase, out="teacher", seed=1, **teacher)
    with pytest.raises(InputError, match="The teacher has changed"):
        flame_rl.resume("run", iterations=5, workers=0, quiet=True)


def test_a_teacher_that_is_missing_or_of_another_env_is_refused():
    with pytest.raises(InputError, match="teacher must be a run folder"):
        train("distill", Chase)
    with pytest.raises(InputError, match="The teacher is for another env"):
        train("distill", Drift, teacher=train("ppo", Chase, horizon=2).policy)
