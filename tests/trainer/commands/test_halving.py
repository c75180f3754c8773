"""Successive halving, against runs that were never paused."""

import json
from statistics import mean

import pytest
import yaml

from anyrank.general_util.errors import UserError
from anyrank.general_util.files import json_sha256
from anyrank.trainer.commands.halving import SameGoal, rungs_of
from anyrank.trainer.reports.report import report
from anyrank.trainer.runs.run_folder import Record
from anyrank.trainer.runs.stored_run import open_run
from tests.support import (
    ANYRANK,
    INTERRUPTED,
    SMOOTH,
    TRAIN,
    assert_identical,
    extended,
    snapshot,
    wait_until,
)

pytestmark = pytest.mark.slow

# Twelve steps in four epochs. Of the rungs at steps 4 and 6, the first has no evaluation.
BASE = [*SMOOTH, "data.train_size=48", "data.val_fraction=0.25", "data.test_size=8"]
BASE += ["trainer.max_epochs=4", "trainer.threads=1", "optimized_metric=val/loss"]
ACCIDENTS = "+callbacks.accident._target_=sweeping.Accident"
TORCHS_LINEAR = (
    "custom scheduler._target_=torch.optim.lr_scheduler.LinearLR "
    "+scheduler.start_factor=1.0 +scheduler.end_factor=0.0 +scheduler.total_iters=72"
)
THREE = [*TRAIN, "-m", *BASE, "optimizer.lr=0.001,0.3,0.03", "sweep.halving=3", "run_dir=s"]


def runs_in(folder):
    runs = [open_run(path.parent) for path in folder.glob("*/run.json")]
    return {(run.config["optimizer"]["lr"], run.config["seed"]): run for run in runs}


def fates(folder):
    return {key: (run.status, run.record["step"]) for key, run in runs_in(folder).items()}


def statuses(spawn):
    listed = json.loads(spawn(*ANYRANK, "status", "s", "--json").finish())
    return [(job["status"], job["step"], job["total_steps"]) for job in listed]


@pytest.mark.parametrize(
    ("asked", "rungs"),
    [
        ((27, 3), [(9, 9), (6, 4)]),
        ((27, 3, 2), [(9, 9), (6, 3), (4, 2)]),
        ((500, 3), [(9, 166), (6, 55), (4, 18), (3, 8)]),
        ((500, 2), [(9, 250), (6, 125), (4, 62), (3, 31), (2, 8)]),
        ((4, 3), [(3, 2)]),
        ((4, 3, 4), []),
        ((1, 3), []),
    ],
)
def test_no_rung_comes_before_a_ninth_and_several_finalists_go_on(asked, rungs):
    assert rungs_of(*asked) == rungs


def test_the_best_means_go_on_and_the_pruned_runs_can_be_finished(spawn, train, tmp_path):
    rates, seeds, folder = (0.001, 0.3, 0.03, 3.0), (0, 1), tmp_path / "s"
    # These runs are evaluated at both rungs anyway, and are too short for a forecast to differ.
    base = [*BASE, "scheduler=cosine", "trainer.eval_every=2"]
    whole = {
        (r, s): train(*base, f"optimizer.lr={r}", f"seed={s}").path for r in rates for s in seeds
    }

    def loss(rate, step):
        lines = [line for seed in seeds for line in open_run(whole[rate, seed]).history()]
        return mean(n["val/loss"] for n in lines if n["step"] == step and "val/loss" in n)

    first = sorted(rates, key=lambda rate: loss(rate, 4))
    winner, second = sorted(first[:2], key=lambda rate: loss(rate, 6))
    ends = {winner: ("finished", 12), second: ("pruned", 6)} | dict.fromkeys(
        first[2:], ("pruned", 4)
    )

    sweep = [*TRAIN, "-m", *base, "optimizer.lr=0.001,0.3,0.03,3.0", "seed=0,1", "run_dir=s"]
    halving = ["sweep.halving=2", "sweep.finalists=1"]
    output = spawn(*sweep, *halving, "sweep.parallel=2").finish()
    assert fates(folder) == {(rate, seed): ends[rate] for rate, seed in whole}
    assert "8 runs in 4 groups: 6 pruned, 2 finished" in output
    rows = report([folder], tmp_path / "report").splitlines()[4:8]
    assert [float(row.split()[1]) for row in rows] == [winner, second, *first[2:]]
    assert [row.split()[2] for row in rows] == ["2", "0", "0", "0"]
    assert [row.partition("2 pruned at step ")[2] for row in rows] == ["", "6", "4", "4"]

    before = {key: snapshot(run.path) for key, run in runs_in(folder).items()}
    spawn(*sweep, *halving).finish()
    assert {key: snapshot(run.path) for key, run in runs_in(folder).items()} == before
    spawn(*sweep).finish()
    for key, run in runs_in(folder).items():
        assert_identical(run.path, whole[key])


