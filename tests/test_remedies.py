"""What a message tells its reader to do exists, and works when it is followed to the letter."""

import ast
import contextlib
import dataclasses
import functools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main

import flame_rl
import small_runs
from batched_envs import Chase
from faulty_envs import Match
from flame_rl import InputError
from flame_rl.algorithms import ALGORITHMS, find_algorithm
from flame_rl.algorithms.task import Task
from flame_rl.cli import app
from flame_rl.naming import calls
from flame_rl.training.config import ARGUMENTS, RunConfig, RunSettings
from flame_sdk import Runner
from recording import train
from toy_envs import Line, NestedCue
from toy_games import Sides

ROOT = Path(__file__).parents[1]
FLAME = typer.main.get_command(app)
FIELD = "\N{HORIZONTAL ELLIPSIS}"
"""Stands for what an f-string fills in."""
ASSIGNMENT = re.compile(
    rf"""(?<![\w.'-])([a-z_]+)=(\[.*?\]+(?:\)\])?|"[^"]*"|[\w{FIELD}-]+(?:[.,]\w+)*)"""
)
"""Not one in single quotes, which is for --vary."""
NO_SETTINGS = {"batch_first", "track_running_stats", "render_mode", "simple", "frozen", "std"}
NO_SETTINGS |= {"num_envs", "cpu", "mem", "gpu"}
"""The names in messages that belong to other libraries, to a user's code, or to resources."""

pytestmark = pytest.mark.xdist_group("remedies")  # The source is then read only once.


@functools.cache
def sources():
    files = [path for name in ("flame_rl", "sdk", "runner") for path in (ROOT / name).rglob("*.py")]
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in files}


@functools.cache
def nodes():
    return [(path, node) for path, tree in sources().items() for node in ast.walk(tree)]


@functools.cache
def messages():
    """Each string of several words, but for docstrings and XML, with its file and line."""
    skipped = {node.value for _, node in nodes() if isinstance(node, ast.Expr)}
    skipped |= {x for _, node in nodes() if isinstance(node, ast.JoinedStr) for x in node.values}
    found = []
    for path, node in nodes():
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in skipped:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(x.value) if isinstance(x, ast.Constant) else FIELD for x in parts)
            if " " in text:
                found.append((f"{path}:{node.lineno}", re.sub(r"<\w+ .*?>", "", text)))
    return found


def named(pattern):
    """Where each match is, and its groups. A pattern that finds nothing would test nothing."""
    found = [(at, *x.groups()) for at, text in messages() for x in re.finditer(pattern, text)]
    assert found
    return found


def flags_of(command):
    return {"--help", *(flag for parameter in command.params for flag in parameter.opts)}


def test_each_command_exists_with_its_flags():
    for place, words in named(r"(?:`|: |give |to )flame ((?:[\w-]+ ?)+)"):
        command, words = FLAME, words.split()
        while hasattr(command, "commands"):
            assert words[0] in command.commands, place
            command = command.commands[words.pop(0)]
        assert {word for word in words if re.match(r"--\w", word)} <= flags_of(command), place


def test_each_flag_exists_and_a_verb_names_only_its_own():
    flags = {verb: flags_of(command) for verb, command in FLAME.commands.items()}
    flags["evaluate"] = flags["eval"]
    for place, flag in named(r"(?<!ray start )(?<![\w`-])(--[a-z][a-z-]+)"):
        folder, file = Path(place).parent.name, Path(place).stem
        if folder == "cli" and file in flags and file != "cache":
            assert flag in flags[file], place
        elif folder != "provision":  # Those are uv's.
            assert any(flag in each for each in flags.values()), place


def test_each_extra_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [
        node.args[0].value
        for _, node in nodes()
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require_extra"
        if isinstance(node.args[0], ast.Constant)
    ]
    written = [extra for _, extra in named(r"flame-rl\[(.*?)\]") if extra != FIELD]
    assert required
    assert {*required, *written} <= extras["optional-dependencies"].keys()


def test_each_function_and_file_exists():
    owners = {"flame_rl": flame_rl, "run": flame_rl.Run, "policy": flame_rl.Policy, "task": Task}
    owners["episode"] = flame_rl.Episode
    for place, owner, name in named(rf"(?<![\w.])({'|'.join(owners)})\.(?!safetensors)(\w+)"):
        assert hasattr(owners[owner], name), place
    for place, path in named(r"\b((?:docs|examples)/[\w/.-]*\w)"):
        assert (ROOT / path).exists(), place


