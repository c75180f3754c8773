from pathlib import Path

import pytest
from guarded import GUARDED

from anyrank.general_util.errors import UserError
from anyrank.trainer import cli
from anyrank.trainer.runs.stored_run import open_run


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-m", "hydra.sweep.subdir=${hydra.job.num}"], "add hydra.sweep.subdir=. "),
        (["-m", "hydra.sweep.subdir=${hydra.job.override_dirname}"], "add hydra.sweep.subdir=. "),
        (["-m", "hydra.sweep.dir=runs/${hydra.job.id}"], "does not number its jobs"),
        (["hydra.run.dir=runs/${hydra:job.num}"], "does not number its jobs"),
        (["-m", "+model.shard=${hydra:job.num}"], "sweep over the values"),
        (["hydra.run.dir=${paths.log_dir}/runs"], "cannot resolve hydra.run.dir"),
    ],
)
def test_hydras_folders_that_cannot_be_followed_are_refused_with_advice(
    project, capsys, words, advice
):
    try:
        assert cli._dispatch(["train", *GUARDED, *words]) == 2
        message = capsys.readouterr().err
    except UserError as error:
        message = str(error)
    assert advice in message
    assert not list(Path().iterdir())


def test_a_template_with_a_sweep_subdir_trains_a_single_run(command):
    folder = "hydra.run.dir=${hydra.runtime.cwd}/${hydra.job.name}/${hydra:runtime.choices.model}"
    command("train", *GUARDED, folder, "hydra.sweep.subdir=${hydra.job.num}")
    assert open_run(Path("anyrank/custom")).status == "finished"
