import pytest

from anyrank.trainer.runs.metrics import MetricKey, held_out_key


@pytest.mark.parametrize(
    ("text", "split", "name", "is_ema"),
    [
        ("val/loss", "val", "loss", False),
        ("test/ema_acc", "test", "acc", True),
        ("val/wiki/loss", "val", "wiki/loss", False),
        ("val/wiki/ema_loss", "val", "wiki/loss", True),
        ("val/ema_loss/recon", "val", "loss/recon", True),
        ("val/schema_errors", "val", "schema_errors", False),
        ("train/ema_decay", "train", "ema_decay", False),
    ],
)
def test_a_key_gives_its_split_and_its_name(text, split, name, is_ema):
    key = MetricKey.parse(text)
    assert (key.split, key.name_without_ema, key.is_ema) == (split, name, is_ema)
    assert (key.is_measured, key.is_held_out) == (True, split != "train")


@pytest.mark.parametrize("text", ["lr", "lr/head", "samples_per_s", "val", "norms/first"])
def test_other_keys_measure_no_model(text):
    assert not MetricKey.parse(text).is_measured


def test_counts_are_told_from_scores():
    counts = ["val/count", "test/ema_count", held_out_key("val/wiki", "count")]
    scores = ["count", "val/word_count", "val/count/loss"]
    assert [text for text in counts + scores if MetricKey.parse(text).is_count] == counts
