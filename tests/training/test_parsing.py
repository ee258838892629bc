"""Settings as people give them: in code, in flags and in files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import flame_rl
from flame_rl.algorithms.settings import setting
from flame_rl.errors import InputError
from flame_rl.training.config_file import merge_with_file
from flame_rl.training.parsing import parse_settings


@dataclass(frozen=True, kw_only=True)
class Settings(flame_rl.Settings):
    envs: int = 2
    rate: float = setting(0.1, "", 0, 1)
    floor: float = setting(-1.0, "", -5, 0)
    count: int = 1
    limit: float | None = None
    tag: str | None = None


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *(("count", text, 1_500_000) for text in ("1.5M", "1500k", "1_500_000", "1.5e6", 1.5e6)),
        ("count", np.int64(3), 3),
        ("rate", " 3e-4 ", 3e-4),
        ("rate", 1, 1.0),
        *(("one_env", text, True) for text in ("true", "True", "yes", "1", 1, np.True_)),
        *(("one_env", text, False) for text in ("false", "OFF", "0", False)),
        *(("hidden", text, (8, 4)) for text in ("8,4", "[8, 4]", "(8, 4,)", [8, 4])),
        ("hidden", 8, (8,)),
        ("hidden", "[]", ()),
        ("info_keys", "['a', \"b\"]", ("a", "b")),
        *(("env_kwargs", t, {"a": True}) for t in ('{"a": true}', "{'a': True}", "{a = true}")),
        ("limit", "None", None),
        ("limit", "2.5", 2.5),
        ("limit", "2k", 2000.0),
        ("tag", "12", "12"),
    ],
)
def test_a_value_is_read_as_its_settings_type(name, given, expected):
    parsed = parse_settings(Settings, {name: given})[name]
    assert (parsed, type(parsed)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        *(("count", bad, "whole number") for bad in ("1.5", "", "many", True, None, "1,000")),
        *(("count", bad, "whole number") for bad in ("1e999", 10**400)),
        *(("rate", bad, "from 0 to 1") for bad in ("nan", float("nan"), "2", -1, [0.1])),
        ("floor", 1, "from -5 to 0"),
        ("envs", 0, "from 1 to"),
        ("one_env", "maybe", "true or false"),
        ("hidden", "8,0", "from 1 to"),
        ("activation", "rleu", "Did you mean 'relu'"),
        ("env_kwargs", "g=9.8", "must be a table"),
        ("rates", 1, "Did you mean 'rate'"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unclear_value_is_refused_by_name(name, given, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        parse_settings(Settings, {name: given})


def merge(content, **given):
    Path("mine.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return merge_with_file({"algorithm": "ppo"} | given, Path("mine.toml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_gives_settings_at_its_top_or_in_a_table_and_flags_win(encoding):
    text = 'steps = "1M"\r\nstop-return = 5\r\n[settings]\r\nlr = 0.1\r\ngamma = 0.5\r\n'
    merged = merge(text.encode(encoding), lr="0.2", iterations="3")
    assert merged.pop("algorithm") == "ppo"
    assert merged == {"stop_return": 5, "lr": "0.2", "gamma": 0.5, "iterations": "3"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 0.1", "not valid TOML.*line 1"),
        ("lr = 1\n[settings]\nlr = 2", "lr is given twice"),
        ("lr = 1\nlr = 2", "lr is given twice"),
        ("settings = 3", "must be a table"),
        ('algorithm = "reinforce"', "is for reinforce, not ppo"),
        ("workers = 2", "give flame train --workers"),
        ('data = "<list, fingerprint 0a>"', "--set data=PATH"),
        ('env_kwargs = "<x: Tensor, fingerprint 0a>"', "Write plain values"),
        ('env = "<lambda>"', "cannot be imported"),
        ("format = 9", "Upgrade"),
        (b"lr = 1 # \xe9", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(content, message):
    with pytest.raises(InputError, match=message):
        merge(content)


def test_a_count_needs_no_quotes_but_a_small_m_is_no_rate():
    assert merge("steps = 1M  # enough\n")["steps"] == "1M"
    with pytest.raises(InputError, match="milli or million"):
        flame_rl.train("ppo", "CartPole-v1", lr="3m", workers=0)
