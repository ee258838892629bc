import resource
import signal
import tomllib
from pathlib import Path

import gymnasium
import pytest

import flame_rl
from drivers import drive
from faulty_envs import Match, Unseeded
from flame_rl.errors import InputError
from flame_runner.errors import FlameError
from small_runs import (
    after,
    checkpoints,
    files,
    outcome,
    resume,
    rows,
    signal_after,
    tensors,
    train,
)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return outcome(train(out=tmp_path_factory.mktemp("alone")).folder)


def interrupt(iteration, env=Match, **changes):
    with pytest.raises(KeyboardInterrupt):
        train(env, callbacks=[signal_after(iteration, signal.SIGINT)], **changes)


def test_a_run_folder_holds_every_setting_each_iteration_and_the_policy():
    run = train(seed=5, lr=0.002)
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["format"], config["algorithm"], config["seed"]) == (4, "ppo", 5)
    assert config["env"] == "faulty_envs:Match"
    options = {"compile", "images", "masks", "overlap", "precision", "shards"}
    own = vars(run.settings).keys() - {"memory_size", "sequence", "critic_hidden", "log_std_init"}
    assert config["settings"].keys() == own | options
    assert config["settings"]["lr"] == 0.002
    assert {"flame-rl", "torch", "numpy", "gymnasium"} <= config["versions"].keys()
    assert [(row["iteration"], row["env_steps"], row["episodes"]) for row in rows("run")] == [
        (1, 32, 0),
        (2, 64, 4),
        (3, 96, 8),
        (4, 128, 12),
    ]
    assert run.metrics[0]["return_mean"] is None
    assert {"seconds", "policy_loss", "value_loss"} <= run.metrics[-1].keys()


def test_runs_without_a_folder_get_one_each():
    folders = [train(lambda: Match(), out=None, iterations=1).folder for _ in range(2)]
    assert folders == [Path(f"runs/ppo-lambda-{n}").absolute() for n in (1, 2)]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, [0, 7]),
        ({"checkpoint_every": 2, "keep_checkpoints": 3}, [4, 6, 7]),
        ({"checkpoint_seconds": 0, "keep_checkpoints": 2}, [6, 7]),
    ],
)
def test_checkpoints_come_at_the_start_by_count_or_time_and_at_the_end(changes, kept):
    train(iterations=7, **changes)
    assert checkpoints() == kept


def test_a_finished_run_can_be_extended():
    train(out="alone", iterations=6, decay_lr=False)
    train(iterations=3, decay_lr=False)
    run = resume(steps=6 * 32)
    assert outcome("run") == outcome("alone")
    seconds = [row["seconds"] for row in run.metrics]
    assert seconds == sorted(seconds)
    assert len(resume().metrics) == 6


def test_a_folder_that_holds_a_run_is_never_overwritten():
    train()
    before = files("run")
    with pytest.raises(InputError, match=r"already holds a run.*--resume"):
        train(seed=1)
    assert files("run") == before


def test_a_run_that_fails_at_once_leaves_its_folder_as_it_was():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    for out in ("mine", "new/run"):
        with pytest.raises(InputError, match="lr must be"):
            train(out=out, lr=-1)
    assert sorted(map(str, Path().rglob("*"))) == ["mine", "mine/notes.txt"]


def test_a_file_is_refused_as_a_folder():
    Path("run").write_text("mine")
    with pytest.raises(InputError, match="Cannot use"):
        train()
    assert Path("run").read_text() == "mine"


def test_resuming_with_changed_settings_names_each_difference():
    interrupt(2, lr=0.001)
    before = files("run")
    with pytest.raises(InputError) as refusal:
        train("CartPole-v1", resume=True, lr=0.5, seed=9, callbacks=[])
    for change in ("lr was 0.001 and is now 0.5", "seed was 0 and is now 9", "env was"):
        assert change in str(refusal.value)
    assert files("run") == before


def test_settings_that_leave_the_weights_alone_may_change(expected):
    interrupt(2)
    resume(callbacks=[], eval_every=1, eval_episodes=2, checkpoint_every=1, keep_checkpoints=5)
    assert tensors("run") == expected[0]
    assert ["eval_return_mean" in row for row in rows("run")] == [False, False, True, True]


