"""Settings as tuners and config libraries hand them over."""

import collections
import dataclasses
import decimal
import enum
import fractions
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import flame_rl
from flame_rl import InputError
from flame_rl.training.values import literal, to_record
from small_runs import outcome, resume, train
from toy_envs import Counter


class Activation(enum.StrEnum):
    RELU = "relu"


class Level(enum.Enum):
    EASY, HARD = 1, 2


@dataclasses.dataclass
class Config:
    level: int


class Simulator:
    def __init__(self, table):
        self.table, self.rng, self.me = table, np.random.default_rng(), self


def with_option(option):
    Path("option").write_text(repr(option))
    return Counter()


PLAIN = {"lr": 0.25, "gamma": 0.5, "hidden": [4, 4], "activation": "relu", "decay_lr": False}
PLAIN |= {"seed": 3, "env": "Pendulum-v1", "env_kwargs": {"g": 2.5}, "workers": 0}


@pytest.mark.parametrize(
    "twins",
    [
        {"lr": np.float32(0.25), "hidden": np.array([4, 4]), "activation": np.str_("relu")},
        {"decay_lr": np.False_, "seed": np.uint8(3), "env_kwargs": {np.str_("g"): np.float32(2.5)}},
        {"lr": torch.tensor(0.25), "gamma": np.array(0.5), "hidden": torch.tensor([4, 4])},
        {"lr": decimal.Decimal("0.25"), "gamma": fractions.Fraction(1, 2), "seed": 3.0},
        {
            "hidden": collections.deque([4, 4]),
            "activation": Activation.RELU,
            "workers": np.int64(0),
        },
        {"env": np.str_("Pendulum-v1"), "env_kwargs": types.MappingProxyType({"g": 2.5})},
    ],
)
def test_a_value_works_as_its_plain_twin(twins):
    runs = train(**PLAIN, out="plain"), train(**PLAIN | twins, out="twin")
    assert outcome("plain") == outcome("twin")
    assert len({(run.folder / "config.toml").read_text() for run in runs}) == 1
    assert len(resume("plain", **twins, iterations=5).metrics) == 5


@pytest.mark.parametrize(
    "value",
    [Path("it's.csv"), np.eye(2, dtype=np.float32), (1, None), {1: [-np.inf, None]}, {"a", "b"}],
    ids=lambda value: type(value).__name__,
)
def test_an_env_gets_the_same_argument_after_a_resume(value):
    train(with_option, env_kwargs={"option": value}, iterations=1)
    before = Path("option").read_text()
    Path("option").unlink()
    resume(env=with_option, iterations=2)
    texts = [Path("option").read_text(), before, repr(value)]
    if isinstance(value, set):  # It has no order.
        texts = [sorted(text) for text in texts]
    assert texts[0] == texts[1] == texts[2]


@pytest.mark.parametrize(
    "make",
    [
        np.int64,
        lambda n: Path(f"{n}.csv"),
        lambda n: np.full(3, n),
        lambda n: np.arange(5000) * (np.arange(5000) != 2000 + n),
        lambda n: torch.full((2,), n),
        Config,
        Level,
        lambda n: lambda: n,
        lambda n: collections.deque([n], maxlen=3),
        lambda n: torch.full((2,), n, dtype=torch.bfloat16),
        lambda n: Simulator({"deep": [Config(n)]}),
    ],
)
def test_a_changed_argument_is_noticed_whatever_its_type(make):
    train(with_option, env_kwargs={"option": make(1)}, iterations=1)
    with pytest.raises(InputError, match="has other settings: env_kwargs was"):
        resume(env=with_option, env_kwargs={"option": make(2)}, iterations=2)
    assert resume(env=with_option, env_kwargs={"option": make(1)}, iterations=2).metrics[1]


def test_what_cannot_be_stored_is_named():
    train(with_option, env_kwargs={"option": Config(1)}, iterations=1)
    with pytest.raises(InputError, match=r"env_kwargs = <option: Config, .*Pass it again"):
        resume(env=with_option, iterations=2)


def test_a_fingerprint_is_the_same_in_every_process():
    program = "from flame_rl.training.values import *; print(to_record([object(), {*'abcd'}, len]))"
    printed = {subprocess.check_output([sys.executable, "-c", program]) for _ in range(2)}
    assert printed == {f"{to_record([object(), {*'abcd'}, len])}\n".encode()}


def test_stored_text_runs_no_code():
    assert literal(text := "{'a': open('made', 'w')}") == text
    assert not Path("made").exists()


def test_evaluate_takes_them_too():
    how = {"episodes": np.int8(2), "seed": np.float64(1), "env_kwargs": {"length": np.int64(2)}}
    assert flame_rl.evaluate(None, Counter, **how, workers=0).returns.tolist() == [3, 3]
