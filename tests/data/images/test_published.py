import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from anyrank.data.images.published import SETS, load_published
from anyrank.data.load import load_data
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from tests.data.images import archives
from tests.data.images.archives import assert_holds, gzipped, write_files
from tests.support import config_of

DIGITS = archives.samples((28, 28, 1), 10)
IDX = archives.idx_files(DIGITS)
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PHOTOS = {
    "cifar10": archives.samples((32, 32, 3), 10),
    "cifar100": archives.samples((32, 32, 3), 100, counts=(300, 4)),
}
PAGE = b"<!DOCTYPE html><html><body>403 Forbidden</body></html>"


def load(name, root):
    return load_published(name, root, download=False, mirror="http://127.0.0.1:1", timeout_s=1)


def refusal(name, root):
    with pytest.raises(UserError) as caught:
        load(name, root)
    cause, fix = str(caught.value).split("\n")
    return f"{cause} {fix}"


@pytest.mark.parametrize(
    ("name", "folder", "files"),
    [
        ("mnist", "MNIST/raw", IDX),
        ("mnist", "", gzipped(IDX)),
        ("mnist", "mnist", {k.replace("-idx", ".idx"): v for k, v in IDX.items()}),
        ("mnist", "", {f"{k}.gz": v for k, v in IDX.items()}),
        ("fashion_mnist", "FashionMNIST/raw", gzipped(IDX)),
        ("fashion_mnist", "fashion-mnist", IDX),
    ],
)
def test_idx_files_are_read_under_their_common_names(tmp_path, name, folder, files):
    write_files(tmp_path / folder, files)
    assert_holds(load(name, tmp_path), DIGITS)


@pytest.mark.parametrize(
    ("name", "folder", "files", "expected"),
    [
        ("mnist", "raw", IDX, list(gzipped(IDX))),
        ("mnist", "", {f"{k}/{k}": v for k, v in IDX.items()}, list(gzipped(IDX))),
        ("cifar100", "cifar100", {"train": b"", "test": b""}, ["cifar-100-python.tar.gz"]),
    ],
)
def test_another_layout_is_told_which_files_are_expected(tmp_path, name, folder, files, expected):
    write_files(tmp_path / folder, files)
    assert f"Put {', '.join(expected)}, unpacked or not, in {tmp_path}" in refusal(name, tmp_path)


