import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from anyrank.data.images import folder as image_folder
from anyrank.data.images.folder import fingerprint_listing, scan_image_folder
from anyrank.general_util.errors import UserError
from tests.data.images.archives import write_files

TRAIN = ["train/cat/1", "train/dog/1", "train/emu/1"]


def make(root, *names):
    write_files(root, {f"{name}.png": name.encode() for name in names})
    return root


def fingerprint(root):
    return fingerprint_listing(scan_image_folder(root)[1]["train"], root)


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_a_split_that_lacks_a_class_keeps_the_numbers(tmp_path, val):
    classes, found = scan_image_folder(make(tmp_path, *TRAIN, f"{val}/emu/1", "test/dog/1"))
    assert classes == ["cat", "dog", "emu"]
    assert found["val"].sources == [tmp_path / val / "emu" / "1.png"]
    assert (found["val"].labels.tolist(), found["test"].labels.tolist()) == ([2], [1])


def test_one_folder_of_classes_is_listed_a_class_at_a_time_in_turn(tmp_path):
    order = ["a/1", "b/1", "c/1", "a/2", "c/2", "a/deep/3"]
    classes, found = scan_image_folder(make(tmp_path, *sorted(order)))
    assert found["train"].sources == [tmp_path / f"{name}.png" for name in order]
    np.testing.assert_array_equal(found["train"].labels, np.int64([0, 1, 2, 0, 2, 0]), strict=True)
    assert (classes, list(found)) == (["a", "b", "c"], ["train"])


def test_a_class_may_be_called_train(tmp_path):
    assert scan_image_folder(make(tmp_path, "bus/1", "train/1"))[0] == ["bus", "train"]


def test_hidden_and_empty_folders_are_not_classes(tmp_path, caplog):
    make(tmp_path, *TRAIN, "train/.ipynb_checkpoints/1", "train/__MACOSX/1", "train/loose", "x/1")
    (tmp_path / "train" / "ant").mkdir()
    classes, found = scan_image_folder(tmp_path)
    assert (classes, len(found["train"].sources)) == (["cat", "dog", "emu"], 3)
    for skipped in (": ant,", "loose.png", "Skipping x in"):
        assert skipped in caplog.text


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    classes, found = scan_image_folder(
        make(tmp_path, "train/e\u0301/1", "train/f/1", "test/\xe9/1")
    )
    assert classes == ["f", "\xe9"]
    assert found["test"].labels.tolist() == [1]


@pytest.mark.parametrize("image", ["test/1", "test/test/1", "test/unknown/1"])
def test_an_unlabelled_test_folder_is_skipped_with_a_warning(tmp_path, caplog, image):
    assert list(scan_image_folder(make(tmp_path, *TRAIN, image))[1]) == ["train"]
    assert f"Skipping {tmp_path / 'test'}" in caplog.text


def test_stored_classes_number_other_data(tmp_path):
    stored = ["emu", "dog", "cat"]
    classes, found = scan_image_folder(make(tmp_path / "a", "test/cat/1", "test/emu/1"), stored)
    assert (classes, list(found)) == (stored, ["test"])
    assert [path.parent.name for path in found["test"].sources] == ["emu", "cat"]
    assert found["test"].labels.tolist() == [0, 2]
    _, found = scan_image_folder(make(tmp_path / "b", "cat/1"), stored)
    assert found["train"].labels.tolist() == [2]
    with pytest.raises(UserError, match="the class fox"):
        scan_image_folder(make(tmp_path / "c", "fox/1"), stored)
    with pytest.raises(UserError, match="no images in class folders"):
        scan_image_folder(make(tmp_path / "d", "test/1"), stored)


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ([".hidden"], "fewer than two classes"),
        (["1", "2"], "fewer than two classes"),
        (["train/1", "test/1"], "fewer than two classes"),
        (["test/cat/1", "test/dog/1"], "fewer than two classes"),
        (["pets/cat/1", "pets/dog/1"], "fewer than two classes.*pets"),
        ([*TRAIN, "val/cat/1", "valid/cat/1"], "could be the val split"),
        ([*TRAIN, "test/dogs/1"], "the class dogs"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_explained(tmp_path, names, fault):
    root = make(tmp_path / "root", *names)
    with pytest.raises(UserError, match=fault) as caught:
        scan_image_folder(root)
    cause, _fix = str(caught.value).split("\n")
    assert str(root) in cause


def test_the_fingerprint_ignores_place_and_time(tmp_path):
    first = make(tmp_path / "first", *TRAIN)
    second = shutil.copytree(first, tmp_path / "elsewhere" / "second")
    os.utime(second / "train/cat/1.png", (0, 0))
    assert fingerprint(first) == fingerprint(second)


def test_the_fingerprint_changes_with_content_names_and_labels(tmp_path):
    seen = {fingerprint(make(tmp_path, *TRAIN))}
    file = tmp_path / "train/dog/1.png"
    file.write_bytes(file.read_bytes().upper())
    seen.add(fingerprint(tmp_path))
    file.rename(file.with_name("2.png"))
    seen.add(fingerprint(tmp_path))
    train = scan_image_folder(tmp_path)[1]["train"]
    seen.add(fingerprint_listing(replace(train, labels=train.labels[::-1]), tmp_path))
    assert len(seen) == 4


def test_the_fingerprint_reads_a_spread_of_files_and_the_size_of_all(tmp_path, monkeypatch):
    monkeypatch.setattr(image_folder, "FINGERPRINT_FILES", 2)
    before = fingerprint(make(tmp_path, "a/1", "b/1", "c/1", "d/1"))
    (tmp_path / "b/1.png").write_bytes(b"xxx")
    assert fingerprint(tmp_path) == before
    (tmp_path / "c/1.png").write_bytes(b"xxx")
    after = fingerprint(tmp_path)
    (tmp_path / "b/1.png").write_bytes(b"longer")
    assert len({before, after, fingerprint(tmp_path)}) == 3


def test_a_dangling_link_is_named(tmp_path):
    (make(tmp_path, *TRAIN) / "train/cat/gone.png").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"gone\.png"):
        fingerprint(tmp_path)
