"""What people do to run folders by accident."""

import json
import os
import shutil

import pytest

import anyrank
from anyrank.general_util.errors import RunError, UserError
from anyrank.trainer.runs.checkpoint import checkpoint_path, open_checkpoint, saved_steps
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import own
from tests.support import SMOOTH, assert_identical, run_command, weights_of

CONFIG = [*SMOOTH, "trainer.max_epochs=2", "trainer.log_every=1", "trainer.ema=0.5"]


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference(*CONFIG), tmp_path / "run")


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_run_whose_folder_goes_away_fails_and_says_so(train, tmp_path, is_moved):
    mover = (
        f"+callbacks.m={{_target_:lab.MovingHouse,to:{tmp_path / 'moved' if is_moved else 'null'}}}"
    )
    with pytest.raises(RunError, match="was moved or deleted during the run"):
        train(*own("Small", "Table", mover, "trainer.checkpoint_every=1"))
    assert [path.name for path in tmp_path.iterdir()] == (["moved"] if is_moved else [])
    if is_moved:
        assert run_command("resume", tmp_path / "moved") == 0
        assert_identical(tmp_path / "moved", train(*own("Small", "Table")).path)


@pytest.mark.parametrize("name", ["model.safetensors", "ema.safetensors"])
@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_damaged_final_weights_are_refused_and_written_again(finished, reference, name, damage):
    sound = (finished / name).read_bytes()
    (finished / name).write_bytes(
        sound[:-1] + (bytes([sound[-1] ^ 1]) if damage == "flipped" else b"")
    )
    with pytest.raises(UserError, match=r"damaged.\n.*anyrank resume"):
        anyrank.load_model(finished, "ema" if "ema" in name else "final")
    with pytest.raises(UserError, match="damaged"):
        anyrank.train([*CONFIG, f"init_from={finished / name}", f"run_dir={finished}-next"])
    assert run_command("resume", finished) == 0
    assert (finished / name).read_bytes() == sound
    assert_identical(finished, reference(*CONFIG))


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize("content", [b"", b'{"status": "fini', b"\0" * 99, None])
def test_a_damaged_record_is_rebuilt(finished, reference, capsys, has_copy, content):
    expected = open_run(finished)
    (finished / "run.json").unlink() if content is None else (finished / "run.json").write_bytes(
        content
    )
    if not has_copy:
        (finished / ".run-copy.json").unlink()
    assert run_command("evaluate", finished) == 0
    printed = capsys.readouterr().out
    assert "rebuilt from the checkpoints" in printed
    assert json.loads(printed.splitlines()[-1])["test/loss"] == expected.metrics["test/loss"]
    assert run_command("resume", finished) == 0
    record = json.loads((finished / "run.json").read_text())
    for key in ("status", "step", "metrics", "best_step", "data", "choices", "checksums"):
        assert record[key] == expected.record[key]
    assert_identical(finished, reference(*CONFIG))


def test_lost_lines_are_mentioned_and_abandoned_files_removed(finished, capsys):
    lines = (finished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (finished / "metrics.jsonl").write_text("".join(lines[:3]) + lines[3][:9])
    dead, alive = (
        finished / f".partial-{pid}-model.safetensors" for pid in (2**22 + 1, os.getppid())
    )
    dead.touch()
    alive.touch()
    assert run_command("resume", finished, "trainer.max_steps=11", "trainer.max_epochs=3") == 0
    assert "lost stay missing" in capsys.readouterr().out
    assert [line["step"] for line in open_run(finished).history()] == [1, 2, 3, 11, 11]
    assert (dead.exists(), alive.exists()) == (False, True)


def test_any_checkpoints_folder_gives_weights(finished, train):
    step = saved_steps(finished)[0]
    checkpoint = checkpoint_path(finished, step)
    stored = {
        k[6:]: v
        for part in open_checkpoint(checkpoint).parts(weights=True)
        for k, v in part.items()
    }
    assert not stored["9.weight"].equal(weights_of(finished)["9.weight"])
    assert anyrank.load_model(finished, str(checkpoint))[9].weight.equal(stored["9.weight"])
    run = train(*SMOOTH, f"init_from={checkpoint}", "optimizer.lr=0")
    assert weights_of(run.path)["9.weight"].equal(stored["9.weight"])
