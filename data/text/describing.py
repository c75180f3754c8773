"""What the log says of a file of text."""

import itertools
from typing import Any

from .datasets import TokenBlocks, TokenisedText
from .encoding import LABELLED, Format, ids_of

_SHOWN_CHARACTERS, _SHOWN_STRETCHES = 400, 8


def describe_file(path: str, dataset: TokenisedText | TokenBlocks, form: Format) -> str:
    if isinstance(dataset, TokenBlocks):
        blocks = f"{len(dataset):,} blocks of {dataset.lengths[0]:,}"
        return f"{path}: {dataset.tokens:,} tokens, in {blocks}."
    found = dataset.summary
    samples = f"{len(dataset):,} samples with {found['tokens']:,} tokens"
    line = f"{path}: {found['rows']:,} rows give {samples}"
    line += f", of which {found['learnt']:,} are learnt." if found["learnt"] else "."
    counts = {
        "Long rows that are split": found["split_rows"],
        f"Rows that are cut to {form.max_length:,} tokens": found["cut_rows"],
        "Rows with nothing to learn, which are left out": found["idle_rows"]
        + found["samples"]
        - len(dataset),
    }
    return line + "".join(f" {what}: {count:,}." for what, count in counts.items() if count)


def describe_sample(
    dataset: TokenisedText, form: Format, tokenizer: Any, classes: list[str] | None
) -> str:
    """The first, on one line. Control characters are escaped, so it cannot steer a terminal."""
    tokens, parts, start = dataset.sequence(0), [], 0
    for is_learnt, group in itertools.groupby(tokens >= 0):
        stop = start + len(list(group))
        text = tokenizer.decode(ids_of(tokens[start:stop]).tolist())
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        text = "".join(own if own.isprintable() else repr(own)[1:-1] for own in text)
        parts.append(f"⟦{text}⟧" if is_learnt else text)
        start = stop
    shown = "".join(parts[:_SHOWN_STRETCHES]) + " …" * (len(parts) > _SHOWN_STRETCHES)
    if form.task in LABELLED:
        label = dataset[0]["labels"].item()
        shown += f" → ⟦{classes[label][:80]!r}⟧" if classes else f" → ⟦{label:g}⟧"
    return f"The first sample, with its learnt part in ⟦ ⟧: {shown}"
