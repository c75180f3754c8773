import io
import os
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from anyrank.data.images import folder, pixels
from anyrank.data.images.decoding import decode_image, decode_whole
from anyrank.data.load import load_data
from anyrank.data.read_samples import peek
from anyrank.general_util.errors import UserError
from anyrank.trainer.config.checks import check_config
from tests.support import (
    SMOOTH,
    assert_agree,
    assert_identical,
    config_of,
    write_image_folder,
)

CROPS = [word for word in SMOOTH if not word.startswith("data.")]
CROPS += ["data=image_folder", "data.image_size=12", "data.augment=true", "trainer.max_epochs=2"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_DATA", str(tmp_path))
    return write_image_folder(tmp_path / "pictures")


def photo(path, width=1440, height=960):
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC).save(path, quality=95)
    return path


def loaded(root, *overrides, **context):
    config = config_of("data=image_folder", f"data.root={root}", *overrides)
    return load_data(check_config(config), **context)


def difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int))


@pytest.mark.parametrize("shape", [(375, 500), (40, 900)])
def test_windows_are_drawn_as_torchvision_draws_them(shape):
    from torchvision.transforms import RandomResizedCrop

    random.seed(0)
    torch.manual_seed(0)
    image, windows = torch.empty(shape), [pixels._drawn_window(*shape) for _ in range(2000)]
    ours = [(y.start, x.start, y.stop - y.start, x.stop - x.start) for y, x in windows]
    theirs = [RandomResizedCrop.get_params(image, (0.35, 1), (3 / 4, 4 / 3)) for _ in windows]
    for a, b in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        assert np.abs(a.searchsorted(b, "right") - b.searchsorted(b, "right")).max() < 0.06 * len(a)


def test_a_crop_of_the_reduced_image_is_that_of_the_whole_photo(tmp_path, monkeypatch):
    path, decode = photo(tmp_path / "a.jpg"), partial(decode_whole, most_pixels=9600, channels=3)
    assert decode(path).shape == (80, 120, 3)
    monkeypatch.setattr(pixels, "_drawn_window", lambda *_: (slice(8, 64), slice(40, 112)))
    crop = pixels.random_crop({"size": [40, 32], "interpolation": "bilinear"}, decode, path)
    with Image.open(path) as whole:
        expected = whole.crop((480, 96, 1344, 768)).resize((32, 40), Image.Resampling.BILINEAR)
    assert difference(crop, expected).mean() < 2


@pytest.mark.extended
def test_a_pretrained_models_centre_is_timms(tmp_path):
    from timm.data import create_transform

    path, options = photo(tmp_path / "a.png", 125, 94), {"interpolation": "bicubic"}
    with Image.open(path) as image:
        expected = create_transform(32, crop_pct=0.875, normalize=False, **options)(image)
    found = decode_image(path, 32, 3, crop_ratio=0.875, **options)
    assert difference(found, expected.permute(1, 2, 0)).max() <= 2


def test_files_and_pil_images_give_the_evaluated_pixels(tmp_path):
    for name in ("train/a", "train/b", "val/a"):
        (tmp_path / name).mkdir(parents=True)
        path = photo(tmp_path / name / "1.jpg", 400 + len(list(tmp_path.rglob("*"))), 300)
    splits, info = loaded(tmp_path, "data.image_size=16")
    with Image.open(path) as opened, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        found = pixels.evaluation_pixels([path, opened, in_memory, in_memory], info)
        assert np.asarray(opened).shape == (300, in_memory.width, 3)
        opened.save(lossless := tmp_path / "a.png")
    assert not difference(found[:2], peek(splits["val"], [[0]])[0][0]).any()
    assert not difference(found[2:], decode_image(lossless, 16, 3)).any()


def test_a_changed_image_or_setting_never_meets_an_old_entry(root):
    def first(*overrides):
        return peek(loaded(root, *overrides)[0]["val"], [[0]])[0][0]

    path = (root / "val/cat/0.png").rename(root / "val/cat/0.bmp")
    for shade in (10, 20):
        Image.new("RGB", (16, 16), (shade,) * 3).save(path)
        os.utime(path, (0, 0))
        assert first().unique().tolist() == [shade]
    assert first("data.channels=1", "data.image_size=8").shape == (1, 8, 8, 1)


def test_an_image_that_changes_while_it_is_decoded_is_not_kept(root, tmp_path, monkeypatch):
    def rewriting(decode, sources):
        (root / "train/cat/0.png").write_bytes((root / "train/dog/0.png").read_bytes())
        return map(decode, sources)

    monkeypatch.setattr(pixels, "on_all_cores", rewriting)
    with pytest.raises(UserError, match=r"0\.png changed while"):
        loaded(root)
    assert not list(tmp_path.glob("cache/*/"))


def test_crops_follow_the_seed_and_not_the_cache_the_workers_or_the_ranks(
    train, root, tmp_path, on_ranks
):
    words = [*CROPS, f"data.root={root}", "scheduler=constant"]
    whole = train(*words).path
    halves = train(*words, "trainer.max_epochs=1", "data.cache_mb=0", "data.num_workers=2").path
    shutil.rmtree(tmp_path / "cache")
    assert_identical(train(*words, f"run_dir={halves}").path, whole)
    shutil.rmtree(tmp_path / "cache")
    assert on_ranks(2, {"two": [*words, "run_dir=two"]}) == {"two": None}
    assert_agree(tmp_path / "two", whole, world_size=2)


def test_the_cropped_dataset_still_gives_the_images_that_were_cut_out(root):
    dataset = loaded(root / "train", "data.augment=true")[0]["train"].dataset
    assert len({dataset[index][0].shape for index in range(len(dataset))}) == 1


def test_each_epoch_has_other_crops_and_evaluation_has_none(root):
    splits, _ = loaded(root, "data.augment=true")
    (first, _), (again, _), (other, _) = (peek(splits["train"], [[0, 1]], k)[0] for k in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    with Image.open(root / "val/cat/0.png") as image:
        np.testing.assert_array_equal(peek(splits["val"], [[0]])[0][0][0], image)
    with pytest.raises(UserError, match=r"data\.augment has no effect"):
        loaded(root, "data.augment=true", "data.transform._target_=torch.nn.Identity")


def test_with_a_transform_only_a_budget_of_the_files_is_read_whole(root, monkeypatch):
    read, sha256 = [], folder.file_sha256
    monkeypatch.setattr(folder, "file_sha256", lambda path: read.append(path) or sha256(path))
    monkeypatch.setattr(folder, "FINGERPRINT_FILES", 1)
    monkeypatch.setattr(folder, "MAX_READ_BYTES", 1)
    shutil.copytree(root / "train/cat", root / "test/cat/copied")
    keys = [f"data.{key}._target_=torch.nn.Identity" for key in ("transform", "eval_transform")]
    monkeypatch.setattr("anyrank.data.load.peek", lambda *_: [[None]])  # Pictures make no batch.
    splits, info = loaded(root, *keys)
    assert len(read) <= 2 * len(splits) and info.overlap["test"]["is_leak"]


@pytest.mark.parametrize("augment", ["true", "false"])
def test_an_image_that_is_replaced_before_it_is_read_again_is_refused(root, augment):
    train = loaded(root, "data.cache_mb=0", f"data.augment={augment}")[0]["train"]
    path = train.dataset.sources[train.indices[0]]
    os.utime(path, (0, 0))
    peek(train, [[0]])
    path.write_bytes(train.dataset.sources[train.indices[1]].read_bytes())
    with pytest.raises(UserError, match="has changed while the run was reading it"):
        peek(train, [[0]])
