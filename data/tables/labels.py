"""A column of labels as classes or amounts, for tables and for text alike."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...general_util.errors import UserError
from .columns import CATEGORIES, NUMBERS, Column
from .spelling import PLAIN_NUMBER, USUALLY_MISSING, Spelling


def read_labels(
    name: str,
    cells: Sequence[Any],
    places: np.ndarray | None = None,
    *,
    kind: str | None = None,
    known: Sequence[str] = (),
) -> Column:
    """`cells` has a label for each row, or else `places` says which of them each row has.

    Without a `kind`, numbers with fractions are amounts and all else is classes. A class that is
    one of the `known` in another spelling gets that name.
    """
    spelling, places = Spelling(), np.arange(len(cells)) if places is None else places
    texts = [spelling.category(None if cell is None else str(cell)) for cell in cells]
    filled = [text for text in texts if not spelling.means_no_number(text)]
    numbers = {text: float(text) for text in filled if PLAIN_NUMBER.fullmatch(text)}
    are_numbers = all(text in numbers for text in filled)
    if kind == NUMBERS or (not kind and are_numbers and any(n % 1 for n in numbers.values())):
        for text in (text for text in filled if not np.isfinite(numbers.get(text, np.inf))):
            raise UserError(
                f"the target {name!r} has {text[:80]!r}, which is no number.\n"
                "Correct it, or use task=classification for classes."
            )
        return Column(NUMBERS, np.array([numbers.get(text, np.nan) for text in texts])[places])
    return as_classes(Column.of_categories(texts, places), known)


def as_classes(column: Column, known: Sequence[str] = ()) -> Column:
    """Words such as NA become missing, and a class in several spellings gets the commonest."""
    spelling, known_names = Spelling(), set(known)
    words = [name for name in (*column.names, *known) if not spelling.means_no_number(name)]
    are_values = words and all(PLAIN_NUMBER.fullmatch(w) or w in ("true", "false") for w in words)
    # Among codes such as ZA or EMEA, NA is Namibia or North America.
    are_codes = any(re.fullmatch("(?!(NO|YES|POS|NEG)$)[A-Z]{2,5}", word) for word in words)

    def is_missing(name: str) -> bool:
        if name in known_names or (name == "NA" and are_codes):
            return False
        return spelling.means_no_number(name) if are_values else name.lower() in USUALLY_MISSING

    are_initials = "".join(sorted({word.lower() for word in words})) in ("ny", "fm", "ft")
    plain = str.lower if are_initials else _plain
    counts = np.bincount(column.values, minlength=len(column.names))
    by_count = [column.names[place] for place in np.argsort(-counts, kind="stable")]
    usual: dict[str, str] = {}
    for name in (*known, *by_count):
        usual.setdefault(plain(name), name)
    names = [
        "" if is_missing(name) else name if name in known_names else usual[plain(name)]
        for name in column.names
    ]
    return Column.of_categories(names, column.values)


def _plain(name: str) -> str:
    """What a class's spellings share. Case tells letters and symbols apart: a and A, Co and CO."""
    name = unicodedata.normalize("NFKC", name)
    if PLAIN_NUMBER.fullmatch(name):
        return name
    word = name.removesuffix(".") if name[-2:-1].isalpha() else name
    is_word = sum(map(str.isalpha, word)) > 2 or word.casefold() in ("no", "ok", "ja", "si")
    return word.casefold() if is_word else name


def classes_of(column: Column) -> list[str]:
    """Those that occur, sorted, as numbers if they all are."""
    assert column.kind == CATEGORIES
    found = (column.names[place] for place in np.flatnonzero(np.bincount(column.values)))
    classes = [name for name in found if name]
    return sorted(classes, key=float) if all(map(PLAIN_NUMBER.fullmatch, classes)) else classes


def label_rows(logits: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Each sample's likeliest class and its probability. A lone logit is the second class's."""
    if logits.shape[1] == 1:
        numbers, probabilities = (logits[:, 0] > 0).long(), logits[:, 0].abs().sigmoid()
    else:
        numbers, probabilities = logits.argmax(1), logits.softmax(1).amax(1)
    labels = [classes[n] if n < len(classes) else n for n in numbers.tolist()]
    pairs = zip(labels, probabilities.tolist(), strict=True)
    return [{"label": label, "probability": f"{p:.7g}"} for label, p in pairs]
