import csv
import json
import signal

import feeding
import pytest
import torch
import torch.nn.functional as F
from rewinding import rewind
from torch.utils.data import DataLoader

import anyrank
from anyrank.trainer.cli import _dispatch as command
from anyrank.trainer.runs.stored_run import open_run
from tests.orders import epochs_of, feed_of, mixing, on, side_by_side, trained_on
from tests.plain import assert_has_weights, whole
from tests.support import (
    ANYRANK,
    TRAIN,
    assert_agree,
    assert_identical,
    extended,
    history_of,
    weights_of,
)

LANES = ["data.lanes=4", "trainer.max_steps=45"]
SAVING = ["trainer.checkpoint_every=5", "trainer.keep_checkpoints=99"]


def shards(lanes):
    return [feeding.Shards(lane, lanes) for lane in range(lanes)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_a_length_trains_as_in_torchs_loader(train, workers):
    run = train(*on("Sized", "trainer.max_epochs=2", f"data.num_workers={workers}"))
    assert_has_weights(run.path, trained_on(epochs_of(DataLoader(feeding.Sized(), 16), 2)))
    assert [line["step"] for line in history_of(run.path) if "test/loss" in line] == [3, 6]


def test_drop_last_drops_a_streams_short_batch(train):
    run = train(*on("Opaque", "trainer.max_steps=5", "data.drop_last=true"))
    loader = DataLoader(feeding.Opaque(), 16, drop_last=True)
    assert_has_weights(run.path, trained_on(epochs_of(loader, 3), 5))


@pytest.mark.parametrize("lanes", [3, 5])
def test_lanes_that_end_unevenly_give_each_sample_once_an_epoch_and_say_so(train, lanes):
    run = train(*on("Stateful", f"data.lanes={lanes}", "trainer.max_steps=60"))
    shares = {3: [5, 5, 6], 5: [3, 3, 3, 3, 4]}[lanes]
    assert_has_weights(run.path, trained_on(side_by_side(shards(lanes), shares), 60))
    log = (run.path / "train.log").read_text()
    assert all(text in log for text in ("has ended after step", "begins again", "loads its state"))


def test_a_stream_that_has_changed_behind_its_first_samples_is_not_resumed(
    train, tmp_path, monkeypatch
):
    keys = on("Editable", "trainer.max_steps=12", *SAVING)
    rewind(train(*keys).path, 10, tmp_path / "again")
    monkeypatch.setenv("EDIT", "1")
    with pytest.raises(anyrank.RunError, match="does not give the samples that it gave"):
        train(*keys, f"run_dir={tmp_path / 'again'}")
    assert (
        train(*keys, f"run_dir={tmp_path / 'again'}", "data.allow_changed=true").status
        == "finished"
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (on("Opaque"), "Set trainer.max_steps"),
        (on("Opaque", "trainer.max_steps=2", "trainer.max_epochs=1"), "cannot be counted"),
        (on("Opaque", "+data.train.size=0", *LANES[1:]), "has no samples"),
        (on("Opaque", *LANES), "take `lane` and `lanes`"),
        (on("IgnoresLanes", *LANES), "lanes 0 and 1 of data.train give the same"),
        (on("Shards", "data.lanes=17"), "exceeds trainer.batch_size"),
        (on("Sized", "+data.train.claims=30"), "is 30, and it gives 41"),
        (on("Sized", "+data.train.claims=64", "+data.train.size=65"), "is 64, and it gives more"),
        (on("Shards", *LANES, "data.val_fraction=0.1"), "val_fraction has no effect on a stream"),
        (on("Shards", *LANES, "data.train_size=9"), "train_size has no effect on a stream"),
        (on("Shards", *LANES, "data.shuffle=true"), "shuffle has no effect on a stream"),
        (on("Shards", *LANES, "data.sampler._target_=feeding.endless"), "sampler has no effect"),
        (on("Opaque", *LANES[1:], "data.drop_last=true", "trainer.batch_size=42"), "no batch"),
        (on("Failing", "+data.train.stalls=true", "dist.timeout_s=1", *LANES[1:]), "stalled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_that_cannot_be_right_is_refused_with_its_cause(keys, message):
    with pytest.raises(anyrank.RunError, match=message):
        list(feed_of(*keys)[0].batches(0, 45))


def test_a_stream_that_is_given_twice_is_refused(train):
    with pytest.raises(anyrank.RunError, match="overlaps"):
        train(*on("Opaque", *LANES[1:], "data.val._target_=feeding.Opaque"))


NAMED = [
    "+data.val.rows={_target_:feeding.Rows,first:1000,size:23}",
    "+data.val.live={_target_:feeding.Opaque,first:2000,size:70}",
]


def test_each_named_set_is_scored_chosen_by_evaluated_and_predicted(train, tmp_path, capsys):
    run = train(*on("Rows", *NAMED, "trainer.max_epochs=2", "optimized_metric=val/rows/loss"))
    model = anyrank.load_model(run)
    for name, rows in (("rows", feeding.Rows(1000, 23)), ("live", feeding.Rows(2000, 70))):
        inputs, targets = whole(rows)
        loss = F.cross_entropy(model(inputs), targets).item()
        assert run.metrics[f"val/{name}/loss"] == pytest.approx(loss, abs=1e-6)
        assert run.metrics[f"val/{name}/count"] == len(rows)
    assert (run.record["optimized_metric"], run.record["optimized_mode"]) == (
        "val/rows/loss",
        "min",
    )
    assert command(["evaluate", str(run.path)]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(run.metrics)
    assert (
        command(["predict", str(run.path), "val/live", "--output", str(tmp_path / "out.csv")]) == 0
    )
    with open(tmp_path / "out.csv", encoding="utf-8-sig") as file:
        predicted = [(int(line["input"]), int(line["label"])) for line in csv.DictReader(file)]
    assert predicted == list(enumerate(model(inputs).argmax(1).tolist()))
    assert command(["report", str(run.path.parent)]) == 0
    assert "val/live/acc" in capsys.readouterr().out


def test_max_eval_batches_ends_a_held_out_stream(train):
    limits = ["trainer.max_eval_batches=2", "trainer.eval_batch_size=9", "trainer.max_steps=1"]
    assert train(*on("Rows", *NAMED, *limits)).metrics["val/live/count"] == 18


KINDS = {
    "weighted": on("Rows", "+data.train.noise=0.1", "data.sampler._target_=feeding.balanced"),
    "budget": on("Rows", "data.batch_sampler._target_=feeding.Budget", "trainer.max_epochs=3"),
    "mixture": mixing("data.weights={web:1,code:0.3,books:2}", noise=0.1),
    "lanes": on("Drawing", "data.lanes=4", *NAMED, "data.transform._target_=feeding.jitter"),
    "opaque": on("Opaque"),
}
KINDS = {name: [*keys, "trainer.max_steps=11", *SAVING] for name, keys in KINDS.items()}
KINDS["lanes"] += ["data.eval_transform._target_=torch.nn.Identity", "trainer.max_steps=40"]


@pytest.mark.parametrize("workers", [0, extended(2)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_resumes_bit_for_bit_whatever_the_workers(
    train, reference, tmp_path, kind, workers
):
    first = reference(*KINDS[kind])
    rewind(first, 20 if kind == "lanes" else 5, tmp_path / "again")
    again = train(*KINDS[kind], f"run_dir={tmp_path / 'again'}", f"data.num_workers={workers}")
    assert_identical(again.path, first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (3, []),
        extended(2, ["data.num_workers=2"]),
        extended(2, ["trainer.micro_batch_size=3", "engine=fsdp"]),
        extended(2, ["engine=deepspeed", "engine.zero_stage=3"]),
        extended(4, ["dist.pipeline_parallel=2"]),
    ],
)
def test_every_kind_agrees_on_any_number_of_ranks(on_ranks, reference, tmp_path, ranks, more):
    jobs = {kind: [*keys, *more] for kind, keys in KINDS.items()}
    jobs["moved"] = [f"from={reference(*KINDS['lanes'])}:20", *jobs["lanes"]]
    splitting = {
        "sampler": on("Rows", "data.sampler._target_=feeding.by_rank"),
        "stream": on("ByRank", *LANES[1:], "data.allow_changed=true"),
        "shuffled": on("ByRank", *LANES[1:], "+data.train.shuffles=true"),
    }
    errors = on_ranks(ranks, jobs | splitting)
    assert all("anyrank splits each batch" in errors.pop(name) for name in splitting)
    assert errors == dict.fromkeys(jobs)
    for name in jobs:
        expected = open_run(reference(*KINDS.get(name, KINDS["lanes"])))
        run = open_run(tmp_path / name)
        assert_agree(run.path, expected.path, world_size=ranks, engine=run.record["engine"])
        assert run.metrics == pytest.approx(expected.metrics, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], extended(["+data.train.stalls=true", "dist.timeout_s=90"])])
def test_a_lane_that_fails_ends_all_ranks(spawn, keys):
    """Ending a stalled worker takes five seconds, which must fit in a tenth of the time-out."""
    failing = on("Failing", "data.lanes=2", "data.num_workers=1", "dist.nproc=2", *LANES[1:], *keys)
    output = spawn(*TRAIN, *failing, "run_dir=run").finish("failure", seconds=180)
    assert ("has stalled" if keys else "the shard is gone") in output


@pytest.mark.slow
@pytest.mark.parametrize("kind", [extended(kind) for kind in KINDS])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_survives_a_kill_bit_for_bit(spawn, tmp_path, kind, workers):
    keys = [
        *KINDS[kind],
        f"data.num_workers={workers}",
        "task=custom",
        "task._target_=zoo.tripwire",
    ]
    keys = [key for key in keys if key != "task=classification"] + ["dist.nproc=2"]
    spawn(*TRAIN, *keys, "run_dir=whole").finish()
    spawn(*TRAIN, *keys, "run_dir=killed", TRIP="1 8 SIGKILL").finish("failure")
    assert "Resuming from step" in spawn(*TRAIN, *keys, "run_dir=killed").finish()
    assert_identical(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.slow
def test_a_shuffled_datasets_stream_is_killed_and_loses_no_row_on_other_ranks(spawn, tmp_path):
    import pyarrow.parquet

    (folder := tmp_path / "shards").mkdir()
    for shard in range(4):
        table = pyarrow.table({"number": range(shard * 160, shard * 160 + 160)})
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet")
    keys = [
        *("model=custom", "model._target_=feeding.Tally", "task=custom", "data=custom"),
        *("task._target_=feeding.Counts", "data.train._target_=feeding.parquet", "data.lanes=2"),
        *(f"+data.train.folder={folder}", "optimizer=sgd", "optimizer.lr=16", "scheduler=constant"),
        *("optimizer.momentum=0", "optimizer.weight_decay=0", "trainer.batch_size=16"),
        *(
            "trainer.max_steps=40",
            "trainer.plot=false",
            "trainer.device=cpu",
            "run_dir=run",
            *SAVING,
        ),
    ]
    offline = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "cache"}
    spawn(*TRAIN, *keys, KILL_AT=27, **offline).finish(-signal.SIGKILL)
    output = spawn(*TRAIN, *keys, "dist.nproc=2", **offline).finish()
    assert "Resuming from step 25" in output
    assert torch.equal(weights_of(tmp_path / "run")["seen"], torch.ones(640))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lanes", *(extended(kind) for kind in ("budget", "mixture"))])
def test_fork_and_replay_find_the_samples_of_any_step(reference, tmp_path, capsys, kind):
    first, step = reference(*KINDS[kind]), "22" if kind == "lanes" else "7"
    assert command(["fork", str(first), "--step", step, f"run_dir={tmp_path / 'fork'}"]) == 0
    assert_identical(tmp_path / "fork", first)
    assert (
        command(["replay", str(first), "--step", step, "--output", str(tmp_path / "replay")]) == 0
    )
    assert "differs" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("kind", [extended(kind) for kind in KINDS])
def test_verify_holds_for_every_kind(spawn, kind):
    assert "FAILS" not in spawn(*ANYRANK, "verify", *KINDS[kind]).finish()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lanes", extended("budget")])
def test_on_a_gpu_the_samples_are_those_of_the_cpu(train, reference, kind):
    run = train(*KINDS[kind], "trainer.device=cuda")
    assert_agree(run.path, reference(*KINDS[kind]), world_size=1, tolerance=1e-4)
