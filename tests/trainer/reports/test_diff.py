import json
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.diff import diff
from anyrank.trainer.reports.report import report
from tests.support import REGRESSION, ROOT, history_of, snapshot, weights_of

FORMAT_1 = ROOT / "tests/fixtures/run-v1"


def compared(a, b):
    text = diff(a, b)
    return text, json.loads(text.splitlines()[-1], parse_constant=pytest.fail)


def test_two_real_runs_part_where_their_rates_do(train):
    common = [
        *REGRESSION,
        "trainer.log_every=1",
        "scheduler=multistep",
        "trainer.batch_size=32",
        "trainer.max_epochs=5",
    ]
    a = train(*common, "scheduler.milestones=[5]").path
    b = train(*common, "scheduler.milestones=[4]").path
    before = snapshot(a.parent)
    text, result = compared(a, b)
    lines = zip(history_of(a), history_of(b), strict=True)
    gaps = {name: (w - weights_of(b)[name]).abs().max().item() for name, w in weights_of(a).items()}
    assert result == {
        "config": {"scheduler.milestones": [[5], [4]]},
        "first_step": next(ours["step"] for ours, theirs in lines if ours != theirs),
        "weights": pytest.approx(max(gaps.values())),
    }
    assert "part at step 9, and are the same up to step 8" in text
    assert text.split("Weights:")[1].splitlines()[1].split()[0] == max(gaps, key=gaps.get)
    assert snapshot(a.parent) == before

    # Training lines are means since the line before, so these have other values at one step.
    short = ["trainer.batch_size=10", "trainer.max_epochs=2"]
    often, seldom = (train(*REGRESSION, *short, f"trainer.log_every={n}").path for n in (1, 3))
    expected = {"config": {"trainer.log_every": [1, 3]}, "first_step": None, "weights": 0}
    assert compared(often, seldom)[1] == expected


def test_an_edit_between_two_seeds_is_named_and_flags_their_mean(train, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    runs = []
    for seed, activation in enumerate(["ReLU", "Tanh"]):
        (tmp_path / "project/layers.py").write_text(f"ACTIVATION = '{activation}'\n")
        runs.append(train(*REGRESSION, f"seed={seed}").path)
    assert "files that differ: layers.py\n" in diff(*runs)
    assert "Runs of different code are averaged" in report(runs, tmp_path)


def test_an_unfinished_format_1_run_is_compared_at_the_step_that_both_saved(tmp_path):
    other = shutil.copytree(FORMAT_1, tmp_path / "other")
    shutil.rmtree(other / "checkpoints/step-000000006")
    record = json.loads((other / "run.json").read_text()) | {"status": "interrupted", "step": 4}
    record["data"]["fingerprint"] = "changed"
    record["attempts"][0]["versions"]["torch"] = "2.7.1"
    record["attempts"].append({**record["attempts"][0], "world_size": 2, "start_step": 2})
    (other / "run.json").write_text(json.dumps(record))
    lines = (other / "metrics.jsonl").read_text().splitlines(keepends=True)
    (other / "metrics.jsonl").write_text("".join(lines[:4]) + lines[4][:20])
    text, result = compared(FORMAT_1, other)
    assert result == {"config": {}, "first_step": None, "weights": 0}
    for expected in (
        "interrupted (at step 4 of 6",
        "identical (at step 4)",
        "torch: 2.14.1 -> 2.7.1",
        "world_size: 1 -> 1, then 2",
        "-> changed",
    ):
        assert expected in text

    (other / "checkpoints/step-000000004/tensors-00000.safetensors").write_bytes(b"torn")
    text, result = compared(FORMAT_1, other)
    assert "Weights: cannot be read" in text and result["weights"] is None


@pytest.mark.parametrize(
    ("theirs", "largest"),
    [
        ({"w": torch.tensor([1.0, 2.5], dtype=torch.bfloat16)}, 0.5),
        ({"w": torch.tensor([1.0, math.nan])}, sys.float_info.max),
        ({"w": torch.tensor([1.0, 2.0, 3.0])}, None),
        ({"w": torch.tensor([1.0, 2.0]), "head": torch.ones(1)}, None),
    ],
)
def test_weights_that_do_not_correspond_never_look_equal(write_run, theirs, largest):
    a, b = write_run(), write_run()
    save_file({"w": torch.tensor([1.0, 2.0])}, a / "model.safetensors")
    save_file(theirs, b / "model.safetensors")
    text, result = compared(a, b)
    assert result["weights"] == largest
    assert "identical" not in text


def test_any_config_gives_valid_json_and_printable_text(write_run):
    a = write_run({"model.x": math.inf, "model.tag": "\x1b[2J", "model.new": None, "model.n": 1})
    text, result = compared(a, write_run({"model.x": 1.5, "model.n": "1"}))
    changes = {"model.x": ["inf", 1.5], "model.tag": ["\x1b[2J", None], "model.n": [1, "1"]}
    assert result == {"config": changes, "first_step": None, "weights": None}
    assert text.replace("\n", "").isprintable()


def test_a_folder_that_is_no_run_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"is not a run folder: it has no run\.json"):
        diff(FORMAT_1, tmp_path)


def test_data_differs_by_its_checksums_and_not_by_what_a_release_notes_of_it(write_run):
    data = {"fingerprint": "f", "checksums": {"val: rows": "a"}, "table": {"inputs": []}}
    first = write_run(data=data)
    same = write_run(data=data | {"table": {"inputs": [], "blank_share": 0.0}})
    other = write_run(data=data | {"checksums": {"val: rows": "b"}})
    assert "Data: the same" in compared(first, same)[0]
    assert "Data: different\n  val: rows: a -> b" in compared(first, other)[0]
