"""Every engine and layout learns what one process learns."""

import itertools
import json

import pytest
import torch
import zoo

import anyrank
from anyrank.data.images import synthetic
from anyrank.general_util.errors import UserError
from anyrank.trainer.runs.checkpoint import checkpoint_path
from anyrank.trainer.runs.stored_run import open_run
from tests.plain import ENGINES, own
from tests.support import (
    ROOT,
    SMALL,
    SMOOTH,
    TRAIN,
    assert_agree,
    assert_identical,
    deepspeed,
    extended,
    weights_of,
)

pytestmark = pytest.mark.slow

NO_DROPOUT = [*SMOOTH, "+model.dropout=0.0"]
PLAN = ["tensor_plan.column=[6]", "tensor_plan.row=[9]"]
ONE_STEP = [*SMALL, "trainer.max_steps=1", "trainer.micro_batch_size=4", "trainer.clip_grad_norm=1"]
NET = [*ONE_STEP, "model.conv_dropout=0", "model.fc_dropout=0"]
PYRAMID = [*ONE_STEP, "model=pyramidnet", "model.depth=8"]
PROBE = "+callbacks.probe._target_=probes.Probe"


def probed(folder, ranks):
    return [json.loads((folder / f"probe-{rank}.json").read_text()) for rank in range(ranks)]


