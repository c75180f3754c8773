import multiprocessing
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from torchvision import datasets

from anyrank.data.images import published as download
from anyrank.data.images.published import SETS, load_published
from anyrank.general_util.errors import UserError
from tests.data.images import archives
from tests.data.images.archives import assert_holds, md5, serving
from tests.support import wait_until

pytestmark = pytest.mark.timeout(120)

DIGITS = archives.samples((28, 28, 1), 10, counts=(200, 4))
FILES = archives.gzipped(archives.idx_files(DIGITS))
RESOURCES = [(name, md5(content)) for name, content in FILES.items()]
IMAGES = "train-images-idx3-ubyte.gz"
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def tiny_official_files(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for name in ("mnist", "fashion_mnist"):
        for file, checksum in RESOURCES:
            monkeypatch.setitem(SETS[name].downloads, file, checksum)


def load(root, mirror, name="mnist", timeout_s=30):
    return load_published(name, root, download=True, mirror=mirror, timeout_s=timeout_s)


def failure(root, mirror, **options):
    started = time.monotonic()
    with pytest.raises(UserError) as caught:
        load(root, mirror, **options)
    assert time.monotonic() - started < 10
    return str(caught.value)


def visible_files(root):
    files = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
    return [path for path in files if not any(part.startswith(".") for part in path.parts)]


@contextmanager
def loaders(root, mirror, count):
    """Each exits with 0 if it gets the digits."""

    def work():
        download.log.info = lambda *_: arrived.release()
        assert_holds(load(root, mirror), DIGITS)

    arrived = fork.Semaphore(0)
    processes = [fork.Process(target=work) for _ in range(count)]
    try:
        for process in processes:
            process.start()
        assert all(arrived.acquire(timeout=60) for _ in processes)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join(60)


@contextmanager
def dead_host(drops_packets):
    with socket.socket() as host, socket.socket() as filler:
        host.bind(("127.0.0.1", 0))
        if drops_packets:
            # With its queue full, the kernel ignores further attempts to connect.
            host.listen(0)
            filler.settimeout(5)
            filler.connect(host.getsockname())
        yield f"http://127.0.0.1:{host.getsockname()[1]}"


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")]
)
def test_idx_files_land_in_torchvisions_folder_and_are_fetched_once(tmp_path, name, folder):
    with serving(FILES) as server:
        assert_holds(load(tmp_path / "new", server.url, name), DIGITS)
        server.requests.clear()
        load(tmp_path / "new", server.url, name)
    assert server.requests == []
    names = [*FILES, *(file.removesuffix(".gz") for file in FILES)]
    assert set(visible_files(tmp_path)) == {Path("new", folder, "raw", file) for file in names}


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_downloaded_cifar_equals_what_torchvision_reads(tmp_path, monkeypatch, name, classes):
    source = getattr(datasets, name.upper())
    splits = archives.samples((32, 32, 3), classes)
    files = archives.cifar_python_files(name, splits)
    archive = archives.tar_gz(source.base_folder, files)
    sums = [(file, md5(content)) for file, content in files.items()]
    for file, checksum in sums:
        monkeypatch.setitem(SETS[name].pickles, file, checksum)
    monkeypatch.setitem(SETS[name].downloads, source.filename, md5(archive))
    monkeypatch.setattr(source, "train_list", sums[:-1])
    monkeypatch.setattr(source, "test_list", sums[-1:])
    monkeypatch.setattr(source, "_load_meta", lambda self: None)
    with serving({source.filename: archive}) as server:
        loaded = load(tmp_path, server.url + "/", name)
    assert_holds(loaded, splits)
    assert (source(tmp_path).data == loaded[0][0]).all()


def test_a_folder_can_be_the_mirror(tmp_path):
    archives.write_files(tmp_path / "mirror", FILES)
    assert_holds(load(tmp_path / "sets", (tmp_path / "mirror").as_uri()), DIGITS)


def test_download_false_never_tries(tmp_path):
    with serving(FILES) as server, pytest.raises(UserError, match="data=synthetic"):
        load_published("mnist", tmp_path, download=False, mirror=server.url, timeout_s=5)
    assert server.requests == []
    assert list(tmp_path.iterdir()) == []


def test_a_file_with_the_wrong_checksum_is_not_kept(tmp_path):
    with serving(FILES | {IMAGES: b"<html>Please sign in</html>"}) as server:
        assert f"{IMAGES} does not have the official MD5" in failure(tmp_path, server.url)
    assert visible_files(tmp_path) == []


@pytest.mark.parametrize("drops_packets", [False, True])
def test_without_a_network_the_user_learns_which_files_to_put_where(
    tmp_path, monkeypatch, drops_packets
):
    monkeypatch.setattr(download, "SILENCE_S", 0.3)
    with dead_host(drops_packets) as mirror:
        message = failure(tmp_path, mirror)
    for part in (*FILES, str(tmp_path / "MNIST" / "raw"), "data=synthetic"):
        assert part in message
    with serving(FILES) as server:
        assert_holds(load(tmp_path, server.url), DIGITS)


@pytest.mark.parametrize("trickle", [False, True])
def test_the_time_limit_holds_against_a_slow_server(tmp_path, trickle):
    with serving(FILES, slow=[IMAGES], trickle=trickle) as server:
        message = failure(tmp_path, server.url, timeout_s=0.5)
    assert ("download_timeout_s" if trickle else "timed out") in message
    assert visible_files(tmp_path) == []


def test_the_time_limit_holds_while_waiting_for_the_lock(tmp_path):
    with serving(FILES) as server, FileLock(tmp_path / "MNIST/raw/.anyrank.lock", timeout=5):
        assert "could not be acquired" in failure(tmp_path, server.url, timeout_s=0.2)
    assert server.requests == []


def test_an_unusable_root_or_mirror_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with serving(FILES) as server:
        assert "Not a directory" in failure(tmp_path / "file" / "sets", server.url)
    assert "unknown url type" in failure(tmp_path, "127.0.0.1/sets")


def test_concurrent_processes_download_once(tmp_path):
    with serving(FILES, slow=[IMAGES]) as server, loaders(tmp_path, server.url, 4) as processes:
        assert visible_files(tmp_path) == []
        server.hurry.set()
        wait_until(lambda: [process.exitcode for process in processes] == [0] * 4)
    assert sorted(server.requests) == sorted(FILES)


def test_a_killed_download_leaves_nothing_that_looks_complete(tmp_path):
    root = tmp_path / "sets"
    with serving(FILES, slow=[IMAGES]) as server:
        with loaders(root, server.url, 1):
            wait_until(lambda: server.requests)
        assert visible_files(root) == []
        server.hurry.set()
        assert_holds(load(root, server.url), DIGITS)
    assert list(root.rglob(f"*{IMAGES}*")) == [root / "MNIST" / "raw" / IMAGES]
