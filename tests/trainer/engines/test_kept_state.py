"""State is saved, handed from phase to phase and checked, or else it is refused by name."""

import re
import sys
from functools import partial

import keeping
import lab
import pytest
import splitting
import torch
from rewinding import rewind
from torch.nn import functional as F

import anyrank
import anyrank.models
from anyrank.general_util.errors import UserError
from tests.plain import ENGINES, assert_has_weights, batches, own, plain_loop, whole
from tests.support import assert_identical, extended, history_of, weights_of

UNCUT = "trainer.micro_batch_size=null"
SAVED = ["trainer.checkpoint_every=2", "trainer.keep_checkpoints=9"]


def config(model="lab.Small", task=None, *more):
    named = ["task=custom", f"task._target_=keeping.{task}"] if task else []
    return own("Small", "Table", f"model._target_={model}", *named, *SAVED, *more)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def assert_resumes_exactly(train, overrides):
    run = train(*overrides)
    rewind(run.path, 2, resumed := run.path.with_name(f"{run.path.name}-resumed"))
    assert train(*overrides, f"run_dir={resumed}").record["attempts"][1]["start_step"] == 2
    assert_identical(resumed, run.path)
    return run


def test_a_librarys_object_and_a_large_new_tensor_are_resumed(train):
    run = assert_resumes_exactly(train, config("keeping.Banked", "Metered", UNCUT))
    assert_has_weights(run.path, plain_loop(keeping.Banked, lab.Table(), keeping.Metered().step))


def test_what_cannot_be_saved_is_refused_only_if_the_loss_depends_on_it(train):
    with pytest.raises(UserError, match=r"depends on task\.factors"):
        train(*config("lab.Small", "Cycling", UNCUT))
    assert_resumes_exactly(train, config("lab.Small", "Cycling", UNCUT, "+task.uses=false"))


