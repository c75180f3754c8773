"""verify passes a sound experiment, and names the cause in one that is not."""

import json
import re

import pytest

from tests.plain import own
from tests.support import ANYRANK, SMALL

pytestmark = pytest.mark.slow
CHECKS = ("repeat", "resume", "micro_batches", "ranks")


def verified(spawn, overrides, status):
    output = spawn(*ANYRANK, "verify", *overrides).finish(status)
    return output, json.loads(output.splitlines()[-1])


def test_a_model_with_batch_norm_passes(spawn, tmp_path):
    output, verdicts = verified(spawn, [*SMALL, "model=pyramidnet", "model.depth=8"], 0)
    assert verdicts == dict.fromkeys(CHECKS, True)
    assert re.search("BatchNorm.* held still", output)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "holding", "diagnosis"),
    [
        (
            own("with_layer", "Table", "+model.layer=Noise"),
            [],
            r"forward pass differed first, at step 1, in 1 \(Noise\).\n.*unseeded generator",
        ),
        (
            own("with_layer", "Table", "+model.layer=Annealed"),
            ["repeat"],
            r"pass differed first, at step 3, in 1 \(Annealed\).\n.*state outside state_dict",
        ),
        (
            own(
                "Small",
                "Table",
                "task=custom",
                "task._target_=lab.Mixing",
                "trainer.micro_batch_size=9",
                "trainer.batch_size=18",
                "trainer.approximate=true",
            ),
            ["repeat", "resume", "ranks"],
            r"update differed first, at step 1, in \d.*\n.*mixes samples without combine",
        ),
    ],
    ids=["generator", "state", "loss"],
)
def test_each_cause_is_diagnosed(spawn, overrides, holding, diagnosis):
    output, verdicts = verified(spawn, overrides, 1)
    assert verdicts == {check: check in holding for check in CHECKS}
    assert re.search(diagnosis, output), output
