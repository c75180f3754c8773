"""What the log says of a file of text."""

import itertools
from typing import Any

from .datasets import TokenBlocks, TokenisedText
from .encoding import Format, ids_of

_SHOWN_CHARACTERS, _SHOWN_STRETCHES = 400, 8


def describe_file(path: str, dataset: TokenisedText | TokenBlocks, form: Format) -> str:
    if isinstance(dataset, TokenBlocks):
        return (
            f"{path}: {dataset.tokens:,} tokens, in {len(dataset):,} blocks of {form.max_length:,}."
        )
    found = dataset.summary
    line = f"{path}: {found['samples']:,} samples with {found['tokens']:,} tokens"
    line += f", of which {found['learnt']:,} are learnt." if found["learnt"] else "."
    line += f" data.max_length={form.max_length} cut off "
    if found["cut"]:
        line += f"{found['cut']:,} tokens, from {found['cut_rows']:,} of {found['rows']:,} rows."
    else:
        line += "nothing."
    if idle := found["rows"] - found["samples"]:
        line += f" Rows with nothing to learn are left out: {idle:,}."
    return line


def describe_sample(dataset: TokenisedText, form: Format, tokenizer: Any) -> str:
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
    if form.task in ("classification", "regression"):
        label = dataset[0]["labels"].item()
        names = list(dataset.class_numbers)
        shown += f" → ⟦{names[label][:80]!r}⟧" if names else f" → ⟦{label:g}⟧"
    return f"The first sample, with its learnt part in ⟦ ⟧: {shown}"