@pytest.mark.parametrize("bitwise", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("task", ["Rewinding", "Enclosing"])
def test_state_behind_a_state_dict_or_in_a_closure_is_that_of_the_plain_loop(train, task, bitwise):
    options = config("lab.Small", task, UNCUT, f"trainer.bitwise={bitwise}")
    run = assert_resumes_exactly(train, options)
    assert_has_weights(run.path, plain_loop(lab.Small, lab.Table(), getattr(keeping, task)().step))


def test_a_state_dict_that_loses_an_iterators_place_is_refused(train):
    with pytest.raises(UserError, match=r"depends on task\.factors"):
        train(*config("lab.Small", "Rewinding", UNCUT, "+task.forgets=true"))


@pytest.mark.parametrize("note", ["flag", "length"])
def test_a_cache_that_cannot_be_saved_is_made_again_whatever_notes_it(train, note):
    assert_resumes_exactly(train, config("keeping.Caching", None, UNCUT, f"+model.note={note}"))


def test_an_optimizers_tensors_outside_its_state_are_refused(train):
    options = [word for word in config("lab.Small", None, UNCUT) if not word.startswith("optim")]
    options += ["optimizer=custom", "optimizer._target_=keeping.Momentum", "optimizer.lr=0.1"]
    with pytest.raises(UserError, match="Momentum keeps tensors in velocities"):
        train(*options, "+optimizer.registers=false")
    assert_resumes_exactly(train, [*options, "+optimizer.registers=true"])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_buffer_trains_resumes_and_loads(train, layout):
    run = assert_resumes_exactly(
        train, config("keeping.Smoothing", None, f"+model.layout={layout}")
    )
    expected = plain_loop(partial(keeping.Smoothing, layout), lab.Table(), cross_entropy)
    inputs = whole(lab.Table())[0]
    torch.testing.assert_close(anyrank.load_model(run)(inputs), expected(inputs))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_buffer_that_changes_is_resumed(train, layout):
    options = config("keeping.Rewiring", None, f"+model.layout={layout}", UNCUT)
    run = assert_resumes_exactly(train, options)
    expected = plain_loop(partial(keeping.Rewiring, layout), lab.Table(), cross_entropy).eval()
    inputs = whole(lab.Table())[0]
    torch.testing.assert_close(anyrank.load_model(run)(inputs), expected(inputs))


def in_turns(first, second):
    entries = ",".join(f"{{name:{name},match:['{name}.*']}}" for name in (first, second))
    return config(
        "keeping.translator", "KeepsItsFakes", f"phases=[{entries}]", f"+task.first={first}"
    )


def plain_turns():
    torch.manual_seed(0)
    model, task = keeping.translator(), keeping.KeepsItsFakes()
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    optimizers = {phase: sgd(part.parameters()) for phase, part in model.items()}
    for batch in batches(lab.Table()):
        for phase, optimizer in optimizers.items():
            model.zero_grad()
            task.step(model, batch, phase).backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("cut", [UNCUT, "trainer.micro_batch_size=3", "trainer.bitwise=true"])
def test_each_micro_batch_gets_what_an_earlier_phase_kept_of_it(train, cut):
    run = assert_resumes_exactly(train, [*in_turns("generator", "critic"), cut])
    assert_has_weights(run.path, plain_turns())


def test_training_through_a_graph_of_an_earlier_phase_is_refused(train):
    with pytest.raises(UserError, match=r"critic keeps task\.fake for a later phase"):
        train(*in_turns("critic", "generator"), UNCUT)


@pytest.mark.parametrize("inside", ["deque", "closure"])
def test_tensors_in_a_deque_or_a_closure_are_handed_over_or_refused(train, inside):
    task = ["task._target_=keeping.HidesItsFakes", f"+task.inside={inside}"]
    assert_has_weights(train(*in_turns("generator", "critic"), *task).path, plain_turns())
    with pytest.raises(UserError, match="for a later phase that trains through it"):
        train(*in_turns("critic", "generator"), *task, UNCUT)


def test_what_a_phase_keeps_for_later_steps_is_refused_where_the_batch_is_cut(train):
    options = [*in_turns("generator", "critic"), "+phases.0.every=2", "trainer.max_steps=2"]
    with pytest.raises(UserError, match=r"keeps task\.fake for another, .* last micro-batch's"):
        train(*options)
    assert train(*options, UNCUT).status == "finished"


def test_a_number_that_a_phase_keeps_of_its_samples_is_refused_where_the_batch_is_cut(train):
    options = [*in_turns("generator", "critic"), "task._target_=keeping.KeepsANumber"]
    with pytest.raises(UserError, match=r"keeps task\.weight for another, .* last micro-batch's"):
        train(*options, "+task.follows_samples=true")
    assert train(*options, "+task.follows_samples=false", "+phases.0.every=2").status == "finished"


def test_functions_among_an_inner_optimizers_settings_are_there_on_resuming(train):
    options = [word for word in config("lab.Small", None, UNCUT) if not word.startswith("optim")]
    options += ["optimizer=custom", "optimizer._target_=keeping.Shaping", "optimizer.lr=0.1"]
    assert_resumes_exactly(train, options)


def test_views_of_a_tensor_follow_it_after_resuming(train):
    assert_resumes_exactly(train, config("lab.Small", "Viewing", UNCUT))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_check_leaves_no_trace_in_a_sparse_buffer_or_a_renormed_table(train, monkeypatch):
    checked = weights_of(train(*config("keeping.Fading")).path)
    monkeypatch.setattr("anyrank.trainer.engines.cut_check.CutCheck.before_step", lambda *_: None)
    torch.testing.assert_close(checked, weights_of(train(*config("keeping.Fading")).path))


def test_a_kept_graph_that_is_only_logged_is_not_refused(train):
    run = train(*in_turns("critic", "generator"), "task._target_=keeping.LogsItsFakes")
    assert run.metrics["test/generator/size"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", extended("zero3")])
def test_a_sharded_model_that_no_trial_can_run_is_still_watched(on_ranks, tmp_path, engine):
    right = config("keeping.Untriable", None, UNCUT, "task=classification", *ENGINES[engine])
    errors = on_ranks(2, {"right": right, "writing": [*right, "+model.writes=true"]})
    assert errors["right"] is None
    assert "changes the parameter 0.weight" in errors["writing"]
    assert_has_weights(tmp_path / "right", plain_loop(lab.Small, lab.Table(), cross_entropy))


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["ddp", extended("fsdp")])
def test_ranks_take_sparse_buffers_and_kept_tensors(on_ranks, tmp_path, engines):
    jobs = {"sparse": config("keeping.Smoothing"), "kept": in_turns("generator", "critic")}
    jobs |= {"kept-whole": [*jobs["kept"], UNCUT], "metered": config("lab.Small", "Metered", UNCUT)}
    jobs["rewinding"] = config("lab.Small", "Rewinding", UNCUT)
    errors = on_ranks(2, {name: [*job, *ENGINES[engines]] for name, job in jobs.items()})
    assert "changes task.meter.total" in errors.pop("metered")
    assert errors == dict.fromkeys(errors)
    expected = plain_loop(keeping.Smoothing, lab.Table(), cross_entropy)
    inputs = whole(lab.Table())[0]
    torch.testing.assert_close(anyrank.load_model(tmp_path / "sparse")(inputs), expected(inputs))
    for name in ("kept", "kept-whole"):
        assert_has_weights(tmp_path / name, plain_turns())
    expected = plain_loop(lab.Small, lab.Table(), keeping.Rewinding().step)
    assert_has_weights(tmp_path / "rewinding", expected)


def test_a_loss_that_fails_on_the_checks_parts_is_not_taken_for_a_mean(train):
    fours = ["data.train._target_=keeping.Fours", "~data.test", "trainer.micro_batch_size=8"]
    with pytest.raises(UserError, match="no mean over samples"):
        train(*config("lab.Small", "in_fours", "+task.reduction=sum", *fours))
    with pytest.raises(UserError, match=r"(?s)cannot be checked.*shape.*trainer\.approximate"):
        train(*config("lab.Small", "in_eights", *fours))
    run = train(*config("lab.Small", "in_fours", "+task.reduction=mean", *fours))
    assert_has_weights(run.path, plain_loop(lab.Small, keeping.Fours(), cross_entropy))


def test_a_users_model_in_the_folder_of_the_built_in_ones_is_checked(train, tmp_path, monkeypatch):
    (folder := tmp_path / "models").mkdir()
    (folder / "added.py").write_text("from cuts import Centring\nclass Net(Centring): pass\n")
    monkeypatch.setattr(anyrank.models, "__path__", [*anyrank.models.__path__, str(folder)])
    try:
        with pytest.raises(UserError, match="no mean over samples"):
            train(*config("anyrank.models.added.Net", None, "task=classification"))
    finally:
        sys.modules.pop("anyrank.models.added", None)


@pytest.fixture
def with_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32s_rounding_is_no_fault_and_hides_none(train, with_tf32):
    model, batch = keeping.Rounding(), whole(lab.Table())
    in_threes = torch.cat([model(part) for part in batch[0].split(3)])
    assert not torch.allclose(model(batch[0]), in_threes, rtol=1e-4)
    options = ["optimizer.lr=0.001", "trainer.max_epochs=2"]
    assert train(*config("keeping.Rounding", None, *options)).status == "finished"
    assert torch.get_float32_matmul_precision() == "high"
    with pytest.raises(UserError, match="no mean over samples"):
        train(*config("keeping.Rounding", "slightly_summed", *options))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["clip", extended("read")])