def assert_evaluated_exactly(folder):
    model = zoo.Smooth(1, 10).eval()
    model.load_state_dict(weights_of(folder), strict=True)
    test = synthetic.images(101, 1, 12, 1, 10)
    outputs = model((test.inputs.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    metrics = open_run(folder).metrics
    assert metrics["test/count"] == 101
    assert metrics["test/acc"] == (outputs.argmax(1) == test.targets).sum().item() / 101
    loss = torch.nn.functional.cross_entropy(outputs, test.targets).item()
    assert metrics["test/loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_dropout_augmentation_and_a_last_batch_of_one(
    spawn, tmp_path, reference, ranks
):
    spawn(*TRAIN, *SMOOTH, f"dist.nproc={ranks}", "run_dir=run").finish()
    assert_agree(tmp_path / "run", reference(), world_size=ranks)
    assert_evaluated_exactly(tmp_path / "run")


@pytest.mark.parametrize("model", [ONE_STEP, PYRAMID], ids=["net", "pyramidnet"])
def test_one_step_of_the_real_models_agrees_on_three_ranks(spawn, tmp_path, reference, model):
    spawn(*TRAIN, *model, "dist.nproc=3", "run_dir=run").finish()
    assert_agree(tmp_path / "run", reference(*model), world_size=3, tolerance=1e-6)


@pytest.mark.parametrize("stage", [extended(0), 1, extended(2), extended(3)])
def test_zero_agrees_and_deepspeeds_launcher_selects_it(spawn, tmp_path, reference, stage):
    launched = [*deepspeed(2), ROOT / "train.py"]
    command = launched if stage == 2 else [*TRAIN, "engine=deepspeed", "dist.nproc=2"]
    spawn(*command, *SMOOTH, f"engine.zero_stage={stage}", "run_dir=run").finish()
    assert_agree(tmp_path / "run", reference(), world_size=2, engine="deepspeed")
    assert_evaluated_exactly(tmp_path / "run")


def test_zero_3_offloads_recomputes_and_takes_a_users_json_without_a_compiler(
    spawn, tmp_path, reference
):
    extra = {"train_batch_size": "auto", "zero_optimization": {"reduce_bucket_size": 100}}
    extra |= {"steps_per_print": 1000, "_comment": "for two ranks"}
    (tmp_path / "ds.json").write_text(json.dumps(extra))
    engine = ["engine.zero_stage=3", "engine.offload=true", "engine.config_file=ds.json"]
    options = ["dist=deepspeed", "dist.nproc=2", "trainer.activation_checkpointing=true", PROBE]
    no_compiler = {"CC": "/none", "CXX": "/none", "TORCH_EXTENSIONS_DIR": tmp_path / "built"}
    spawn(*TRAIN, *SMOOTH, *engine, *options, "run_dir=run", **no_compiler).finish()
    assert_agree(tmp_path / "run", reference(), world_size=2, engine="deepspeed")
    assert not (tmp_path / "built").exists()
    expected = {"recomputed": True, "offloaded": ["optimizer", "param"]}
    assert probed(tmp_path / "run", 2) == [expected] * 2


LAYOUTS = {
    "tensor": (2, "ddp", ["dist.tensor_parallel=2"]),
    "pipeline": (2, "pipeline", ["dist.pipeline_parallel=2"]),
    "gpipe_named_recomputed": (
        3,
        "pipeline",
        [
            "dist.pipeline_parallel=3",
            "engine.schedule=gpipe",
            "engine.stages=[1,9]",
            "trainer.activation_checkpointing=true",
        ],
    ),
    "fsdp": (2, "fsdp", ["engine=fsdp"]),
    "fsdp_recomputed": (3, "fsdp", ["engine=fsdp", "trainer.activation_checkpointing=true"]),
    "data_tensor": (4, "ddp", ["dist.tensor_parallel=2"]),
    "data_tensor_zero": (
        4,
        "deepspeed",
        ["dist.tensor_parallel=2", "engine=deepspeed", "engine.zero_stage=1"],
    ),
    "data_pipeline": (4, "pipeline", ["dist.pipeline_parallel=2"]),
    "tensor_pipeline": (4, "pipeline", ["dist.tensor_parallel=2", "dist.pipeline_parallel=2"]),
}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_sharded_model_agrees_with_one_process(on_ranks, tmp_path, reference, ranks):
    # Micro-batches of 5 cut a batch of 12 unevenly, and the last batch is one sample.
    uneven = [*NO_DROPOUT, "trainer.micro_batch_size=5"]
    layouts = {name: rest for name, (count, *rest) in LAYOUTS.items() if count == ranks}
    jobs = {name: [*uneven, *PLAN, *layout, PROBE] for name, (_, layout) in layouts.items()}
    assert on_ranks(ranks, jobs) == dict.fromkeys(jobs)
    for name, (engine, layout) in layouts.items():
        recomputes = "trainer.activation_checkpointing=true" in layout
        assert {seen["recomputed"] for seen in probed(tmp_path / name, ranks)} == {recomputes}
        assert_agree(tmp_path / name, reference(*uneven), world_size=ranks, engine=engine)
        assert_evaluated_exactly(tmp_path / name)


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [(NET, 4, ["dist.tensor_parallel=2"]), (PYRAMID, 2, [])],
    ids=["net", "pyramidnet"],
)
@pytest.mark.extended
def test_the_real_models_are_cut_into_stages(spawn, tmp_path, reference, model, ranks, layout):
    options = [*layout, "dist.pipeline_parallel=2", f"dist.nproc={ranks}", "run_dir=run"]
    spawn(*TRAIN, *model, *options).finish()
    expected = {"world_size": ranks, "engine": "pipeline", "tolerance": 1e-6}
    assert_agree(tmp_path / "run", reference(*model), **expected)


@pytest.mark.parametrize(
    ("precision", "names"),
    [("fp16", "zero2 zero3 fsdp pipeline"), extended("fp16", "zero0"), extended("bf16", "zero3")],
)
def test_half_precision_scales_and_clips_as_one_process_does(
    on_ranks, tmp_path, reference, precision, names
):
    half = [*NO_DROPOUT, f"trainer.precision={precision}", "trainer.clip_grad_norm=0.1"]
    half.append("data.train_size=48")  # A lone sample overflows fp16, sooner on more ranks.
    layouts = ENGINES | {"pipeline": ["dist.pipeline_parallel=2"]}
    jobs = {name: [*half, *layouts[name]] for name in names.split()}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    torch.manual_seed(0)
    start, expected = zoo.Smooth(1, 10).state_dict(), weights_of(reference(*half))
    for job, name in itertools.product(jobs, ("0.weight", "9.weight")):
        actual = weights_of(tmp_path / job)[name]
        assert actual.dtype == torch.float32
        assert (actual - expected[name]).norm() < 0.05 * (expected[name] - start[name]).norm(), job


@pytest.mark.parametrize("name", ["zero2", extended("zero0"), extended("zero3")])
def test_zero_halves_the_loss_scale_where_a_step_overflows_and_resumes(on_ranks, tmp_path, name):
    config = own("Small", "Table", "task=custom", "task._target_=stateful.overflowing")
    config += ["trainer.precision=fp16", "trainer.checkpoint_every=2", *ENGINES[name]]
    jobs = {"run": config, "resumed": ["from=run:2", *config]}
    assert on_ranks(1, jobs) == dict.fromkeys(jobs)
    for job in jobs:
        manifest = json.loads((checkpoint_path(tmp_path / job, 3) / "manifest.json").read_text())
        assert manifest["values"]["loss_scale"] == {"scale": 2.0**13, "good_steps": 0}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dist.tensor_parallel=3", "dist.nproc=3"], "does not divide the 128 outputs of fc1"),
        (["dist.tensor_parallel=2", "dist.nproc=2", "tensor_plan.row=[]"], "must feed a row layer"),
    ],
    ids=["indivisible", "wrong_plan"],
)
def test_an_impossible_plan_is_refused_once_before_training(spawn, tmp_path, overrides, message):
    output = spawn(*TRAIN, *SMALL, *overrides, "run_dir=run").finish(2)
    assert output.count(message) == 1
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed engine.zero_stage=3"])
def test_sharding_a_model_that_uses_weights_outside_their_layers(
    spawn, tmp_path, reference, engine
):
    config = [*SMOOTH, "model._target_=zoo.Borrowing", "trainer.max_epochs=2"]
    options = [*f"engine={engine}".split(), "dist.nproc=2", "run_dir=run"]
    assert "Warning" not in spawn(*TRAIN, *config, *options).finish()
    assert_agree(tmp_path / "run", reference(*config), world_size=2, engine=engine.split()[0])


