import collections

import feeding
import pytest
import torch
from torch.utils.data import DataLoader

import anyrank
from tests.orders import epochs_of, feed_of, mixing, on, trained_on
from tests.plain import assert_has_weights
from tests.support import SMOOTH, history_of

ROWS, EPOCHS = feeding.Rows(), "trainer.max_epochs=3"


def batches_of(*overrides, steps):
    feed, splits = feed_of(*overrides)
    read = [batch.parts[0].data for batch in feed.batches(0, steps)]
    return read, [feed.indices_of(step) for step in range(steps)], splits


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (["data.shuffle=false"], {"batch_size": 16}),
        (["data.shuffle=false", "data.drop_last=true"], {"batch_size": 16, "drop_last": True}),
        (
            ["data.sampler._target_=feeding.Rotating"],
            {"batch_size": 16, "sampler": feeding.Rotating(ROWS)},
        ),
        (["data.batch_sampler._target_=feeding.Budget"], {"batch_sampler": feeding.Budget(ROWS)}),
    ],
)
def test_an_order_is_that_of_torchs_loader_with_the_same_options(train, keys, options):
    run = train(*on("Rows", EPOCHS, *keys))
    assert_has_weights(run.path, trained_on(epochs_of(DataLoader(ROWS, **options), 3)))


def test_drop_last_leaves_other_samples_out_in_each_epoch():
    _, indices, _ = batches_of(*on("Rows", "data.drop_last=true"), steps=4)
    first, second = {*indices[0], *indices[1]}, {*indices[2], *indices[3]}
    assert len(first) == len(second) == 32
    assert first != second


def test_epochs_of_unequal_length_end_where_the_batch_sampler_ends_them(train, capsys):
    keys = on("Rows", "data.batch_sampler._target_=feeding.Budget", "scheduler=step")
    keys = [key for key in keys if key != "scheduler=constant"] + ["scheduler.gamma=0.5"]
    sampler, epoch_of = feeding.Budget(ROWS), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        epoch_of += [epoch for _ in sampler]
    ends = [epoch_of.index(1), epoch_of.index(2), len(epoch_of)]
    assert len({ends[0], ends[1] - ends[0], ends[2] - ends[1]}) == 3
    run = train(*keys, "trainer.max_epochs=2")
    run = train(*keys, EPOCHS, f"run_dir={run.path}")
    evaluated = [(n["epoch"], n["step"]) for n in history_of(run.path) if "test/loss" in n]
    assert evaluated == list(zip((1, 2, 3), ends, strict=True))
    batches = epochs_of(DataLoader(ROWS, batch_sampler=sampler), 3)
    assert_has_weights(
        run.path, trained_on(batches, None, lambda step: 0.1 * 0.5 ** epoch_of[step])
    )
    assert len(train(*keys, EPOCHS, f"run_dir={run.path}").record["attempts"]) == 2


def test_a_weighted_sampler_follows_the_seed_and_never_draws_a_held_out_sample():
    keys = on("Rows", "+data.train.size=200", "data.sampler._target_=feeding.balanced")
    keys += ["data.val_fraction=0.3", "+data.train.noise=1.0", "trainer.max_steps=30"]
    read, indices, splits = batches_of(*keys, steps=30)
    assert indices == batches_of(*keys, steps=30)[1] != batches_of(*keys, "seed=1", steps=30)[1]
    drawn = collections.Counter(index for batch in indices for index in batch)
    assert drawn.keys() <= set(splits["train"].indices.tolist())
    assert len(set(indices[0] + indices[1] + indices[2])) < 48
    # Each time with other noise.
    assert len(torch.cat([inputs for inputs, _ in read]).unique(dim=0)) == drawn.total()


def test_a_sampler_finds_its_way_back_to_steps_that_it_no_longer_holds(monkeypatch):
    monkeypatch.setattr("anyrank.data.order.WINDOW_SAMPLES", 4)
    _, indices, _ = batches_of(*on("Rows", sampler("Rotating"), EPOCHS), steps=9)
    rotating = feeding.Rotating(ROWS)
    assert [n for batch in indices for n in batch] == [n for _ in range(3) for n in rotating]


def test_a_built_in_image_that_is_drawn_twice_is_cropped_twice():
    sampler = "+data.sampler={_target_:feeding.listed,indices:[3,3,3,3,3,3,3,3]}"
    ((images, _),), _, _ = batches_of(*SMOOTH, sampler, steps=1)
    assert len(images.unique(dim=0)) > 4