def test_a_callback_under_zero_3_is_right_or_refused(on_ranks, tmp_path, way):
    def touching(way):
        callback = f"+callbacks.touch={{_target_:keeping.Touching,way:{way}}}"
        return config("lab.broad", None, callback, UNCUT, *ENGINES["zero3"], "trainer.max_steps=2")

    errors = on_ranks(2, {"right": touching("call"), "refused": touching(way)})
    assert errors["right"] is None
    assert re.search(r"the parameter (0\.bias|2\.weight), .*ZeRO 3", errors["refused"])
    expected = plain_loop(lab.broad, lab.Table(), cross_entropy, steps=2)[2].weight.norm().item()
    logged = [v for line in history_of(tmp_path / "right") for k, v in line.items() if "norm" in k]
    assert logged[-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_fsdp_refuses_a_kept_graph_only_if_a_later_phase_trains_through_it(on_ranks, tmp_path):
    scored = [*in_turns("generator", "critic"), "task._target_=splitting.ScoresItsFakes"]
    jobs = {"scored": scored, "trained": in_turns("critic", "generator")}
    errors = on_ranks(2, {name: [*job, "engine=fsdp"] for name, job in jobs.items()})
    assert errors["scored"] is None
    assert_has_weights(tmp_path / "scored", plain_turns())
    assert "for a later phase that trains through it" in errors["trained"]


@pytest.mark.slow
@pytest.mark.extended
def test_fsdp_runs_hooks_on_gradients(on_ranks, tmp_path):
    base = config("splitting.Hidden", None, "engine=fsdp")
    jobs = {does: [*base, f"+model.does={does}"] for does in ("mask", "accumulated")}
    errors = on_ranks(2, jobs | {"late": [*base, "+callbacks.mask._target_=splitting.Masking"]})
    assert "up.weight has a hook" in errors.pop("accumulated")
    assert errors == dict.fromkeys(errors)
    expected = plain_loop(partial(splitting.Hidden, "mask"), lab.Table(), cross_entropy)
    for name in errors:
        assert_has_weights(tmp_path / name, expected)


@pytest.mark.slow
@pytest.mark.extended
def test_a_split_model_is_checked_in_training_mode_without_a_trace(on_ranks, tmp_path):
    plan = ["dist.tensor_parallel=2", "tensor_plan.column=[up]", "tensor_plan.row=[down]"]
    base = config("splitting.Hidden", None, UNCUT, *plan)
    jobs = {does: [*base, f"+model.does={does}"] for does in ("centre", "noise", "hook", "mask")}
    for task in ("Penalised", "Fading"):
        jobs[task] = [*base, "task=custom", f"task._target_=splitting.{task}"]
    errors = on_ranks(2, jobs)
    assert errors["noise"] is errors["Fading"] is None
    assert "changes what the model computes before down" in errors["centre"]
    assert "uses a split layer's weights" in errors["Penalised"]
    assert "has a hook" in errors["hook"]
    assert "has a hook" in errors["mask"]
    expected = plain_loop(splitting.Hidden, lab.Table(), splitting.Fading().step)
    assert_has_weights(tmp_path / "Fading", expected)
