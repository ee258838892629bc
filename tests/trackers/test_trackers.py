"""MLflow on a local store and Weights & Biases offline, each through its real client."""

import json
import socket
from pathlib import Path

import pytest

import flame_rl
from drivers import drive
from faulty_envs import Match
from small_runs import TINY, arguments, outcome, resume, signal_after, train

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def without_reporting(monkeypatch, tmp_path):
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def tracked_in_mlflow():
    import mlflow

    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("flame-rl").experiment_id])
    return [(run, client.get_metric_history(run.info.run_id, "kl")) for run in runs]


def test_mlflow_has_the_settings_and_each_row_once_across_a_kill():
    how = {"checkpoint_every": 2, "mlflow": True, "callbacks": [signal_after(4)]}
    drive(flame_rl.train, **arguments(**how))
    assert len(tracked_in_mlflow()[0][1]) == 3
    rows = resume(callbacks=[], iterations=5).metrics
    ((run, history),) = tracked_in_mlflow()
    assert sorted(x.step for x in history) == [row["env_steps"] for row in rows]
    assert (run.data.metrics["kl"], run.info.status) == (rows[-1]["kl"], "FINISHED")
    assert (run.data.params["lr"], run.data.tags["resumed_with/iterations"]) == ("0.001", "5")


def test_each_trial_of_a_sweep_is_a_tracked_run():
    how = TINY | {"iterations": 2, "seeds": 2, "workers": 0, "quiet": True}
    flame_rl.sweep("ppo", Match, out="s", mlflow=True, **how)
    found = sorted((run.info.run_name, len(history)) for run, history in tracked_in_mlflow())
    assert found == [("s/seed-0", 2), ("s/seed-1", 2)]


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, start = path.read_bytes(), 7
    while start + 7 < len(data):  # A header of 7 bytes, with the length, and then the record.
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        yield Record.FromString(data[start + 7 : end])
        start = end


def test_wandb_has_the_settings_and_the_metrics_under_one_id_across_a_resume():
    train(wandb=True, iterations=1)
    rows = resume(iterations=2).metrics
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name
    found = list(records(second))
    settings = {x.key: x.value_json for record in found for x in record.config.update}
    assert (settings["lr"], settings["iterations"]) == ("0.001", "2")
    logged = [
        {(x.key or x.nested_key[0]): json.loads(x.value_json) for x in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    assert [(x["_step"], x["kl"]) for x in logged] == [(x["env_steps"], x["kl"]) for x in rows]


def test_a_tracker_that_fails_changes_nothing_and_a_resume_sends_what_is_missing(
    monkeypatch, capfd
):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        train(mlflow=True)
    assert capfd.readouterr().err.count("The tracker mlflow failed") == 1
    assert outcome("run") == outcome(train(out="alone").folder)
    resume()
    assert len(tracked_in_mlflow()[0][1]) == 4