@pytest.mark.parametrize("place", ["folder", "root", "archive"])
@pytest.mark.parametrize(
    ("name", "folder", "archive"),
    [
        ("cifar10", "cifar-10-batches-bin", "cifar-10-binary.tar.gz"),
        ("cifar10", "cifar-10-batches-py", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-binary", "cifar-100-binary.tar.gz"),
        ("cifar100", "cifar-100-python", "cifar-100-python.tar.gz"),
    ],
)
def test_each_cifar_version_is_read_without_writing(
    tmp_path, monkeypatch, name, folder, archive, place
):
    if "binary" in archive:
        files = archives.cifar_binary_files(name, PHOTOS[name])
    else:
        files = archives.cifar_python_files(name, PHOTOS[name])
        for file, content in files.items():
            monkeypatch.setitem(SETS[name].pickles, file, archives.md5(content))
    if place == "archive":
        files = {archive: archives.tar_gz(folder, files)}
    write_files(tmp_path / folder if place == "folder" else tmp_path, files)
    before = set(tmp_path.rglob("*"))
    loaded = load_published(name, tmp_path, download=True, mirror="http://127.0.0.1:1", timeout_s=1)
    assert_holds(loaded, PHOTOS[name])
    assert set(tmp_path.rglob("*")) == before


def test_checksums_and_class_names_are_the_official_ones():
    from torchvision import datasets

    for name, theirs in (("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)):
        assert list(SETS[name].pickles.items()) == list(
            map(tuple, theirs.train_list + theirs.test_list)
        )
        assert SETS[name].folders[0] == theirs.base_folder
    assert list(SETS["fashion_mnist"].classes) == datasets.FashionMNIST.classes
    fine = SETS["cifar100"].classes
    assert list(fine) == sorted(set(fine))
    assert (len(fine), fine[0], fine[19], fine[99]) == (100, "apple", "cattle", "worm")


def flipped(content, index):
    damaged = bytearray(content)
    damaged[index] ^= 0xFF
    return bytes(damaged)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (IMAGES, IDX[IMAGES][:-1]),
        (IMAGES, IDX[IMAGES][:9]),
        (IMAGES, b""),
        (IMAGES, IDX[IMAGES] + b"\0"),
        (IMAGES, IDX[LABELS]),
        (IMAGES, PAGE),
        (IMAGES, archives.idx_bytes(np.zeros((10, 14, 56)))),
        (IMAGES, archives.idx_bytes(np.zeros((9, 28, 28)))),
        (IMAGES, gzip.compress(IDX[IMAGES])[:-100]),
        (IMAGES, flipped(gzip.compress(IDX[IMAGES]), 500)),
        (LABELS, archives.idx_bytes(np.full(10, 10))),
        (LABELS, archives.idx_bytes(np.zeros(0))),
        (LABELS, struct.pack(">3I", 0x801, 2**32 - 1, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_idx_file_is_named(tmp_path, file, content):
    write_files(tmp_path, IDX | {file: content})
    assert f"{tmp_path / file} is truncated, wrong" in refusal("mnist", tmp_path)


@pytest.mark.parametrize(
    ("asked", "actual", "labels"),
    [
        ("fashion_mnist", "mnist", [5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5, 3, 6, 1, 7, 2, 8, 6, 9]),
        ("mnist", "fashion_mnist", [9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9, 5, 5, 7, 9, 1, 0, 6, 4]),
    ],
)
def test_mnist_and_fashion_mnist_are_not_taken_for_each_other(tmp_path, asked, actual, labels):
    train = (np.zeros((20, 28, 28, 1)), np.array(labels))
    write_files(tmp_path, archives.idx_files([train, DIGITS[1]]))
    assert f"data={actual}," in refusal(asked, tmp_path)
    assert load(actual, tmp_path)[0][1].tolist() == labels


@pytest.mark.parametrize("content", [bytes(5000), b"", PAGE, b"\x0a" * 3073], ids=len)
def test_a_damaged_cifar_file_is_named(tmp_path, content):
    files = archives.cifar_binary_files("cifar10", PHOTOS["cifar10"])
    write_files(tmp_path, files | {"data_batch_3.bin": content})
    assert f"{tmp_path / 'data_batch_3.bin'} is truncated, wrong" in refusal("cifar10", tmp_path)


def test_a_damaged_or_oversized_cifar_archive_is_named(tmp_path, monkeypatch):
    files = archives.cifar_binary_files("cifar10", PHOTOS["cifar10"])
    whole = archives.tar_gz("batches", files)
    path = tmp_path / "cifar-10-binary.tar.gz"
    for content in (whole[:9000], flipped(whole, -6), PAGE, b"", archives.tar_gz("batches", {})):
        path.write_bytes(content)
        assert str(path) in refusal("cifar10", tmp_path)
    path.write_bytes(whole)
    monkeypatch.setattr("anyrank.data.images.published.MAX_FILE_BYTES", 4000)
    assert str(path) in refusal("cifar10", tmp_path)


@pytest.mark.parametrize("packed", [False, True])
def test_an_unofficial_pickle_is_never_loaded(tmp_path, packed):
    witness = tmp_path / "loaded"

    class Touch:
        def __reduce__(self):
            return Path.touch, (witness,)

    files = dict.fromkeys(["train", "test"], pickle.dumps(Touch()))
    if packed:
        files = {"cifar-100-python.tar.gz": archives.tar_gz("cifar-100-python", files)}
    write_files(tmp_path, files)
    assert "MD5" in refusal("cifar100", tmp_path)
    assert not witness.exists()


def test_an_incomplete_copy_is_told_which_files_are_expected(tmp_path):
    write_files(tmp_path, {name: content for name, content in IDX.items() if name != LABELS})
    assert f"{LABELS}.gz" in refusal("mnist", tmp_path)


@pytest.mark.parametrize("size", [5, 1000, "null"])
def test_a_file_that_is_overwritten_after_loading_changes_no_sample(tmp_path, size):
    write_files(tmp_path, IDX)
    config = config_of("data=mnist", f"data.root={tmp_path}", f"data.train_size={size}")
    images = load_data(check_config(config))[0]["train"].inputs
    (tmp_path / IMAGES).write_bytes(bytes(len(IDX[IMAGES])))
    np.testing.assert_array_equal(images, DIGITS[0][0][: len(images)])