BITWISE = [*SMALL, "model=pyramidnet", "model.depth=8", "trainer.bitwise=true"]
BITWISE += ["trainer.micro_batch_size=2", "trainer.clip_grad_norm=1", "trainer.max_epochs=2"]


@pytest.mark.parametrize("ranks", [3, extended(2), extended(4)])
def test_bitwise_training_gives_the_same_bits_on_any_ranks(spawn, tmp_path, reference, ranks):
    spawn(*TRAIN, *BITWISE, f"dist.nproc={ranks}", "run_dir=run").finish()
    assert open_run(tmp_path / "run").record["world_size"] == ranks
    assert_identical(tmp_path / "run", reference(*BITWISE))


@pytest.mark.parametrize("backend", ["aot_eager", extended("inductor")])
def test_compiling_keeps_names_and_results(tmp_path, reference, monkeypatch, backend):
    real_compile, last_operations = torch.compile, []

    def watched_compile(model, **options):
        compiled = real_compile(model, backend=backend, **options)
        compiled.register_forward_hook(
            lambda _, __, out: last_operations.append(out.grad_fn.name())
        )
        return compiled

    monkeypatch.setattr(torch, "compile", watched_compile)
    run = anyrank.train(
        [*NO_DROPOUT, "data.train_size=48", "trainer.compile=true", f"run_dir={tmp_path}"]
    )
    assert_agree(run.path, reference(*NO_DROPOUT, "data.train_size=48"), world_size=1)
    assert last_operations == ["CompiledFunctionBackward"] * 12  # Micro-batches of 4.


def test_bitwise_fp16_takes_a_rank_without_samples(spawn, tmp_path, reference):
    config = [
        *SMOOTH,
        "trainer.bitwise=true",
        "trainer.precision=fp16",
        "trainer.micro_batch_size=12",
    ]
    spawn(*TRAIN, *config, "dist.nproc=2", "run_dir=run").finish()
    assert_identical(tmp_path / "run", reference(*config))


def test_fsdp_refuses_a_torch_whose_internals_are_untested(train, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.15.0.dev20270101"))
    with pytest.raises(UserError, match=r"(?s)FSDP's internals.*torch<2\.15"):
        train(*SMOOTH, "engine=fsdp")
