import json

import pytest

import flame_rl
from drivers import flame
from small_runs import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"checkpoint_every": 1, "max_episode_steps": 40, "env_kwargs": {"g": 1.0}}
    return train("Pendulum-v1", out=tmp_path_factory.mktemp("run"), horizon=32, **settings).folder


@pytest.mark.parametrize("checkpoint", [None, "best", 3])
def test_eval_plays_the_chosen_checkpoint_on_the_runs_own_env(run, checkpoint):
    choice = [f"--checkpoint={checkpoint}"] if checkpoint else []
    driver = flame("eval", run, "--episodes=3", "--seed=4", "--json", "--workers=0", *choice)
    report = json.loads(driver.stdout)
    policy, env = flame_rl.load_policy(run, checkpoint), {"env_kwargs": {"g": 1.0}, "workers": 0}
    expected = flame_rl.evaluate(policy, "Pendulum-v1", 3, 4, max_episode_steps=40, **env)
    assert report["returns"] == expected.returns.tolist()
    assert (report["return_mean"], report["lengths"]) == (expected.mean, [40] * 3)


def test_a_named_env_keeps_the_runs_arguments_and_settings(run):
    flags = "--env=Pendulum-v1", "--episodes=1", "--seed=0", "--json", "--workers=0"
    how = {"env_kwargs": {"g": 1.0}, "max_episode_steps": 40, "workers": 0}
    expected = flame_rl.evaluate(flame_rl.load_policy(run), "Pendulum-v1", 1, **how)
    assert json.loads(flame("eval", run, *flags).stdout)["returns"] == expected.returns.tolist()


def test_eval_imports_a_module_that_the_run_names_only_when_allowed():
    train()
    assert "--allow-imports" in flame("eval", "run", "--workers=0").stderr
    allowed = flame("eval", "run", "--allow-imports", "--workers=0")
    assert "faulty_envs:Match: mean return" in allowed.stdout


@pytest.mark.parametrize(
    ("suffix", "flag", "message"),
    [
        ("", "--checkpoint=99", "Choose from: 2, 3, 4, best, latest"),
        ("", "--env=CartPole-v1", "does not fit CartPole-v1"),
        ("", "--set=policy=x", "not a setting"),
        ("policy.safetensors", "--json", "Give one with --env"),
        ("metrics.jsonl", "--json", "not written by flame"),
        ("checkpoints", "--json", "is not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(run, suffix, flag, message):
    driver = flame("eval", run / suffix, flag, "--workers=0")
    (line,) = driver.stderr.splitlines()
    assert (driver.status, driver.stdout) == (1, "")
    assert message in line
