import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anyrank.data.held_out import TrainedSamples
from anyrank.data.read_samples import peek
from anyrank.general_util.errors import UserError
from tests.data.images.test_pixels import loaded
from tests.support import extended, run_command

COUNT = 40


@pytest.fixture
def table(tmp_path):
    """Image n has the shade n, so a sample tells which file it is."""
    numbers = np.arange(COUNT)
    (tmp_path / "all/deep").mkdir(parents=True)
    for n in range(COUNT + 1):
        Image.new("RGB", (8, 8), (n,) * 3).save(tmp_path / f"all/deep/{n}.png")
    columns = {"file": [f"deep/{n}.png" for n in numbers], "patient": numbers // 4}
    columns |= {"kind": np.where(numbers < 10, "dark", "light"), "price": 1000.5 + 7 * numbers}
    columns |= {"odd": numbers % 2, "late": np.where(numbers > 25, "yes", "no")}
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def keys(table, folder, *more):
    table.to_csv(folder / "labels.csv", index=False)
    return [f"data.labels={folder / 'labels.csv'}", "data.val_fraction=0.2", *more]


def samples(split):
    pixels, labels = peek(split, [np.arange(len(split))])[0]
    return dict(zip(pixels[:, 0, 0, 0].tolist(), labels.tolist(), strict=True))


def test_each_row_finds_its_file_however_the_path_is_written(table, tmp_path):
    (tmp_path / "all/deep/3.png").rename(tmp_path / "all/e\u0301.png")
    written = ["deep\\0.png", "./deep/1.png", str(tmp_path / "all/deep/2.png"), "\xe9.png"]
    table.loc[[0, 1, 2, 3], "file"] = written
    table.loc[39, "kind"] = None
    splits, info = loaded(tmp_path / "all", *keys(table, tmp_path, "data.target=kind"))
    train, val = samples(splits["train"]), samples(splits["val"])
    assert train | val == {n: int(n >= 10) for n in range(39)}
    assert (len(train), len(val), sum(val.values())) == (31, 8, 6)
    assert (info.classes, info.class_counts) == (["dark", "light"], [8, 23])
    rows = splits["val"].row_numbers[splits["val"].indices]
    assert table.index[rows].tolist() == list(val)
    assert "are left out: 2," in "".join(info.notes)


def test_after_init_from_val_has_no_group_that_was_trained_on(table, tmp_path):
    def val(rows, trained, *more):
        words = keys(rows, tmp_path, "data.target=kind", "data.group=patient", *more)
        splits = loaded(tmp_path / "all", *words, trained=trained)[0]
        return {n // 4 for n in samples(splits["val"])}

    unseen = val(table[table.odd == 0], first := TrainedSamples())
    later = TrainedSamples(inherited=first.trained)
    assert val(table[table.odd == 1], later, "data.val_fraction=0.4") == unseen


def test_groups_and_copies_stay_on_one_side(table, tmp_path):
    words = keys(table, tmp_path, "data.target=[odd,late]", "data.group=patient")
    train, val = map(samples, loaded(tmp_path / "all", *words)[0].values())
    assert not {n // 4 for n in train} & {n // 4 for n in val}
    assert train | val == {n: [n % 2, n > 25] for n in range(COUNT)}
    for n in range(COUNT // 2):
        shutil.copy(tmp_path / f"all/deep/{n}.png", tmp_path / f"all/deep/{n + COUNT // 2}.png")
    words = keys(table, tmp_path, "data.target=kind")
    train, val = map(samples, loaded(tmp_path / "all", *words)[0].values())
    assert not train.keys() & val.keys()


@pytest.mark.parametrize(
    ("written", "fault"),
    [
        ("deep/absent.png", "is no file in"),
        ("deep", "is no file in"),
        ("../labels.csv", "is no file in"),
        ("deep/../deep/0.png", "as row 1 does"),
    ],
)
def test_a_row_without_an_image_of_its_own_is_named(table, tmp_path, written, fault):
    table.loc[6, "file"] = written
    with pytest.raises(UserError, match=f"row 7 of .*labels.csv names .*{fault}"):
        loaded(tmp_path / "all", *keys(table.sort_index(), tmp_path, "data.target=kind"))


def test_class_folders_keep_their_shares_and_refuse_the_keys_of_a_table(table, tmp_path):
    for row in table.itertuples():
        (folder := tmp_path / "classes" / row.kind).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "all" / row.file, folder)
    for fold in range(5):
        splits, info = loaded(tmp_path / "classes", "data.folds=5", f"data.fold={fold}")
        assert (sum(samples(splits["val"]).values()), info.class_counts) == (6, [8, 24])
    with pytest.raises(UserError, match=r"data\.group has no effect without a table"):
        loaded(tmp_path / "classes", "data.group=patient")
    with pytest.raises(UserError, match="There is no folder"):
        loaded(tmp_path / "absent")


@pytest.mark.parametrize("target", ["price", "[odd,late]", extended("kind")])
def test_predictions_carry_the_labels_names_and_give_the_score(train, table, tmp_path, target):
    words = keys(table, tmp_path, f"data.target={target}", f"data.root={tmp_path / 'all'}")
    words += ["model=linear", "data=image_folder", "data.augment=true", "trainer.plot=false"]
    run = train(*words, "trainer.max_epochs=3", "trainer.device=cpu", "optimizer.lr=0.01")
    shades = list(samples(loaded(tmp_path / "all", *words[:3])[0]["val"]))
    run_command("predict", run.path, tmp_path / "all", "--output", tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv")
    rows = rows.set_index(rows["input"].str.extract(r"(\d+)\.png")[0].astype(int)).loc[shades]
    truth = table.loc[shades]
    if target == "price":
        error = (rows["price"] - truth["price"]).abs().mean()
        assert run.metrics["val/mae"] == pytest.approx(error, rel=1e-3)
    elif target == "kind":
        assert run.metrics["val/acc"] == (rows["label"] == truth["kind"]).mean()
    else:
        right = rows[["odd", "late"]] == truth[["odd", "late"]]
        assert run.metrics["val/acc"] == right.to_numpy().mean()
