"""W&B and MLflow keep one run through three leaders. Both write to local folders only."""

import json

import pytest

from tests.acts import kill, scale
from tests.frameworks.test_trainer import adapted
from tests.harness import python

pytestmark = pytest.mark.long

SCRIPTS = {
    "trainer": (adapted("own_loss"), {"max_steps": 8, "report_to": ["wandb", "mlflow"]}, "loss"),
    "lightning": (python("with_lightning.py"), {"max_epochs": 2, "tracks": True}, "accuracy_step"),
}


@pytest.mark.parametrize("framework", SCRIPTS)
def test_every_leader_goes_on_with_the_first_run(lab, monkeypatch, framework):
    local = {
        **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(lab.folder)},
        **{"MLFLOW_TRACKING_URI": (lab.folder / "mlruns").as_uri()},
        **{"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"},
    }
    for name, value in local.items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    command, options, metric = SCRIPTS[framework]
    env = local | {"OPTIONS": json.dumps(options)}
    trial = lab.start(command, [scale(1, 3), kill(3, 0), kill(6, 0)], env, workers=2)
    trial.wait()
    assert len({entry["pid"] for entry in trial.trace("step", rank=0)}) == 3

    # Offline, each leader has a folder of its own, which ends in the run's id.
    ids = [path.name.rpartition("-")[2] for path in lab.folder.rglob("offline-run-*")]
    assert len(ids) == 3 and len(set(ids)) == 1
    client = MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    steps = {entry.step for entry in client.get_metric_history(run.info.run_id, metric)}
    assert len(steps) == trial.status().step
    assert run.info.status == "FINISHED"
