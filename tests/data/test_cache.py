import errno
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import time

import numpy as np
import pytest

from anyrank.data import cache as cache_module
from anyrank.data.cache import Cache
from tests.support import wait_until

SIZE, TYPES = 10_000, {"values": "u1", "empty": "f4"}
fork = multiprocessing.get_context("fork")


def entry(cache, number, before=lambda: None, nbytes=SIZE):
    def fill(files):
        files["values"].write(bytes([number]) * (SIZE // 2))
        before()
        files["values"].write(bytes([number]) * (SIZE // 2))
        return {"number": number}

    found = cache.entry("test", number, TYPES, fill, nbytes)
    assert found.summary == {"number": number}
    assert found.arrays["values"].tolist() == [number] * SIZE
    return found


def kept(folder):
    return sorted(path.read_bytes()[0] for path in folder.glob("test-*/values"))


@pytest.fixture
def cache(tmp_path):
    return Cache((tmp_path / "cache",), 2.5 * SIZE)


def test_an_entry_is_filled_once_and_again_if_it_is_damaged(cache, tmp_path):
    fills = []
    for damaged in (None, None, "values", "summary.json"):
        for path in tmp_path.glob(f"cache/*/{damaged}"):
            os.truncate(path, 7)
        entry(cache, 1, lambda: fills.append(1))
    assert (len(fills), kept(tmp_path / "cache")) == (3, [1])


def test_eviction_takes_the_oldest_entry_that_is_not_in_use_and_nothing_else(cache, tmp_path):
    folder = tmp_path / "cache"
    (mine := folder / "test-mine" / "summary.json").parent.mkdir(parents=True)
    mine.write_bytes(bytes(3 * SIZE))
    for number in (1, 2, 1):
        entry(cache, number)
        time.sleep(0.02)  # File times are coarse.
    in_use = entry(cache, 3)
    assert kept(folder) == [1, 3]
    for number in (4, 5, 6):
        entry(cache, number)
    assert kept(folder) == [3, 6]
    del in_use
    entry(cache, 7)
    assert kept(folder) == [6, 7] and mine.exists()


def test_deleting_the_cache_takes_nothing_from_a_job_or_its_workers(cache, tmp_path):
    found = entry(cache, 1)
    entry(cache, 2, lambda: shutil.rmtree(tmp_path / "cache"))
    for reader in (found, pickle.loads(pickle.dumps(found))):
        np.testing.assert_array_equal(reader.tensor("values"), np.ones(SIZE))


def test_a_full_or_unusable_disk_gives_the_same_values(cache, tmp_path, monkeypatch):
    faults = [OSError(errno.ENOSPC, "full")] * 2  # In the cache, and in the temporary folder.

    def fail():
        if faults:
            raise faults.pop()

    entry(cache, 1, fail)
    assert not faults and not list(tmp_path.glob("cache/*/"))
    (tmp_path / "file").touch()
    entry(Cache((tmp_path / "file" / "cache", tmp_path / "other"), SIZE), 2)
    assert kept(tmp_path / "other") == [2]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    entry(Cache((), 0), 3)
    with pytest.raises(OSError, match="no room"):
        entry(cache, 4, nbytes=2**60)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_filler_that_dies_or_stalls_holds_nobody_up(cache, tmp_path, monkeypatch, fate):
    filler = fork.Process(target=entry, args=[cache, 1, lambda: signal.raise_signal(fate)])
    filler.start()
    try:
        wait_until(lambda: list(tmp_path.glob("cache/*/empty")))
        monkeypatch.setattr(cache_module, "_STALLED_AFTER_S", 60 if fate == signal.SIGKILL else 0.3)
        entry(cache, 1)
        if fate == signal.SIGSTOP:
            wait_until(lambda: os.kill(filler.pid, signal.SIGCONT) or not filler.is_alive())
            assert filler.exitcode == 0
    finally:
        filler.kill()
        filler.join(60)
    assert len(list(tmp_path.glob("cache/*/"))) == 1


def test_a_process_waits_for_the_one_that_fills_its_entry(cache, tmp_path):
    filler = fork.Process(target=entry, args=[cache, 1, lambda: time.sleep(0.3)])
    filler.start()
    wait_until(lambda: list(tmp_path.glob("cache/*/empty")))
    entry(cache, 1, pytest.fail)
    filler.join(60)
    assert filler.exitcode == 0
