"""MLflow on a local store and Weights & Biases offline, each through its real client."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import flame_rl
from drivers import drive, wait_until
from faulty_envs import Match
from flame_rl.experiments import trial
from flame_rl.storage.tracking import Trackers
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
    assert [(run.info.status, len(rows)) for run, rows in tracked_in_mlflow()] == [("KILLED", 3)]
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


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_a_run_that_did_not_finish_is_not_shown_as_finished(error, status):
    def fail(run, metrics, episodes):
        if metrics["iteration"] == 2:
            raise error

    with pytest.raises(error):
        train(mlflow=True, callbacks=[fail])
    assert [run.info.status for run, _ in tracked_in_mlflow()] == [status]


def test_a_copy_is_tracked_apart_and_a_moved_run_is_not():
    train(mlflow=True, iterations=1)
    shutil.copytree("run", "copy")
    resume("copy", iterations=3)
    resume(Path("run").rename("moved"), iterations=2)
    assert sorted(len(history) for _, history in tracked_in_mlflow()) == [2, 3]


def test_a_trials_rows_are_tracked_as_it_goes():
    def wait_for_tracker(run, metrics, episodes):
        def has_rows():
            with contextlib.suppress(Exception):
                return len(tracked_in_mlflow()[0][1]) == 2

        trial._STATUS_SECONDS = 0
        if metrics["iteration"] == 3:
            wait_until(has_rows)

    import mlflow

    mlflow.MlflowClient().create_experiment("flame-rl")
    how = TINY | {"iterations": 3, "seeds": 1, "workers": 1, "quiet": True}
    flame_rl.sweep("ppo", Match, out="s", mlflow=True, callbacks=[wait_for_tracker], **how)
    assert [run.info.status for run, _ in tracked_in_mlflow()] == ["FINISHED"]


@pytest.mark.parametrize(
    ("given", "sent"), [({}, "true"), ({"MLFLOW_DISABLE_TELEMETRY": "no"}, "no")]
)
def test_telemetry_is_off_unless_it_is_asked_for(monkeypatch, given, sent):
    started = []
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: started.append(env))
    Trackers(["mlflow"])
    assert (started[0]["MLFLOW_DISABLE_TELEMETRY"], started[0]["WANDB_ERROR_REPORTING"]) == (
        sent,
        "false",
    )
