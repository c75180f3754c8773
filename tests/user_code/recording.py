"""A metric of texts, a task that generates, and collate functions that hold a tokenizer."""

import zlib

import texts
import transformers
from tokenizers import Tokenizer, models

import anyrank


class Texts:
    """A number that tells which texts it was given, in which order, and how often."""

    def reset(self):
        self.pairs = []

    def update(self, said, wanted):
        self.pairs += zip(said, wanted, strict=True)

    def compute(self):
        return zlib.crc32(repr(self.pairs).encode()) % 2**20


class Generating(anyrank.Task):
    def count(self, batch):
        return (batch["labels"][:, 1:] != -100).sum()

    def step(self, model, batch):
        values = {"loss": model(**batch).loss}
        if not model.training:
            tokens = batch["input_ids"]
            said = model.generate(tokens, max_new_tokens=tokens.shape[1], pad_token_id=0)
            values["metric_inputs"] = said.tolist(), tokens.tolist()
        return values


TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel({f"w{n}": n for n in range(32)}, "w0"))
)


class Holding:
    def __init__(self):
        self.parts = {"tokenizer": TOKENIZER}

    def __call__(self, samples):
        return texts.pad(samples)


def using_global(samples):
    assert len(TOKENIZER) == 32
    return texts.pad(samples)
