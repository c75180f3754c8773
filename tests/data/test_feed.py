import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional as vision

from anyrank.data.batch_feed import Feed, fits_on_device
from anyrank.data.images import synthetic
from anyrank.data.images.transforms import Augmentation, normalizer_for
from anyrank.data.order import BatchPlan, InTurn, Shuffled
from anyrank.data.read_samples import TensorSamples
from anyrank.data.splits import DataInfo
from anyrank.general_util.seeding import derive, derive_each, permutation

CPU = torch.device("cpu")


def seen(count, batch, micro, ranks, seed=0, start=0, epochs=1, **options):
    """For each step, the samples of its micro-batches, in their global order."""
    samples = TensorSamples(torch.arange(count), torch.arange(count))
    plans = [BatchPlan(count, batch, micro, ranks, rank) for rank in range(ranks)]
    stop = epochs * plans[0].steps_per_epoch
    feeds = [Feed(samples, plan, CPU, order=Shuffled(count, seed), **options) for plan in plans]
    steps = []
    for batches in zip(*(feed.batches(start, stop) for feed in feeds), strict=True):
        assert len({len(batch.parts) for batch in batches}) == 1
        assert not any(part.span.is_filler for part in batches[0].parts)
        real = [part for batch in batches for part in batch.parts if not part.span.is_filler]
        assert sum(part.size for part in real) == batches[0].size
        steps.append([p.data[1].tolist() for p in sorted(real, key=lambda p: p.span.number)])
    return steps


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.integers(1, 5))
def test_each_sample_comes_once_an_epoch_in_micro_batches_that_ignore_the_ranks(
    count, batch, micro, ranks
):
    steps = seen(count, batch, micro, ranks)
    assert steps == seen(count, batch, micro, 1)
    assert sorted(n for step in steps for part in step for n in part) == list(range(count))


def test_the_order_depends_on_seed_and_epoch_and_starts_anywhere():
    steps = seen(30, 10, 10, 1, epochs=2)
    assert steps[:3] != steps[3:]
    assert steps != seen(30, 10, 10, 1, epochs=2, seed=1)
    assert steps[4:] == seen(30, 10, 10, 1, epochs=2, start=4)


@given(st.integers(1, 20), st.integers(0, 59), st.integers(1, 60))
def test_an_order_gives_any_stretch_of_positions_across_epochs(size, start, length):
    order = Shuffled(size, 3)
    epochs = [order.at(first, first + size).tolist() for first in range(0, 120, size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    whole = list(itertools.chain(*epochs))
    assert order.at(start, start + length).tolist() == whole[start : start + length]


def test_without_epochs_every_batch_is_whole_and_the_feed_never_ends():
    samples = TensorSamples(torch.arange(5), torch.arange(5))
    feed = Feed(samples, BatchPlan(None, 3, 3), CPU, InTurn(5))
    batches = list(itertools.islice(feed.batches(1, None), 3))
    assert [b.parts[0].data[1].tolist() for b in batches] == [[3, 4, 0], [1, 2, 3], [4, 0, 1]]
    assert {(batch.size, batch.epoch) for batch in batches} == {(3, 0)}


def test_keys_follow_splitmix64_so_that_stored_runs_resume_alike():
    assert derive(0, 0) == 0xE220A8397B1DCDAF  # The generator's first output for seed 0.
    assert derive_each(9, np.arange(5)).tolist() == [derive(9, index) for index in range(5)]
    assert (permutation(9, 2**16) == np.argsort(derive_each(9, np.arange(2**16)))).all()


def feistel(key, size, position):
    """docs/reference/formats.md, one index at a time."""
    side = next(side for side in itertools.count() if side * side >= size)
    while True:
        row, column = divmod(position, side)
        for number in range(8):
            row, column = column, (row + derive(key, number, column)) % side
        if (position := row * side + column) < size:
            return position


@pytest.mark.parametrize("size", [2**16 + 1, 300**2, 1_000_003])
def test_a_large_shuffle_is_one_to_one_mixes_well_and_follows_the_format(size):
    order = permutation(9, size)
    assert (np.sort(order) == np.arange(size)).all()
    assert order[-300:].tolist() == [feistel(9, size, at) for at in range(size - 300, size)]
    assert (permutation(9, size, 500, 900) == order[500:900]).all()
    for other in (np.arange(size), np.roll(order, 1), permutation(10, size)):
        counts = np.histogram2d(order, other, bins=10)[0]
        chi_square = ((counts - size / 100) ** 2 / (size / 100)).sum()
        assert 45 < chi_square < 130  # Holds for 999 of 1,000 true shuffles.


def test_a_huge_epoch_starts_anywhere_without_its_whole_order():
    count = 10**10
    samples = TensorSamples(*[torch.zeros(1).expand(count)] * 2)
    feed = Feed(samples, BatchPlan(count, 7, 7), CPU, order=Shuffled(count, 0))
    assert [batch.size for batch in feed.batches(count // 7 - 1, count // 7 + 1)] == [7, 4]


def test_batches_do_not_depend_on_where_the_orders_windows_fall():
    steps = seen(150_001, 999, 400, 2)
    assert sorted(n for step in steps for part in step for n in part) == list(range(150_001))
    assert steps[37:] == seen(150_001, 999, 400, 1, start=37)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_batch_is_augmented_as_torchvision_would_each_image(channels_last):
    images = torch.randint(256, (40, 8, 10, 3), dtype=torch.uint8)
    augmentation, mean, std = Augmentation(2, True), [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
    draws = augmentation.draw(1, np.arange(40))
    normalized = normalizer_for(DataInfo(None, None, None, mean, std, ""), CPU, channels_last)
    actual = normalized(augmentation.apply(images, draws))
    assert [sorted(set(column)) for column in draws.T.tolist()] == [[*range(5)]] * 2 + [[0, 1]]
    for image, (top, left, flip), result in zip(images, draws.tolist(), actual, strict=True):
        picture = vision.crop(vision.pad(Image.fromarray(image.numpy()), 2), top, left, 8, 10)
        picture = vision.hflip(picture) if flip else picture
        assert torch.equal(result, vision.normalize(vision.to_tensor(picture), mean, std))


def test_alternating_flips_show_each_image_both_ways_in_any_two_epochs():
    augmentation = Augmentation(0, True, alternation_key=5)
    flips = [augmentation.draw(key, np.arange(1000), key)[:, 2] for key in range(3)]
    assert 450 < flips[0].sum() < 550
    assert (flips[0] + flips[1] == 1).all() and torch.equal(flips[0], flips[2])


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.integers(1, 3))
def test_grouping_by_length_keeps_each_batch_and_sorts_within_it(count, batch, micro, ranks):
    lengths = np.arange(count) * 7 % 11
    grouped = seen(count, batch, micro, ranks, epochs=2, start=1, lengths=lengths)
    for ours, usual in zip(grouped, seen(count, batch, batch, 1, epochs=2, start=1), strict=True):
        assert [n for part in ours for n in part] == sorted(usual[0], key=lambda n: -lengths[n])


def test_the_regression_is_the_recipes_and_its_splits_differ():
    train, test = synthetic.regression(5000, 0), synthetic.regression(5000, 1)
    assert torch.equal(train.targets[:, 0], train.inputs[:, 0] + 1)
    assert 0 <= train.inputs.min() < 0.01 < 0.99 < train.inputs.max() < 1
    assert not torch.equal(train.inputs, test.inputs)


def test_data_leaves_most_of_a_gpu_to_the_model():
    assert fits_on_device(2**30, 8 * 2**30)
    assert not fits_on_device(4 * 2**30, 8 * 2**30)