def test_an_endless_sampler_trains_for_max_steps(train):
    run = train(*on("Rows", "data.sampler._target_=feeding.endless", "trainer.max_steps=7"))
    assert (run.record["step"], run.record["total_steps"]) == (7, 7)


def test_without_weights_an_epoch_of_a_mixture_has_each_sample_once():
    _, indices, _ = batches_of(*mixing(), steps=8)
    for epoch in (indices[:4], indices[4:]):
        assert sorted(index for batch in epoch for index in batch) == list(range(64))


def test_a_mixture_trains_on_its_shares_and_counts_them(train):
    keys = mixing("data.weights={web:2,code:1,books:1}", "trainer.max_steps=10")
    read, _, _ = batches_of(*keys, steps=10)
    code = torch.stack([feeding.row(100 + n)[0] for n in range(5)])
    assert [int(torch.isin(inputs[:, 0], code[:, 0]).sum()) for inputs, _ in read] == [4] * 10
    run = train(*keys)
    assert_has_weights(run.path, trained_on(read))
    last = [line for line in history_of(run.path) if "train/loss" in line][-1]
    assert [last[f"train/{name}/samples"] for name in ("web", "code", "books")] == [80, 40, 40]


def test_a_mixture_needs_no_memory_for_each_sample(train):
    run = train(*mixing("+data.train.huge._target_=feeding.Huge", "trainer.max_steps=2"))
    assert run.record["data"]["sizes"]["train"] == 10**11 + 64


def test_a_leak_from_a_small_source_of_a_large_mixture_is_refused(train):
    leaked = ["data.val._target_=feeding.Rows", "+data.val.first=200", "+data.val.size=18"]
    with pytest.raises(anyrank.RunError, match="val split overlaps"):
        train(*mixing("+data.train.huge._target_=feeding.Huge", "trainer.max_steps=1", *leaked))


def test_max_steps_alone_outlasts_the_default_epochs(train, tmp_path):
    keys = on("Rows", "trainer.batch_size=41", "trainer.max_steps=12")
    assert train(*keys).record["step"] == 12
    assert train(*keys, "trainer.max_epochs=10").record["step"] == 10
    (path := tmp_path / "conf/experiment/mine.yaml").parent.mkdir(parents=True)
    path.write_text("# @package _global_\ntrainer: {max_epochs: 10}")
    assert train(*keys, "experiment=mine", config_dir=path.parents[1]).record["step"] == 10


def sampler(name, key="sampler"):
    return f"data.{key}._target_=feeding.{name}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (on("Rows", sampler("distributed")), "DistributedSampler"),
        (on("Rows", "data.sampler._target_=torch.utils.data.DistributedSampler"), "splits each"),
        (on("Rows", sampler("Unseeded")), "another order each time"),
        (on("Rows", sampler("Budget")), "must give whole numbers"),
        (on("Rows", sampler("Rotating", "batch_sampler")), "lists of them"),
        (on("Rows", sampler("listed"), "+data.sampler.indices=[0,41]"), "below the 41"),
        (on("Rows", sampler("listed"), "+data.sampler.indices=[0.5]"), "whole numbers"),
        (on("Rows", sampler("listed"), "+data.sampler.indices=[]"), "no batch in epoch 1"),
        (on("Rows", sampler("Rotating"), "data.shuffle=true"), "both decide"),
        (on("Rows", "+data.sampler.weights=[1]"), "no _target_"),
        (on("Rows", "data.drop_last=true", "trainer.batch_size=42"), "leaves no batch"),
        (on("Rows", "data.lanes=2"), "data.lanes has no effect"),
        (on("Rows", "+data.weights.web=1"), "no source"),
        (mixing("+data.weights.web=1"), "data.weights.books is not set"),
        (mixing("data.weights={web:1,code:-1,books:1}"), "at least 0"),
        (mixing(sampler("Rotating")), "both decide"),
        (mixing("+data.train.size=3"), "data.train.size has no effect"),
        (mixing("+data.train.live._target_=feeding.Opaque"), "map-style datasets only"),
        (on("Rows", "+data.val.ema_x._target_=feeding.Rows"), "metric's name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_order_that_cannot_be_right_is_refused_with_its_cause(keys, message):
    with pytest.raises(anyrank.RunError, match=message):
        batches_of(*keys, "trainer.max_epochs=2", steps=1)
