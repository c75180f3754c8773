"""A step asks no more of a GPU than the plain loop does: in waits, operators and memory."""

import json
import sys
import threading
from collections import Counter

import lab
import on_device
import pytest
import torch
from rewinding import rewind
from torch.nn import functional as F
from torch.utils.data import DataLoader

from anyrank.trainer.loop import auto
from tests import standin
from tests.plain import own
from tests.support import USER_CODE, assert_agree, assert_identical, free_port, run_command

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
counted = pytest.mark.skipif(not standin.IS_ACTIVE, reason="a real GPU counts nothing")
CUDA = ["trainer.device=cuda", "trainer.micro_batch_size=null"]
WEIGHTS = [0.5, 4.0, 1.0]


def config(model, data="Rows", *more):
    splits = [f"data.{split}._target_=on_device.{data}" for split in ("train", "test")]
    return own("Small", "Table", f"model._target_={model}", *splits, *CUDA, *more)


def callback(name):
    return f"+callbacks.{name.lower()}._target_=on_device.{name}"


def by_kind(counts):
    totals = Counter()
    for (kind, *_), count in counts.items():
        totals[kind] += count / 4  # Four steps are counted.
    return totals


def counts_of_plain_loop(model, dataset, loss_of):
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1, 0.9, weight_decay=0.01, fused=True)
    counts = sys.modules["standin"].counts
    for step, batch in zip(range(10), DataLoader(dataset, 16, pin_memory=True), strict=False):
        if step == 6:
            counts.clear()
        batch = torch.utils._pytree.tree_map(lambda t: t.cuda(non_blocking=True), batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return Counter(counts)


@counted
@pytest.mark.parametrize("kind", ["classes", "weighted", "torch's loss", "tokens"])
def test_a_step_never_waits_and_adds_few_operators(train, kind):
    weight = torch.tensor(WEIGHTS, device="cuda") if kind in ("weighted", "torch's loss") else None
    options = {
        "weighted": ["task=classification", f"+task.weight={WEIGHTS}"],
        "torch's loss": [
            *["task=custom", "task._target_=torch.nn.CrossEntropyLoss"],
            f"+task.weight={WEIGHTS}",
        ],
    }.get(kind, [])
    measuring = [callback("Counts"), "trainer.precision=bf16", "trainer.log_every=50"]
    if kind == "tokens":
        train(*config("on_device.Transformer", "tokens", *measuring))
        plain = on_device.Transformer(), on_device.tokens(), on_device.next_token_loss
    else:
        train(*config("lab.Small", "Rows", *options, *measuring))
        plain = lab.Small(), on_device.Rows(), lambda m, b: F.cross_entropy(m(b[0]), b[1], weight)
    ours, theirs = by_kind(on_device.Counts.latest), by_kind(counts_of_plain_loop(*plain))
    assert [key for key in on_device.Counts.latest if key[0] == "wait"] == []
    assert theirs["kernel"] > 10
    assert ours["kernel"] <= theirs["kernel"] + 15


@counted
def test_weighted_classes_of_data_that_lies_on_the_device_are_counted_without_waiting(train):
    images = ["data.train_size=192", "data.test_size=8", "data.image_size=12", "trainer.plot=false"]
    weighted = ["task=classification", f"+task.weight={[1, 2] * 5}", "trainer.batch_size=16"]
    train(*images, *weighted, *CUDA, "trainer.max_epochs=1", callback("Counts"))
    assert by_kind(on_device.Counts.latest).keys() == {"kernel"}


def test_batches_from_workers_are_pinned_off_the_training_thread(train, monkeypatch):
    threads, pin = Counter(), torch.Tensor.pin_memory

    def noting(tensor):
        threads[threading.current_thread() is threading.main_thread()] += 1
        return pin(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", noting)
    train(*config("lab.Small", "Rows", "data.num_workers=1"))
    assert threads.keys() == {False}


def test_evaluation_needs_no_more_memory_than_training(train):
    sizes = ["trainer.micro_batch_size=2", "trainer.max_steps=2", "+data.test.size=32"]
    train(
        *config("on_device.Spacious", "Rows", *sizes, "trainer.approximate=true", callback("Peaks"))
    )
    assert 2**21 < on_device.Peaks.evaluation <= on_device.Peaks.training


@pytest.mark.two_gpus
def test_sharded_engines_gather_in_bf16_and_hold_no_whole_copy(spawn, on_ranks, tmp_path):
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [spawn(sys.executable, USER_CODE / "torchs_fsdp.py", RANK=n, **place) for n in (0, 1)]
    for rank in ranks:
        rank.finish()
    measuring = ["task=custom", "task._target_=on_device.Measured", callback("Report")]
    measuring += ["trainer.precision=bf16", "trainer.max_steps=6", "+data.test.size=4"]
    zero = ["engine=deepspeed", "engine.zero_stage=3"]
    # Otherwise DeepSpeed would keep a model of this size whole.
    for key in ("stage3_max_reuse_distance", "stage3_prefetch_bucket_size"):
        zero.append(f"+engine.config.zero_optimization.{key}=0")
    layouts = {
        "fsdp": ["engine=fsdp"],
        "zero": zero,
        "convolving": [*zero, "+model.convolves=true"],
    }
    jobs = {n: config("on_device.wide", "Rows", *measuring, *own) for n, own in layouts.items()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    measured = {n: json.loads((tmp_path / n / "measured.json").read_text()) for n in [*jobs, "."]}
    gathered = {name: sum(own["gathered"].values()) for name, own in measured.items()}
    parameters = sum(parameter.numel() for parameter in on_device.wide().parameters())
    assert measured["fsdp"]["held"] <= 1.1 * measured["."]["held"]
    assert gathered["fsdp"] == pytest.approx(gathered["."], rel=0.1)
    assert measured["fsdp"]["reduced"] == measured["."]["reduced"]
    assert measured["fsdp"]["reduced"].keys() == {"float"}
    for name in ("zero", "convolving"):
        assert measured[name]["held"] < parameters  # A bf16 copy has two bytes for each.
        assert gathered[name] == pytest.approx(gathered["."], rel=0.1)
        assert measured[name]["reduced"].keys() <= {"float"}


@pytest.mark.parametrize("kind", ["expanded", "sparse"])
def test_tensors_that_cannot_be_pinned_reach_the_device(train, reference, kind):
    collate = ["data.collate._target_=on_device.odd_batch", f"+data.collate.kind={kind}"]
    options = config("on_device.Densifying", "Odd", *collate)
    assert_agree(train(*options).path, reference(*options, "trainer.device=cpu"), world_size=1)


@pytest.mark.parametrize(
    "options",
    [
        ["+data.train.device=cuda", "+data.test.device=cuda"],
        [callback("Following")],
        ["model._target_=on_device.Remembering"],
        ["task=custom", "task._target_=on_device.Scaling"],
        ["model._target_=stateful.Halved", "+model.dtype=float16", "trainer.precision=fp16"],
    ],
    ids=["dataset", "callback", "extra state", "task", "fp16 weights"],
)
def test_what_lies_on_the_device_resumes_there_twice(train, tmp_path, options):
    options = config("lab.Small", "Odd", "trainer.checkpoint_every=1", *options)
    latest = unbroken = train(*options, "trainer.keep_checkpoints=3").path
    for step in (1, 2):
        rewind(latest, step, latest := tmp_path / f"resumed{step}")
        train(*options, "trainer.keep_checkpoints=3", f"run_dir={latest}")
        assert_identical(latest, unbroken)
    assert run_command("evaluate", latest) == 0


@pytest.mark.parametrize(
    ("model", "precision", "reason"),
    [
        ("lab.Small", "bf16", None),
        ("on_device.Probable", "fp32", "binary_cross_entropy"),
        ("on_device.Pinned", "fp32", "fails a trial on the CPU"),
    ],
)
def test_auto_says_why_it_stays_in_fp32(train, capfd, monkeypatch, model, precision, reason):
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    run = train(*config(model, "Odd", "trainer.precision=auto"))
    assert (run.status, run.record["choices"]["precision"]) == ("finished", precision)
    lines = [line for line in "".join(capfd.readouterr()).splitlines() if "in fp32, since" in line]
    assert [reason in line for line in lines] == [True] * bool(reason)


@pytest.fixture
def flags():
    matmul = torch.backends.cuda.matmul
    yield matmul
    matmul.allow_tf32 = False
    matmul.fp32_precision = "none"


@pytest.mark.parametrize("way", ["function", "attribute"])
def test_a_users_tf32_holds_in_training_evaluation_and_prediction(train, tmp_path, flags, way):
    if way == "function":
        torch.set_float32_matmul_precision("high")
    else:
        flags.fp32_precision = "tf32"
    folder = train(*config("on_device.Flags", "Odd")).path
    assert on_device.Flags.seen == ("tf32", "tf32", True)
    for use in (
        lambda: run_command("evaluate", folder),
        lambda: run_command(
            "predict", folder, "test", "--output", tmp_path / "rows.csv", "--device=cuda"
        ),
    ):
        on_device.Flags.seen = None
        assert use() == 0
        assert on_device.Flags.seen == ("tf32", "tf32", True)
    train(*config("on_device.Flags", "Odd", "trainer.deterministic=true"))
    assert "tf32" not in on_device.Flags.seen
    assert flags.fp32_precision == "tf32"


def test_cudnn_stops_tuning_where_shapes_keep_changing(train):
    sizes = ["trainer.batch_size=1", "+data.train.size=12", "+data.test.size=1"]
    train(*config("on_device.Flags", "Growing", *sizes))
    assert on_device.Flags.seen[2] is False
