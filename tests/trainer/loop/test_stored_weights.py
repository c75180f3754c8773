import pytest
import torch
from safetensors.torch import load_file, save_file

import anyrank
from anyrank.trainer.runs.checkpoint import checkpoint_path, open_checkpoint
from anyrank.trainer.runs.stored_run import open_run
from anyrank.trainer.runs.weights import open_weights
from tests.support import SMOOTH, assert_agree, assert_identical


def test_every_kind_of_source_gives_the_same_weights(reference, tmp_path):
    run = open_run(reference())
    wanted, model = load_file(run.path / "model.safetensors"), anyrank.load_model(run)
    wrapped = {f"module.{name}": value for name, value in wanted.items()}
    save_file(wrapped, tmp_path / "wrapped.safetensors")
    torch.save({"state_dict": wrapped}, tmp_path / "wrapped.pt")
    last = checkpoint_path(run.path, run.stored.step)
    sources = [run, run.path, last, open_checkpoint(last), *tmp_path.glob("wrapped.*")]
    opened = [open_weights(source) for source in sources]
    opened += [open_weights(run, which) for which in ("final", "last", "best", str(last))]
    for weights in opened:
        torch.testing.assert_close(dict(weights.entries(model)), wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("which", "message"), [("ema", "trainer.ema"), ("elsewhere", "a checkpoint's folder")]
)
def test_weights_that_a_run_lacks_are_refused(reference, which, message):
    with pytest.raises(anyrank.RunError, match=message):
        open_weights(open_run(reference()), which)


@pytest.mark.slow
def test_ranks_without_a_shared_disk_get_rank_0s_weights(on_ranks, train, reference, tmp_path):
    tuned = [*SMOOTH, f"init_from={reference()}"]
    whole = [*tuned, "imports=[unshared_disk]", "trainer.checkpoint_every=2"]
    whole += ["trainer.keep_checkpoints=3"]
    jobs = {"whole": whole, "again": ["from=whole:2", *whole]}
    assert on_ranks(2, jobs) == dict.fromkeys(jobs)
    assert_agree(tmp_path / "whole", train(*tuned).path, world_size=2)
    assert_identical(tmp_path / "again", tmp_path / "whole")
