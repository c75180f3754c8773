import pytest
from guarded import GUARDED, ROTATED, SECRET, holding

from anyrank.trainer.loggers import Tracker


@pytest.mark.slow
def test_no_tracker_and_no_clients_log_gets_a_secret(train, tmp_path, dead_address, capsys):
    pytest.importorskip("wandb")
    pytest.importorskip("mlflow")
    address = dead_address.replace("//", f"//me:{ROTATED}@")
    loggers = ["logger=[wandb,mlflow]", "logger.wandb.mode=offline"]
    run = train(
        *GUARDED, *loggers, f"logger.mlflow.tracking_uri={address}", f"+model.token={SECRET}"
    )
    assert holding("guarded.model", run.path / "wandb")
    assert holding("me:<secret>@", run.path / "mlflow")
    assert holding(SECRET, tmp_path) == holding(ROTATED, tmp_path) == []
    assert ROTATED not in capsys.readouterr().out


def test_an_old_runs_config_is_sent_without_its_secret(tmp_path):
    tracker = Tracker("mlflow", tmp_path, {"model": {"token": SECRET, "width": 8}}, {}, 1)
    assert tracker._request.config == {
        "model": {"token": "<secret $ANYRANK_SECRET_MODEL_TOKEN>", "width": 8}
    }
