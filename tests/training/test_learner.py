"""What a user's own algorithm gets from the trainer, and is held to."""

import collections
import dataclasses
import queue
import random

import numpy as np
import pytest
import torch

import flame_rl
from faulty_envs import Match
from flame_rl.errors import ContractError, InputError
from small_runs import checkpoints, outcome, resume


class Scheduled:
    """Has each kind of state that a checkpoint takes by itself."""

    Settings = flame_rl.Settings

    def __init__(self, settings, task):
        self.actor = task.make_actor()
        self.rng = np.random.default_rng(0)
        self.epsilon, self.memory, self.total = 1.0, {"rewards": []}, np.zeros(2)
        self.temperature = torch.ones((), requires_grad=True)
        self.trained = [*self.actor.parameters(), self.temperature]
        self.visits, self.activation = collections.defaultdict(int), torch.nn.Tanh

    def update(self, experience, progress):
        self.epsilon *= 0.5
        self.visits[self.epsilon] += 1
        self.memory["rewards"].append(experience.episodes[0].rewards.sum())
        self.total += self.rng.random(2) + np.random.rand() + torch.rand(()).item()
        log_probs, _ = self.actor(experience.inputs, experience.samples)
        gradients = torch.autograd.grad(log_probs.mean() * self.temperature, self.trained)
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.data += self.epsilon * gradient
        remembered = {"total": self.total, "rewards": sum(self.memory["rewards"])}
        return remembered | {"epsilon": self.epsilon, "temperature": self.temperature.item()}


def train(algorithm, **changes):
    tiny = {"envs": 2, "horizon": 8, "hidden": (4,), "iterations": 4, "out": "run", "workers": 0}
    return flame_rl.train(algorithm, Match, **tiny | changes)


def test_numbers_arrays_tensors_and_generators_go_on_after_a_resume(caplog):
    train(Scheduled, out="alone")
    train(Scheduled, iterations=2)
    resume(algorithm=Scheduled, iterations=4)
    assert outcome("run") == outcome("alone")
    assert caplog.text == ""


def test_the_callers_generators_are_left_alone():
    before = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert [row["epsilon"] for row in train(Scheduled, iterations=2).metrics] == [0.5, 0.25]
    assert (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


@dataclasses.dataclass
class Tally:
    total: object = 0


class Remembering(Scheduled):
    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.recent, self.seen, self.tally = collections.deque(maxlen=2), set(), Tally()
        self.tally.space, self.tally.add = task.action_space, lambda x, y: x + y
        self.keys = "object", "goal"
        self.generators = random.Random(0), np.random.RandomState(0), torch.Generator()

    def update(self, experience, progress):
        python, numpy, generator = self.generators
        draw = python.random() + numpy.rand() + torch.rand(1, generator=generator).item()
        self.recent.append(draw)
        self.seen.add(draw)
        self.later = getattr(self, "later", None) or collections.deque([Tally()])
        self.later[0].total += draw
        self.tally.total = self.tally.add(self.tally.total, draw)
        return {
            "recent": sum(self.recent),
            "seen": len(self.seen),
            "total": self.tally.total + self.later[0].total,
        }


def test_plain_objects_containers_and_generators_resume_as_they_were(caplog):
    alone = train(Remembering, iterations=4, out="alone")
    train(Remembering, iterations=2)
    resumed = resume(algorithm=Remembering, iterations=4)
    for name in ("recent", "seen", "total"):
        assert [row[name] for row in resumed.metrics] == [row[name] for row in alone.metrics]
    assert "leave out" not in caplog.text


def test_state_that_cannot_be_checkpointed_is_named_once(caplog):
    class Queued(Scheduled):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            self.queue, self.owner = queue.Queue(), Tally(self)

    train(Queued, checkpoint_every=1)
    assert caplog.text.count("leave out the algorithm's queue, a Queue") == 1
    assert caplog.text.count("leave out the algorithm's owner, a Tally") == 1
    with pytest.raises(InputError, match=r"resume\(folder, algorithm=\.\.\.\)"):
        resume(iterations=5)


def test_weights_that_an_update_made_nan_are_never_stored():
    class Diverging(Scheduled):
        def update(self, experience, progress):
            self.epsilon = np.nan if progress == 0.5 else self.epsilon
            return super().update(experience, progress)

    with pytest.raises(ContractError, match="iteration 3 made weights NaN"):
        train(Diverging, checkpoint_every=1)
    assert checkpoints()[-1] == 2
    assert flame_rl.load_policy("run").act([1, 0, 0]) in (0, 1)


def test_a_setting_named_as_an_argument_of_train_is_refused():
    class Clashing(Scheduled):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Settings(flame_rl.Settings):
            steps: int = 5

    with pytest.raises(InputError, match="setting named steps, which is an argument of train"):
        train(Clashing)


class Filter(flame_rl.connectors.LearnerConnector):
    def __call__(self, episodes):
        return episodes[:1]


class Spoil(flame_rl.connectors.LearnerConnector):
    def __call__(self, episodes):
        episodes[0].set_observations(np.full(4, np.nan), 0)


@pytest.mark.parametrize(
    ("connector", "words"), [(Filter(), "would be ignored"), (Spoil(), "an observation NaN")]
)
def test_a_learner_connectors_mistake_is_laid_at_its_door(connector, words):
    with pytest.raises(ContractError, match=words):
        flame_rl.train("ppo", "CartPole-v1", iterations=1, workers=0, connectors=[connector])