def test_each_setting_exists_and_takes_the_value():
    kinds = [find_algorithm(name).Settings for name in ALGORITHMS]
    owners = {field.name: kind for kind in kinds for field in dataclasses.fields(kind)}
    owners |= dict.fromkeys(
        [*ARGUMENTS, *(x.name for x in dataclasses.fields(RunSettings))], kinds[0]
    )
    parameters = {node.arg for _, node in nodes() if isinstance(node, ast.arg)}
    known = {*owners, *parameters, *NO_SETTINGS}
    assignments = named(ASSIGNMENT)
    assert [(place, name) for place, name, _ in assignments if name not in known] == []
    for _, name, value in assignments:
        is_placeholder = FIELD in value or value.isupper() or value in (name, "None")
        if name in owners and not is_placeholder:
            config = RunConfig.of({name: value.strip('"')}).renamed(owners[name])
            config.run_settings(owners[name])


def followed(given, advice):
    """The keywords of a reader who does all that these words say, and no more."""
    changed = dict(given)
    for name in re.findall(r"[Ll]eave (?!out)(\w+) out", advice):
        if name == "it":
            name = next(reversed(given))
        del changed[name]
    for name in re.findall(r"[Ll]eave out (\w+)", advice):
        del changed[name]
    for name in re.findall(r"[Rr]aise (\w+)", advice):
        changed[name] *= 8
    for name in re.findall(r"[Ll]ower (\w+)", advice):
        changed[name] //= 8
    for name, value in ASSIGNMENT.findall(advice):
        changed[name] = calls.split(value) if name == "connectors" else value.strip('"')
    return changed


def tiny(algorithm, env, given):
    sizes = {"envs": 2, "max_episode_steps": 4, "hidden": (4,)}
    sizes |= {"population": 4} if algorithm in ("es", "ars") else {"horizon": 8}
    if algorithm in ("dqn", "r2d2", "sac"):
        sizes |= {"capacity": 200, "warm_up": 8, "intensity": 1}
    return train(algorithm, env, **sizes | given)


POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
ONE_STEP = {"epochs": 1, "minibatch": 16, "desired_kl": 0.01}


@pytest.mark.parametrize(
    ("algorithm", "env", "given", "advice"),
    [
        ("ppo", POLE, {"clip_range_vf": 0.2}, "Leave it out"),
        ("ppo", POLE, {"verbose": 1}, "Leave it out"),
        ("ppo", POLE, {"memory_size": 4}, r"with memory=\S+"),
        ("ppo", POLE, {"sequence": 4}, r"leave \w+ out"),
        ("ppo", POLE, {"league": True}, "Leave it out"),
        ("ppo", POLE, {"desired_kl": 0.01, "lr": "linear(1e-3, 0)"}, r"set \S+"),
        ("ppo", POLE, ONE_STEP, r"Raise \w+"),
        ("ppo", POLE, ONE_STEP, r"lower \w+"),
        ("ppo", POLE, ONE_STEP, r"set \S+"),
        ("ppo", POLE, {"shards": 8, "groups": 1}, r"Lower \w+"),
        ("ppo", Sides, {"groups": 1, "envs": 1, "shards": 2}, r"Leave .*scale=\w+"),
        ("ppo", Chase, {"engine": "vector"}, r"leave out \w+"),
        ("ppo", Chase, {"engine": "device", "overlap": True}, r"Leave out \w+"),
        ("ppo", Chase, {"engine": "device", "overlap": True}, r"set \S+"),
        ("ppo", Chase, {"engine": "device", "groups": 2}, "Leave .*"),
        ("ppo", Chase, {"engine": "device", "scale": 2, "envs": 1}, r"Leave .*Raise \w+"),
        ("es", POLE, {"shards": 2}, "Leave .*"),
        ("es", POLE, {"precision": "bf16"}, "leave .*"),
        ("ars", POLE, {"top": 8}, r"Lower \w+"),
        ("dqn", POLE, {"importance": 0.5}, r"with \S+"),
        ("dqn", POLE, {"her_goals": 2}, "leave it out"),
        ("dqn", POLE, {"capacity": 4, "n_step": 8}, r"Raise \w+"),
        ("r2d2", POLE, {"minibatch": 4}, r"Raise \w+"),
        ("r2d2", Line, {"her": True}, "Set .*"),
        ("sac", Line, {"her": True, "adapt_gamma": True}, "Leave .*"),
        ("sac", PENDULUM, {"use_sde": True}, "Leave it out"),
    ],
)
def test_a_refused_run_starts_once_its_advice_is_taken(algorithm, env, given, advice):
    with pytest.raises(InputError, match=advice) as refusal:
        tiny(algorithm, env, given)
    words = re.search(advice, str(refusal.value))[0]
    assert tiny(algorithm, env, followed(given, words)).metrics