def test_code_without_an_import_path_must_be_passed_again(expected):
    interrupt(2, lambda: Match())
    with pytest.raises(InputError, match=r"resume\(folder, env=\.\.\.\)"):
        resume(callbacks=[])
    with pytest.raises(InputError, match=r"resume\(folder, callbacks=\.\.\.\)"):
        resume(env=lambda: Match())
    with pytest.raises(InputError, match="for another env: observation_space"):
        resume(env=lambda: gymnasium.make("CartPole-v1"), callbacks=[])
    resume(env=lambda: Match(), callbacks=[])
    assert outcome("run") == expected


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(damage, expected, caplog):
    interrupt(3, checkpoint_every=1)
    last = Path("run/checkpoints/00000003.safetensors")
    last.write_bytes(damage(last.read_bytes()))
    resume(callbacks=[])
    assert f"{last} is damaged" in caplog.text
    assert outcome("run") == expected


def test_a_run_with_no_sound_checkpoint_is_refused_and_kept():
    interrupt(3)
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"junk")
    before = files("run")
    with pytest.raises(InputError, match=r"Every checkpoint .* is damaged"):
        resume(callbacks=[])
    assert files("run") == before


@pytest.mark.parametrize(
    ("name", "field"),
    [("checkpoints/00000002.safetensors", rb"format\": "), ("config.toml", b"format = ")],
)
def test_a_newer_format_says_so_and_is_not_passed_over(name, field):
    interrupt(2)
    path = Path("run", name)
    path.write_bytes(path.read_bytes().replace(field + b"4", field + b"9", 1))
    before = files("run")
    with pytest.raises(InputError, match=f"{name} has format 9.*Upgrade"):
        resume(callbacks=[])
    assert files("run") == before


def test_a_torn_row_of_metrics_is_made_again(expected):
    interrupt(2)
    with open("run/metrics.jsonl", "a") as metrics:
        metrics.write('{"iteration": 3, "env_st')
    resume(callbacks=[])
    assert outcome("run") == expected


@pytest.mark.parametrize(("room", "victim"), [(1000, "metrics.jsonl"), (5000, "safetensors")])
def test_a_full_disk_loses_no_earlier_checkpoint(room, victim, expected):
    """A limit on the size of files makes writes fail halfway, as a full disk does."""
    fill = after(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))

    def main():
        try:
            train(checkpoint_every=1, keep_checkpoints=2, callbacks=[fill])
        except FlameError as error:
            raise SystemExit(str(error)) from None

    driver = drive(main)
    assert "Cannot write" in driver.stderr
    assert victim in driver.stderr
    assert "Traceback" not in driver.stderr
    assert checkpoints() == [1, 2]
    assert not list(Path("run").rglob("*.partial"))
    flame_rl.load_policy("run")
    resume(callbacks=[])
    assert outcome("run") == expected


def test_an_env_that_ignores_its_seed_gets_one_warning_and_the_run_goes_on(caplog):
    interrupt(2, Unseeded)
    assert caplog.text.count("not exactly repeatable") == 1
    assert len(resume(callbacks=[]).metrics) == 4
    assert caplog.text.count("exactly repeatable") == 2


@pytest.mark.parametrize(("limit", "starts"), [(0, 0), (5, 0), (6, 6)])
def test_episodes_longer_than_recovery_steps_start_afresh(limit, starts, caplog):
    interrupt(2, recovery_steps=limit)
    seen = []
    resume(callbacks=[lambda run, metrics, episodes: seen.append(episodes[0].observations[0, 1])])
    assert seen[0] == starts
    assert ("could not be rebuilt" in caplog.text) == (not starts)


def test_code_in_a_script_is_known_by_its_name(expected):
    def easy():
        return Match()

    def hard():
        return Match()

    interrupt(2, easy)
    for other in (hard, "CartPole-v1"):
        with pytest.raises(InputError, match="env was '<easy>' and is now"):
            resume(env=other, callbacks=[])
    resume(env=easy, callbacks=[])
    assert outcome("run") == expected


def test_an_id_may_gain_the_module_that_registers_it():
    train("CartPole-v1", iterations=1)
    assert len(resume(env="gymnasium:CartPole-v1", iterations=2).metrics) == 2


def test_an_eval_env_given_on_a_resume_is_used():
    train(iterations=9)
    assert "eval_return_mean" in resume(eval_env=Match, iterations=10).metrics[-1]


def test_a_new_eval_env_chooses_the_best_policy_afresh():
    def harsh():
        return gymnasium.wrappers.TransformReward(Match(), lambda reward: reward - 100)

    train(eval_every=1, eval_episodes=1, iterations=1)
    resume(eval_env=harsh, iterations=2)
    assert tensors("run", "checkpoints/best.safetensors") == tensors("run")
