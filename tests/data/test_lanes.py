import itertools

import feeding
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyrank.data.order import Mixed
from anyrank.data.read_samples import StreamSource
from anyrank.data.streams import reading
from anyrank.data.streams.reading import Lane, pack, unpack


def lane_of(kind, place=None):
    def build(_lane):
        return kind(0, 1) if kind is feeding.Drawing else kind(0, 1, (200,))

    copy = dict if hasattr(kind, "state_dict") else None
    source = StreamSource("data.train", build, 1, 0, copy, reseeds=kind is feeding.Drawing)
    lane = Lane(source, 0, seed=3)
    if place:
        list(lane.seek(place))
    else:
        lane.begin(0)
    return lane


def read(lane, count, size):
    """With the place after each piece."""
    place = {}
    while count > 0:
        if taken := lane.take(min(size, count)):
            count -= len(taken)
            place = place | lane.report_place()
            yield [values.tolist() for (values, _), _ in taken], place
        else:
            list(lane.begin_next_epoch())


@pytest.fixture(autouse=True)
def snapshots_before_every_block(monkeypatch):
    monkeypatch.setattr(reading, "_WORK_PER_COPY", 0)


@pytest.mark.parametrize(
    "name", ["Shards", "Stateful", "OffByOne", "Sticky", "Counting", "Once", "Drawing"]
)
def test_a_lane_goes_on_from_any_place_with_the_samples_that_would_have_come(name):
    kind = getattr(feeding, name)
    pieces = list(read(lane_of(kind), 650, 50))
    for done in (1, 3, 4, 6, 8):
        expected = [*itertools.chain(*(samples for samples, _ in pieces[done:]))]
        resumed = read(lane_of(kind, pieces[done - 1][1]), len(expected), 33)
        assert [*itertools.chain(*(samples for samples, _ in resumed))] == expected


def test_a_sound_state_spares_the_rereading_and_an_unsound_one_does_not(caplog):
    caplog.set_level("INFO", "anyrank")
    for kind, reads, has_failed in ((feeding.Stateful, 64, False), (feeding.OffByOne, 256, True)):
        *_, (_, place) = read(lane_of(kind), 150, 50)
        feeding.READS.clear()
        lane_of(kind, place)
        assert feeding.READS.total() == reads
        assert ("Its state gives other samples" in caplog.text) == has_failed


def test_samples_travel_whole_and_without_what_they_are_views_of():
    whole = torch.arange(10**5)
    samples = [whole[:3], whole.bfloat16()[5:8], whole[7], {"text": "a", "x": whole[::50000]}]
    packed = pack(samples)
    assert len(packed) < 2000
    *tensors, mapping = unpack(packed)
    torch.testing.assert_close([*tensors, mapping["x"]], [*samples[:3], whole[::50000]])
    tensors[0].add_(1)  # A transform may write into a sample.
    first, second, third = unpack(pack([whole[:3], whole[3:6], whole[:3]]))
    assert [first.add_(1).tolist(), second.tolist(), third.tolist()] == [
        [1, 2, 3],
        [3, 4, 5],
        [0, 1, 2],
    ]


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.001, 100)), min_size=1, max_size=5),
    st.integers(0, 10**13),
    st.integers(1, 199),
)
def test_each_source_of_a_mixture_has_its_share_of_every_stretch(sources, start, cut):
    sizes, weights = zip(*sources, strict=True)
    order = Mixed({str(n): size for n, size in enumerate(sizes)}, weights, seed=0)
    indices = order.at(start, start + 200).tolist()
    assert indices == [*order.at(start, start + cut), *order.at(start + cut, start + 200)]
    before, after = order.counts(start), order.counts(start + 200)
    for number, (size, weight) in enumerate(sources):
        first = sum(sizes[:number])
        given = [index - first for index in indices if first <= index < first + size]
        assert len(given) == after[str(number)] - before[str(number)]
        assert abs(len(given) - 200 * weight / sum(weights)) <= len(sources)
        passes = given[-before[str(number)] % size :]
        for at in range(0, len(passes) - size + 1, size):
            assert sorted(passes[at : at + size]) == list(range(size))