@pytest.mark.parametrize(
    "launch",
    [
        "dist.nproc=1",
        extended("dist.nproc=2"),
        extended("dist.nproc=2 engine=fsdp"),
        extended("dist.nproc=2 engine=deepspeed engine.zero_stage=3"),
        extended("dist.nproc=2 dist.pipeline_parallel=2"),
        pytest.param("trainer.device=cuda", marks=[pytest.mark.gpu, pytest.mark.extended]),
    ],
)
def test_a_pause_moves_no_plateau_patience_or_callback(spawn, tmp_path, launch):
    watching = ["scheduler=plateau", "scheduler.patience=0", "trainer.patience=3"]
    watching += ["trainer.ema=0.5", "+callbacks.diary._target_=lab.Diary", *launch.split()]
    spawn(*THREE, *watching).finish()
    ((rate, _), survivor), *others = sorted(
        runs_in(tmp_path / "s").items(), key=lambda item: item[1].status
    )
    assert [(run.status, run.record["step"]) for _, run in others] == [("pruned", 4)] * 2
    (rung,) = survivor.record["rungs"]
    assert {key.partition("/")[0] for key in rung["metrics"]} == {"val"}
    assert rung["metrics"]["val/count"] == 12
    spawn(*TRAIN, *BASE, *watching, f"optimizer.lr={rate}", "run_dir=whole").finish()
    assert_identical(survivor.path, tmp_path / "whole")
    for key in ("best_step", "stale_evaluations", "checksums"):
        assert survivor.record[key] == open_run(tmp_path / "whole").record[key]


@pytest.mark.parametrize(
    ("ranks", "scheduler"), [(1, "linear"), extended(2, "linear"), extended(1, TORCHS_LINEAR)]
)
def test_the_forecast_is_a_run_that_hurries_through_its_schedule(
    spawn, train, tmp_path, ranks, scheduler
):
    longer = [*BASE, "trainer.max_epochs=24", "trainer.eval_every=72"]
    longer += f"scheduler={scheduler}".split()
    sweep = ["optimizer.lr=0.3,0.001", "sweep.halving=3", f"dist.nproc={ranks}", "run_dir=s"]
    spawn(*TRAIN, "-m", *longer, *sweep).finish()
    (rate, _), survivor = min(runs_in(tmp_path / "s").items(), key=lambda item: item[1].status)
    assert sorted(fates(tmp_path / "s").values()) == [("finished", 72), ("pruned", 24)]
    if ranks == 1:
        assert_identical(survivor.path, train(*longer, f"optimizer.lr={rate}").path)
    hurried = ["scheduler=custom", "scheduler._target_=sweeping.hurried", "trainer.max_steps=26"]
    plain = train(*BASE, "trainer.max_epochs=24", *hurried, f"optimizer.lr={rate}")
    (rung,) = survivor.record["rungs"]
    expected = pytest.approx(plain.metrics["val/loss"], abs=1e-6)
    assert rung["forecast"]["val/loss"] == expected != rung["metrics"]["val/loss"]


@pytest.mark.parametrize(
    ("signal", "launcher"), [("SIGKILL", "basic"), extended("SIGTERM", "submitit_local")]
)
def test_a_signal_in_a_forecast_changes_no_winner_and_no_history(
    spawn, train, tmp_path, signal, launcher
):
    longer = [*BASE, "trainer.max_epochs=24", "trainer.micro_batch_size=null"]
    longer += ["trainer.eval_every=72", "+callbacks.accident._target_=sweeping.ForecastAccident"]
    sweep = [*TRAIN, "-m", *longer, "optimizer.lr=30,0.001", "sweep.halving=2", "run_dir=s"]
    first = spawn(*sweep, f"hydra/launcher={launcher}", ACCIDENT=f"lr-0.001 24 {signal}")
    if signal == "SIGTERM":
        first.finish(INTERRUPTED)
    (first if signal == "SIGKILL" else spawn(*sweep)).finish()
    assert (tmp_path / "struck").exists()
    assert fates(tmp_path / "s") == {(30, 0): ("pruned", 24), (0.001, 0): ("finished", 72)}
    survivor = runs_in(tmp_path / "s")[0.001, 0]
    assert_identical(survivor.path, train(*longer, "optimizer.lr=0.001").path)


