"""`report_to` inside a run that the user has open. MLflow writes to a folder, and W&B is offline."""

import sys
from unittest.mock import MagicMock

import pytest

from clseg.engine.checkpoints import tracking
from clseg.settings import Training

LOG = [{"likelihood": 3.0}, {"likelihood": 2.5, "validation/endings": ["We left."]}]


def report(tracker, folder):
    with tracking(Training(report_to=(tracker,), log_dir=str(folder)), "ours") as track:
        track(LOG[:1])
        track(LOG)


@pytest.mark.slow
def test_an_active_mlflow_run_stays_open_and_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    client = mlflow.MlflowClient()
    with mlflow.start_run(run_name="theirs") as theirs:
        report("mlflow", tmp_path)
        assert mlflow.active_run() is theirs
        found = client.get_run(theirs.info.run_id)
        assert (found.info.status, found.info.run_name, found.data.metrics) == ("RUNNING", "theirs", {})
    (ours,) = client.search_runs([client.get_experiment_by_name("clseg").experiment_id])
    points = client.get_metric_history(ours.info.run_id, "loss/likelihood")
    assert [(point.step, point.value) for point in points] == [(1, 3.0), (2, 2.5)] and ours.info.status == "FINISHED"
    assert mlflow.artifacts.load_text(f"{ours.info.artifact_uri}/validation/endings/2.txt") == "We left."


@pytest.mark.slow
def test_an_active_wandb_run_stays_open_and_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    with wandb.init(name="theirs", dir=tmp_path) as theirs:
        report("wandb", tmp_path / "logs")
        theirs.log({"mine": 1})  # which a finished run refuses
        assert wandb.run is theirs and theirs.name == "theirs" and "loss/likelihood" not in dict(theirs.summary)
    wandb.teardown()
    (ours,) = (tmp_path / "logs").glob("wandb/offline-run-*/*.wandb")
    assert b"loss/likelihood" in ours.read_bytes() and b"validation/endings" in ours.read_bytes()


@pytest.fixture
def stand_ins(monkeypatch):
    """Both libraries, without the functions that act on the active run."""
    mlflow = MagicMock(spec=["MlflowClient"])
    wandb = MagicMock(spec=["init", "Table"])
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", lambda: ["mlflow", "wandb"])
    return mlflow.MlflowClient(), wandb.init


def test_each_tracker_gets_every_step_once_in_a_run_of_its_own(stand_ins, tmp_path):
    client, init = stand_ins
    report("mlflow", tmp_path)
    run_id = client.create_run.return_value.info.run_id
    assert [call.args for call in client.log_metric.call_args_list] == [
        (run_id, "loss/likelihood", v) for v in (3, 2.5)
    ]
    client.set_terminated.assert_called_once_with(run_id, "FINISHED")
    report("wandb", tmp_path)
    run = init.return_value.__enter__.return_value
    assert init.call_args.kwargs["reinit"] == "create_new"
    assert [call.kwargs["step"] for call in run.log.call_args_list] == [1, 2]
