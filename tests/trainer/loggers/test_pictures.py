"""run.log_image, from a callback to the run folder, the loggers and the report page."""

import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from rewinding import rewind
from safetensors.torch import load_file
from torchvision.utils import make_grid

from anyrank.general_util.errors import UserError
from anyrank.trainer.loop.callbacks import to_picture
from anyrank.trainer.runs.metrics import check_name
from tests.plain import ENGINES, own
from tests.support import ANYRANK, extended, history_of, weights_of
from tests.trainer.loggers.test_trackers import PATIENT, wandb_records

DRAWING = own("Small", "Table", "+callbacks.draws._target_=turns.Draws", "trainer.ema=0.5")
DRAWING += ["trainer.checkpoint_every=1"]


def levels_in(folder):
    paths = folder.glob("images/val/level/*")
    return {path.name: np.unique(Image.open(path)).tolist() for path in paths}


def test_pictures_reach_the_folder_tensorboard_and_the_page(train, spawn, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(*DRAWING, "logger=tensorboard")
    assert levels_in(run.path) == {f"step-{step}.png": [step] for step in (1, 2, 3)}
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Images("val/level")
    shown = [(e.step, np.array(Image.open(io.BytesIO(e.encoded_image_string)))) for e in events]
    assert [(step, pixels.shape, pixels.max()) for step, pixels in shown] == [
        (step, (4, 5, 3), step) for step in (1, 2, 3)
    ]
    # A stranger's run may hold these.
    (run.path / "images/broken").mkdir()
    (run.path / "images/broken/step-1.png").write_text("<script>")
    Image.new("L", (9, 9)).save(tmp_path / "private.png")
    (run.path / "images/val/level/step-9.png").symlink_to(tmp_path / "private.png")
    spawn(*ANYRANK, "report", run.path, "--output", tmp_path).finish()
    page = (tmp_path / "report.html").read_text()
    (data,) = re.findall(r'<img src="data:image/png;base64,(.*?)"', page)
    assert np.unique(Image.open(io.BytesIO(base64.b64decode(data)))).tolist() == [3]
    assert "Left out: 1." in page


def test_resuming_drops_the_pictures_of_steps_that_are_lost(train, tmp_path):
    rewind(train(*DRAWING).path, 1, folder := tmp_path / "resumed")
    train(*DRAWING, f"run_dir={folder}", "trainer.max_steps=2")
    assert levels_in(folder) == {"step-1.png": [1], "step-2.png": [2]}


@pytest.mark.slow
@pytest.mark.parametrize("engine", [extended(name) for name in ENGINES if name != "ddp"] + ["ddp"])
def test_a_callback_reads_the_average_and_the_datasets(engine, train, tmp_path):
    ranks = 1 if engine == "ddp" else 2
    run = train(*DRAWING, *ENGINES[engine], f"dist.nproc={ranks}", "data.val_fraction=0.25")
    average, weights = torch.load(run.path / "seen.pt")
    torch.testing.assert_close(average, load_file(run.path / "ema.safetensors"), atol=0, rtol=0)
    torch.testing.assert_close(weights, weights_of(run.path), atol=0, rtol=0)
    sizes = run.record["data"]["sizes"]
    assert history_of(run.path)[-1].items() >= {f"size_of_{k}": n for k, n in sizes.items()}.items()
    assert sizes["train"] + sizes["val"] == sizes["test"]


@pytest.mark.extended
def test_trackers_get_each_picture_once_also_from_before_they_were_added(
    train, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    folder, both = tmp_path / "run", ["logger=[wandb,mlflow]", "logger.wandb.mode=offline"]
    for steps, loggers in ((1, []), (2, [*both, *PATIENT]), (3, [*both, *PATIENT])):
        train(*DRAWING, f"run_dir={folder}", f"trainer.max_steps={steps}", *loggers)
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for items in (record.history.item for record in wandb_records(folder))
    ]
    sent = [(row["step"], row["val/level.path"]) for row in rows if "val/level.path" in row]
    files = [next(folder.glob(f"wandb/offline-run-*/files/{path}")) for _, path in sent]
    assert [step for step, _ in sent] == [np.max(Image.open(file)) for file in files] == [1, 2, 3]
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("anyrank").experiment_id])
    stored = (tmp_path / "store").glob(f"*/{run.info.run_id}/artifacts/images/*.png")
    assert sorted(np.max(Image.open(path)) for path in stored) == [1, 2, 3]


def test_all_usual_forms_give_the_same_picture():
    pixels = torch.randint(256, (5, 3, 6, 7), dtype=torch.uint8)
    expected = pixels[0].permute(1, 2, 0).numpy()
    forms = [pixels[0], pixels[:1], pixels[0] / 255, expected, expected[::-1][::-1] / 255]
    for form in [*forms, Image.fromarray(expected)]:
        assert np.array_equal(to_picture(form), expected)
    assert np.array_equal(to_picture(pixels), make_grid(pixels, nrow=3).permute(1, 2, 0))
    assert np.array(to_picture(torch.tensor([[-1, torch.nan, 2]]))).tolist() == [[0, 0, 255]]


@pytest.mark.parametrize(
    "image", ["a.png", torch.zeros(5), torch.zeros(2, 6, 7), torch.zeros(1).expand(9000, 9000)]
)
def test_what_is_no_picture_is_refused(image):
    with pytest.raises(UserError, match="log_image"):
        to_picture(image)


@pytest.mark.parametrize("name", ["", "../up", "a/../b", "/root", "<b>", "a" * 61, "a\n", 3])
def test_a_name_stays_inside_the_folder(name):
    with pytest.raises(UserError, match="cannot name a folder"):
        check_name(name)