def test_a_killed_job_is_tried_again_and_a_decision_of_the_last_release_stands(spawn, tmp_path):
    output = spawn(*THREE, ACCIDENTS, ACCIDENT="lr-0.001 2 kill-once").finish()
    runs = runs_in(tmp_path / "s")
    best = min(runs, key=lambda key: runs[key].record["rungs"][0]["forecast"]["val/loss"])
    assert best == (0.001, 0)
    assert "killed by SIGKILL" in output
    assert fates(tmp_path / "s") == dict.fromkeys(runs, ("pruned", 4)) | {best: ("finished", 12)}

    names = sorted(run.path.name for run in runs.values())
    key = json_sha256([3, 1, [(name, ["val/loss", "auto"]) for name in names], names])
    (tmp_path / "s/halving.json").write_text(json.dumps({key: [runs[0.3, 0].path.name]}))
    spawn(*THREE, ACCIDENTS).finish()
    assert fates(tmp_path / "s")[0.3, 0] == ("finished", 12)


def test_a_halved_sweep_keeps_its_metric(spawn, tmp_path):
    sweep = [word for word in THREE if not word.startswith("optimized_metric")]
    spawn(*sweep).finish()
    before = fates(tmp_path / "s")
    spawn(*sweep, "optimized_metric=val/acc", "optimized_mode=max").finish()  # The default.
    assert "other settings" in spawn(*sweep, "optimized_metric=val/loss").finish(2)
    pruned = ",".join(str(rate) for (rate, _), fate in before.items() if fate[0] == "pruned")
    sweep[sweep.index("optimizer.lr=0.001,0.3,0.03")] = f"optimizer.lr={pruned}"
    assert "Keep optimized_metric=val/acc" in spawn(*sweep, "optimized_metric=val/loss").finish(2)
    assert fates(tmp_path / "s") == before


def test_a_failed_or_diverged_job_ranks_last_and_the_decision_stands(spawn, tmp_path):
    sweep = [*THREE, "optimizer.lr=1e30,0.03,0.0001", "trainer.clip_grad_norm=null", ACCIDENTS]
    sweep.remove("optimizer.lr=0.001,0.3,0.03")
    spawn(*sweep, ACCIDENT="lr-0.03 2 raise").finish(1)
    expected = {1e30: "failed", 0.03: "failed", 0.0001: "finished"}
    assert {rate: run.status for (rate, _), run in runs_in(tmp_path / "s").items()} == expected
    spawn(*sweep).finish(1)
    assert {rate: run.status for (rate, _), run in runs_in(tmp_path / "s").items()} == expected


@pytest.mark.extended
def test_nothing_is_decided_when_all_jobs_fail(spawn, tmp_path):
    spawn(*THREE, ACCIDENTS, ACCIDENT="lr 1 raise").finish(1)
    assert {status for status, _ in fates(tmp_path / "s").values()} == {"failed"}
    spawn(*THREE, ACCIDENTS).finish()
    runs = sorted(
        runs_in(tmp_path / "s").values(), key=lambda r: r.record["rungs"][0]["metrics"]["val/loss"]
    )
    assert [run.status for run in runs] == ["finished", "pruned", "pruned"]


def test_a_killed_sweep_shows_as_dead_and_goes_on_with_the_same_decisions(spawn, train, tmp_path):
    sweep = [*THREE, ACCIDENTS, "trainer.log_every=1"]
    process = spawn(*sweep, ACCIDENT="lr-0.3 2 wait")
    wait_until((tmp_path / "waiting").exists)
    assert statuses(spawn) == [("paused", 4, 12), ("queued", 0, None), ("running", 2, 12)]
    table = report([tmp_path / "s"], tmp_path / "report")
    assert table.startswith("3 runs in 3 groups: 1 paused, 1 queued, 1 running")
    process.kill()
    assert statuses(spawn) == [("paused", 4, 12), ("queued", 0, None), ("dead", 2, 12)]
    spawn(*sweep).finish()
    whole = {
        rate: train(
            *BASE, ACCIDENTS, "trainer.log_every=1", "trainer.eval_every=4", f"optimizer.lr={rate}"
        )
        for rate in (0.001, 0.3, 0.03)
    }
    at_rung = {
        rate: next(n["val/loss"] for n in run.history() if "val/loss" in n)
        for rate, run in whole.items()
    }
    winner = min(at_rung, key=at_rung.get)
    assert fates(tmp_path / "s") == {
        (rate, 0): ("finished", 12) if rate == winner else ("pruned", 4) for rate in whole
    }
    for (rate, _), run in runs_in(tmp_path / "s").items():
        assert run.record["rungs"][0]["metrics"]["val/loss"] == at_rung[rate]
    assert (
        runs_in(tmp_path / "s")[winner, 0].record["checksums"] == whole[winner].record["checksums"]
    )
    assert list(tmp_path.glob("s/*/queued.json")) == []


