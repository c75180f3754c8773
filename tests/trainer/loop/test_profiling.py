"""A run says where its time goes."""

import re
import time

from torch.utils.data import default_collate

from anyrank.trainer.loop import profiling
from tests.plain import own


def slowly(samples):
    time.sleep(0.1 * (len(samples) == 3))
    return default_collate(samples)


def test_a_run_that_waits_for_data_says_so_once_and_its_profile_shows_it(
    train, caplog, monkeypatch
):
    monkeypatch.setattr(profiling, "_LEAST_WAIT_S", 0.2)
    job = own("Small", "Table", "trainer.batch_size=3", "trainer.max_steps=10")
    train(*job, f"data.collate._target_={__name__}.slowly", "trainer.profile=true")
    assert caplog.text.count("Raise data.num_workers") == 1
    assert float(re.search(r"waiting for data +([\d.]+)", caplog.text)[1]) >= 1
