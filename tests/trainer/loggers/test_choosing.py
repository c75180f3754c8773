import sys

import pytest

from anyrank.general_util.errors import UserError

SEEN = []


class Recorder:
    def __init__(self, start_step, label):
        self.label = start_step, label

    def log(self, step, metrics):
        SEEN.append((self.label, step, dict(metrics)))
        metrics.clear()


def test_a_custom_logger_works_beside_a_built_in_one(open_logger, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_loggers", sys.modules[__name__])
    logger = open_logger(
        "logger=[custom,tensorboard]",
        "logger._target_=my_loggers.Recorder",
        "+logger.label={_target_:builtins.dict,a:1}",
        start_step=3,
    )
    logger.log(4, {"lr": 0.5})
    logger.close()
    assert SEEN[-1] == ((3, {"a": 1}), 4, {"lr": 0.5})
    [events] = (tmp_path / "run/tensorboard").iterdir()
    assert b"lr" in events.read_bytes()


def test_the_layout_of_older_configs_still_builds(open_logger, tmp_path):
    open_logger("logger=custom", "logger._target_=anyrank.trainer.loggers.TensorBoard")
    assert list((tmp_path / "run/tensorboard").iterdir())


@pytest.mark.parametrize(
    ("choice", "missing", "packages"),
    [
        ("wandb", "wandb", "wandb"),
        ("mlflow", "mlflow", "mlflow-skinny"),
        ("mlflow", "alembic", "sqlalchemy alembic"),
    ],
)
def test_a_missing_package_is_named(open_logger, monkeypatch, choice, missing, packages):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UserError, match=f"\nInstall it: pip install {packages}$"):
        open_logger(f"logger={choice}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("logger=tensorboard logger._target_=mine.Logger", "It comes with logger=custom"),
        ("logger=wandb +logger.project=x", "Write logger.wandb.project"),
        ("logger=wandb +logger.wandb.projekt=x", "Did you mean project"),
        ("logger=wandb logger.wandb.mode=ofline", "mode must be"),
        ("logger=wandb logger.wandb.tags=a", "tags must be a list"),
        ("logger=wandb logger.wandb.project=lab/vision", "project may have 128"),
        (f"logger=wandb logger.wandb.tags=[{'a' * 65}]", "1 to 64 characters"),
        ("logger=wandb logger.wandb.close_timeout_s=0", "close_timeout_s must be"),
        ("logger=mlflow logger.mlflow.tracking_uri=store logger.mlflow.tags=a", "a mapping"),
    ],
)
def test_a_mistaken_setting_is_refused(open_logger, overrides, message):
    with pytest.raises(UserError, match=message):
        open_logger(*overrides.split())