@pytest.mark.extended
def test_a_survivor_keeps_the_code_that_it_began_with(spawn, tmp_path):
    (tmp_path / "mine.py").write_text("from zoo import Smooth\n")
    spawn(*THREE, ACCIDENTS, "model._target_=mine.Smooth", ACCIDENT="lr-0.03 4 edit").finish()
    assert "no Python" in (tmp_path / "mine.py").read_text()
    assert sorted(fates(tmp_path / "s").values()) == [
        ("finished", 12),
        ("pruned", 4),
        ("pruned", 4),
    ]


@pytest.mark.extended
def test_folds_count_as_one_config_and_reports_average_over_them(spawn, tmp_path):
    folds = ["data.val_fraction=null", "data.folds=2", "data.fold=0,1"]
    sweep = [*TRAIN, "-m", *BASE, *folds, "optimizer.lr=0.001,0.1", "sweep.halving=2", "run_dir=s"]
    spawn(*sweep).finish()
    runs = [open_run(path.parent) for path in tmp_path.glob("s/*/run.json")]
    by_rate = {
        rate: [r for r in runs if r.config["optimizer"]["lr"] == rate] for rate in (0.001, 0.1)
    }
    winner, loser = sorted(
        by_rate.values(),
        key=lambda own: mean(r.record["rungs"][0]["metrics"]["val/loss"] for r in own),
    )
    assert [run.status for run in (*winner, *loser)] == ["finished"] * 2 + ["pruned"] * 2
    lines = spawn(*ANYRANK, "report", "s", "--over", "data.fold").finish().splitlines()
    assert lines[0].startswith("4 runs in 2 groups")
    assert lines[4].split()[2:4] == ["2", f"{mean(run.metrics['val/loss'] for run in winner):.4f}"]
    assert "repeated" not in lines[4]


@pytest.mark.extended
def test_a_run_that_ends_before_a_rung_keeps_its_last_score(spawn, tmp_path):
    stopping = ["+callbacks.stop._target_=lab.Meddling", "+callbacks.stop.action=stop"]
    spawn(*THREE, *stopping).finish()
    assert set(fates(tmp_path / "s").values()) == {("finished", 2)}
    best = min(runs_in(tmp_path / "s").values(), key=lambda run: run.metrics["val/loss"])
    assert list(json.loads((tmp_path / "s/halving.json").read_text()).values()) == [
        [best.path.name]
    ]


@pytest.mark.extended
def test_added_values_join_the_runs_that_are_past_a_rung(spawn, tmp_path):
    sweep = [*TRAIN, "-m", *BASE, "sweep.halving=2", "run_dir=s"]
    spawn(*sweep, "optimizer.lr=0.001,0.03").finish()
    before = {key for key, (status, _) in fates(tmp_path / "s").items() if status == "finished"}
    spawn(*sweep, "optimizer.lr=0.001,0.03,0.1,3", "sweep.finalists=1").finish()
    runs = runs_in(tmp_path / "s").values()
    scores = {
        n["metrics"]["val/loss"]: r for r in runs for n in r.record["rungs"] if n["step"] == 6
    }
    assert scores[min(scores)].status == fates(tmp_path / "s")[before.pop()][0] == "finished"
    assert {run.status for run in runs} == {"finished", "pruned"}


@pytest.mark.extended
def test_a_search_gets_the_result_of_each_batchs_survivor(spawn, tmp_path):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=2", "hydra.sweeper.n_trials=4"]
    search += ["optimizer.lr=interval(0.001,0.5)", "sweep.halving=2", "run_dir=s"]
    spawn(*TRAIN, "-m", *BASE, *search).finish()
    finished = [run for run in runs_in(tmp_path / "s").values() if run.status == "finished"]
    best = yaml.safe_load((tmp_path / "s/optimization_results.yaml").read_text())
    assert len(finished) == 2
    assert best["best_value"] == min(run.metrics["val/loss"] for run in finished)


