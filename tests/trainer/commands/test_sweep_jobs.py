"""What a sweep gives its jobs: their configs and their folders."""

import re
from itertools import product
from pathlib import Path

import pytest
import submitit

from anyrank.trainer.commands.sweep_jobs import SweepFolders
from anyrank.trainer.commands.sweep_runners import DirectRunner
from anyrank.trainer.config.compose import Composer
from tests.support import config_of, run_command


def test_a_sweeps_folder_follows_the_experiment_and_what_sets_a_job_apart():
    def folders(swept, *jobs):
        configs = [config_of(*job.split()) for job in jobs]
        values = [dict(word.split("=") for word in job.split()) for job in jobs]
        places = SweepFolders(Path("none"), swept).assign(configs, values, [{}] * len(jobs))
        return [folder.name for folder, *_ in places]

    (first,) = folders(["seed"], "seed=1")
    assert re.fullmatch(r"seed-1_[0-9a-f]{8}", first)
    assert folders(["seed"], "seed=2", "dist.nproc=2 seed=1 trainer.max_epochs=9")[1] == first
    modes = folders(["debug"], "debug=dry_run", "debug=profile")
    lengths = folders(["trainer.max_steps"], "trainer.max_steps=4", "trainer.max_steps=5")
    assert len({*modes, *lengths, *folders([], "trainer.max_steps=6")}) == 5


def test_an_error_while_running_jobs_is_not_taken_for_the_sweepers(tmp_path, monkeypatch):
    def broken(self, jobs):
        raise ValueError("from a job")

    monkeypatch.setattr(DirectRunner, "run", broken)
    with pytest.raises(ValueError, match="from a job"):
        run_command("train", "-m", "seed=0,1", f"run_dir={tmp_path}")


def test_variants_that_give_one_config_are_refused(tmp_path, capsys):
    (tmp_path / "variant").mkdir()
    for name in ("full", "same"):
        (tmp_path / f"variant/{name}.yaml").write_text("# @package _global_\nseed: 1\n")
    sweep = ["-m", "--config-dir", tmp_path, "+variant=full,same", f"run_dir={tmp_path / 'sweep'}"]
    assert run_command("train", *sweep) == 2
    assert "variant=full and variant=same give the same config" in capsys.readouterr().err


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The jobs of a sweep, none of which is run."""
    monkeypatch.setattr(DirectRunner, "begin_importing", lambda *_: None)
    monkeypatch.setattr(DirectRunner, "run", lambda _, jobs: found.extend(jobs) or [0] * len(jobs))
    monkeypatch.chdir(tmp_path)
    found = []
    (tmp_path / "conf/variant").mkdir(parents=True)
    texts = {"full": "trainer: {max_epochs: 5}", "small": "trainer: {max_epochs: 2}"}
    texts |= {"plain": "", "named": "task: {note: '${hydra:job.override_dirname}'}"}
    for name, text in texts.items():
        (tmp_path / f"conf/variant/{name}.yaml").write_text(f"# @package _global_\n{text}\n")

    def plan(words):
        status = run_command("train", "-m", "-cd", "conf", "trainer.device=cpu", *words.split())
        return found if status == 0 else status

    return plan


@pytest.mark.parametrize(
    ("fixed", "swept"),
    [
        # A pairing, an interpolation, and a default number of epochs that yields.
        (
            "+task.note=${seed}",
            "seed=1;2 model=linear;net trainer.max_steps=null;5 +variant=plain",
        ),
        ("model=convnet", "model.widths=[4,4];[8] +model.more={a:1};{b:2} +model.x=[1];2;null"),
        ("+variant=named", "seed=1;2"),
    ],
)
def test_each_job_has_the_config_that_it_has_alone(planned, fixed, swept):
    fixed = f"task=custom task._target_=zoo.tripwire {fixed}"
    jobs, composer = planned(f"{fixed} {swept.replace(';', ',')}"), Composer([Path("conf")])
    pairs = [word.split("=") for word in swept.split()]
    choices = list(product(*([f"{key}={v}" for v in values.split(";")] for key, values in pairs)))
    assert len({job.folder for job in jobs}) == len(choices)
    for job, chosen in zip(jobs, choices, strict=True):
        alone = composer.resolve(composer.compose(["trainer.device=cpu", *fixed.split(), *chosen]))
        assert job.config == alone | {"run_dir": str(job.folder)}


def test_zipped_keys_advance_together_and_are_crossed_with_the_others(planned):
    jobs = planned(
        "optimizer.lr=0.1,0.1,0.3 seed=0,1 +variant=full,small,full trainer.batch_size=range(2,5) "
        "sweep.zip=[trainer.batch_size,variant,optimizer.lr]"
    )
    found = [
        (s.optimizer["lr"], s.trainer.batch_size, s.trainer.max_epochs, s.seed)
        for s in (job.settings for job in jobs)
    ]
    together = [(0.1, 2, 5), (0.1, 3, 2), (0.3, 4, 5)]
    assert sorted(found) == [(*values, seed) for values in together for seed in (0, 1)]
    assert "optimizer.lr-0.3_seed-1_trainer.batch_size-4_variant-full" in jobs[-1].folder.name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seed=0,1 optimizer.lr=1,2,3 sweep.zip=[seed,optimizer.lr]", "seed has 2, optimizer.lr"),
        ("seed=0,1 optimizer.lr=1 sweep.zip=[seed,optimizer.lr]", "several values are: seed"),
        ("seed=range(3) trainer.log_every=1,2,0", "trainer.log_every must be at least 1"),
    ],
)
def test_a_mistake_in_any_job_is_refused_before_one_is_queued(planned, capsys, words, message):
    assert planned(words) == 2
    assert message in capsys.readouterr().err
    assert list(Path().glob("outputs/*/*/queued.json")) == []


def test_a_search_refuses_losses_that_do_not_compare(planned, capsys):
    pytest.importorskip("optuna")
    search = "hydra/sweeper=optuna hydra.sweeper.n_trials=2 data.val_fraction=0.1 "
    search += "task=classification +task.label_smoothing=interval(0,0.2) optimized_metric=val/"
    assert planned(f"{search}loss") == 2
    assert "the same thing (task.label_smoothing" in capsys.readouterr().err
    assert list(Path().glob("outputs/*/*/run.json")) == []


@pytest.mark.parametrize("repeats", ["seed=0,1", "data.fold=range(3) data.folds=3"])
def test_a_search_does_not_choose_a_seed_or_a_fold(planned, capsys, repeats):
    pytest.importorskip("optuna")
    assert planned(f"hydra/sweeper=optuna optimizer.lr=interval(0.1,1) {repeats}") == 2
    assert f"would take {repeats.partition('=')[0]} for a hyper" in capsys.readouterr().err


def test_hydras_launcher_waits_for_the_other_jobs_when_one_is_killed(planned, monkeypatch):
    def results(queued):
        awaited.append(queued.job_id)
        raise submitit.core.utils.UncompletedJobError("it was killed")

    awaited, array = [], [submitit.Job("none", number) for number in "12"]
    monkeypatch.setattr(submitit.AutoExecutor, "map_array", lambda *_: array)
    monkeypatch.setattr(submitit.Job, "results", results)
    assert planned("seed=0,1 hydra/launcher=submitit_local") == 1
    assert awaited == ["1", "2"]