@pytest.mark.parametrize(
    ("algorithm", "theirs", "setting", "value"),
    [
        ("ppo", "use_lstm", "memory", "lstm"),
        ("ppo", "hidden_size", "hidden", (64, 64)),
        ("dqn", "replay_buffer_class", "her", True),
    ],
)
def test_another_librarys_name_leads_to_our_setting(algorithm, theirs, setting, value):
    with pytest.raises(InputError) as refusal:
        tiny(algorithm, Line, {theirs: 1})
    run = tiny(algorithm, Line, followed({}, str(refusal.value)))
    assert getattr(run.settings, setting) == value


@pytest.mark.parametrize("name", ["a2c", "recurrentppo", "her"])
def test_an_algorithm_that_we_lack_leads_to_one_that_trains(name):
    with pytest.raises(InputError) as refusal:
        tiny(name, Line, {})
    ours = re.findall(rf"\b({'|'.join(ALGORITHMS)})\b", str(refusal.value))[-1]
    given = followed({}, str(refusal.value))
    assert given
    assert tiny(ours, Line, given).metrics


def test_a_distillation_hides_the_keys_that_it_was_given_for_a_critic():
    given = {"teacher": str(tiny("ppo", NestedCue, {}).folder), "critic_keys": ["noise"]}
    with pytest.raises(InputError) as refusal:
        tiny("distill", NestedCue, given)
    assert tiny("distill", NestedCue, followed(given, str(refusal.value))).metrics


def test_two_refusals_do_not_send_their_reader_to_each_other():
    for refused, other in (("scale", "shards"), ("shards", "scale")):
        with pytest.raises(InputError, match=f"Leave {refused} out") as refusal:
            tiny("sac", Chase, {"engine": "device", "groups": 1, refused: 1})
        assert other not in str(refusal.value)


def test_a_resumed_run_advises_only_what_it_may_change(caplog, capsys):
    small_runs.train(iterations=1, groups=1)
    with Runner(workers=2) as runner:
        flame_rl.resume("run", iterations=2, runner=runner)
    advice = followed({}, caplog.text + capsys.readouterr().out)
    assert advice == {"workers": "1"}


def flame(*arguments):
    """In this process, so that a refusal is an exception."""
    with contextlib.suppress(typer.Exit):
        FLAME.main(list(arguments), "flame", standalone_mode=False)


TRAIN = ["train", "ppo", "--iterations=1", *small_runs.TINY_FLAGS]


@pytest.mark.parametrize(
    ("start", "mistake", "advice"),
    [
        (TRAIN, [], r"--env [\w-]+"),
        ([*TRAIN, f"--env={POLE}"], ["--set=lr"], r"(--set) takes .* as (\S+),"),
        ([*TRAIN, f"--env={POLE}", "--out=a run"], [], "--resume"),
        (["plot", "a run"], ["it's a plot.svg"], r"--out .*(?=\.$)"),
    ],
)
def test_a_command_runs_with_the_flags_that_it_was_told(start, mistake, advice):
    small_runs.train(POLE, iterations=1, max_episode_steps=4, out="a run")
    with pytest.raises(InputError, match=advice) as refusal:
        flame(*start, *mistake)
    found = re.search(advice, str(refusal.value))
    flame(*start, *shlex.split(" ".join(found.groups()) or found[0]))


def test_a_settings_file_is_used_once_what_it_could_not_store_is_given():
    small_runs.train(lambda: Match(), iterations=1)
    again = ["train", "ppo", "--config=run/config.toml", "--workers=0", "--out=again"]
    with pytest.raises(InputError, match="module:name") as refusal:
        flame(*again)
    advice = re.search(r"--set \S+=", str(refusal.value))[0]
    flame(*again, *shlex.split(f"{advice}faulty_envs:Match"))
    assert small_runs.outcome("again") == small_runs.outcome("run")