@pytest.mark.extended
@pytest.mark.parametrize("how", ["dist=slurm", "hydra/launcher=submitit_slurm"])
def test_halving_from_a_login_node(spawn, cluster, tmp_path, reference, how):
    spawn(*THREE, how, **cluster.env).finish()
    ((rate, _), survivor), *others = sorted(
        runs_in(tmp_path / "s").items(), key=lambda item: item[1].status
    )
    assert [(run.status, run.record["step"]) for _, run in others] == [("pruned", 4)] * 2
    assert len({attempt["slurm_job"] for attempt in survivor.record["attempts"]}) == 2
    assert_identical(survivor.path, reference(*BASE, f"optimizer.lr={rate}"))
    assert list(tmp_path.glob("s/*/queued.json")) == []


@pytest.mark.extended
def test_jobs_that_were_submitted_up_to_a_rung_are_finished_without_halving(
    spawn, cluster, tmp_path
):
    sweep = [*TRAIN, "-m", *BASE, "optimizer.lr=0.1,0.2", "dist=slurm", "run_dir=s"]
    first = spawn(*sweep, "sweep.halving=2", "dist.sbatch={hold:true}", **cluster.env)
    wait_until(lambda: first.output.count(": PENDING") == 2)
    first.kill()
    second = spawn(*sweep, **cluster.env)
    wait_until(lambda: second.output.count("already pending") == 2)
    for job in cluster.ask("squeue", "-h", "-o", "%i").split():
        cluster.ask("scontrol", "release", job)
    second.finish()
    assert set(fates(tmp_path / "s").values()) == {("finished", 12)}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.val_fraction=0", "needs a val split"),
        ("optimized_metric=test/loss", "ranks on validation data"),
        ("++task.label_smoothing=0,0.1 task=classification", "task.label_smoothing: 0 -> 0.1"),
        extended("task.weight=null,balanced", "does not measure the same thing"),
        extended("trainer.max_minutes=5", "would let the clock decide"),
        extended("sweep.halving=null sweep.finalists=2", "has no effect without halving"),
        extended("sweep.parallel=1,2", "sweep.parallel is for the whole sweep"),
        extended("sweep.halving=1", "sweep.halving must be from 2"),
        extended("dist=slurm dist.wait=false", "has to wait for them"),
        extended("hydra.sweeper.max_batch_size=2", "ranks all configs together"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_any_job(spawn, tmp_path, override, message):
    assert message in spawn(*THREE, *override.split()).finish(2)
    assert list(tmp_path.glob("s/*/")) == []


def test_only_scores_per_token_need_one_tokenizer():
    def rank(metric, tokenizers):
        goal = SameGoal()
        for name in tokenizers:
            run = Record(metrics={"val/perplexity": 2}, data={"text": {"tokenizer": name}})
            goal.check({"task": {}}, metric, run=run)

    rank("val/loss", "aa")
    rank("val/exact_match", "ab")
    with pytest.raises(UserError, match="tokenizer: a -> b"):
        rank("val/perplexity", "ab")


@pytest.mark.extended
def test_losses_per_token_of_other_tokenizers_are_not_ranked(spawn, tmp_path):
    from tests import chats

    base = chats.save_base(tmp_path / "base", "llama")
    chats.tokenizer(frame="<s> $A </s>").save_pretrained(tmp_path / "other")
    rows = chats.write_rows(tmp_path / "rows.jsonl", chats.chat_rows(24))
    job = chats.on_text(base, rows, "data.val_fraction=0.25", "trainer.max_steps=3")
    sweep = ["data.tokenizer=base,other", "sweep.halving=2", "run_dir=s"]
    assert "the same thing (tokenizer: " in spawn(*TRAIN, "-m", *job, *sweep).finish(2)
    assert not (tmp_path / "s/halving.json").exists()


def test_jobs_on_data_that_has_changed_are_not_ranked(spawn, tmp_path):
    def write(shift):
        rows = "".join(f"{n / 7},{n % 5 + shift + 0.5}\n" for n in range(60))
        (tmp_path / "t.csv").write_text(f"x,y\n{rows}")

    table = ["data=table", "data.path=t.csv", "data.target=y", "model=linear", "trainer.plot=false"]
    sweep = [*TRAIN, "-m", *table, "sweep.halving=3", "run_dir=s"]
    write(0)
    spawn(*sweep, "optimizer.lr=0.01,0.1").finish()
    write(1)
    assert "have changed" in spawn(*sweep, "optimizer.lr=0.01,0.1,0.05").finish(2)
    assert "val sets differ" in spawn(*sweep, "data.train_size=40,null", "run_dir=t").finish(2)
