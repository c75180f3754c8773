"""What was done with each column: as a line for the log, and as a recipe for an export."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np

from .columns import CATEGORIES, DATES, Column
from .encoding import FARTHEST, PERIODS, Encoding, Feature
from .fitting import counts_rows
from .spelling import PLAIN_NUMBER, USUALLY_MISSING, override

_SHOWN = 5


def input_line(own: Feature, column: Column, one_hot: bool) -> str:
    missing = int(column.is_missing.sum())
    if own.kind == CATEGORIES:
        named = [name for name in own.categories if name]
        parts = [
            f"{len(named):,} categories ({_some(named)})",
            "one-hot" if one_hot else "embedded",
        ]
        if rare := len(set(column.names) - {"", *named}):
            parts.append(f"{rare:,} more that are too rare count as unseen")
        if missing:
            parts.append(f"{missing:,} missing, as a category")
        return f"Column {own.name!r}: {', '.join(parts)}.{_doubts(named)}"
    parts = [f"numbers, standardised from {own.mean:.6g} ± {own.std:.6g}"]
    if own.kind == DATES:
        middle = datetime(1970, 1, 1) + timedelta(seconds=min(own.mean, 2.5e11))
        parts = [f"dates ({own.date_format}), standardised around {middle:%Y-%m-%d}"]
        parts += [f"with their place in the {' and the '.join(own.cycles)}"] * bool(own.cycles)
    if not own.std:
        parts = [f"{own.kind}, all alike in the training rows and so set to 0"]
    if missing:
        parts.append(
            f"{missing:,} missing, {'marked and ' * own.marks_missing}filled with the mean"
        )
    doubt = " It rises with every row: if it is an id, name it in data.drop." * counts_rows(column)
    return f"Column {own.name!r}: {', '.join(parts)}.{doubt}"


def target_line(own: Feature) -> str:
    if own.kind == CATEGORIES:
        classes = f"{len(own.categories):,} classes ({_some(own.categories)})"
        return f"Column {own.name!r}: the target, {classes}.{_missing_word(own.categories)}"
    return (
        f"Column {own.name!r}: the target, numbers, standardised from {own.mean:.6g} ± "
        f"{own.std:.6g} for training."
    )


def _some(names: list[str]) -> str:
    return ", ".join(
        [*(repr(name[:30]) for name in names[:_SHOWN]), *["…"] * (len(names) > _SHOWN)]
    )


def _doubts(names: list[str]) -> str:
    if names and all(map(PLAIN_NUMBER.fullmatch, names)):
        return " If they are amounts, name it in data.numeric."
    return _missing_word(names)


def _missing_word(names: list[str]) -> str:
    words = [name for name in names if name.lower() in USUALLY_MISSING]
    return f" If {words[0]!r} means missing, add {override('missing', words)}" if words else ""


def unseen_lines(encoding: Encoding, columns: dict[str, Column]) -> list[str]:
    lines = []
    for own in (own for own in encoding.inputs if own.kind == CATEGORIES):
        column = columns[own.name]
        if (is_new := column.places_in(own.categories) < 0).any():
            names = [column.names[place] for place in np.flatnonzero(is_new)]
            lines.append(
                f"Column {own.name!r}: {int(is_new[column.values].sum()):,} rows have categories "
                f"that training saw once or never ({_some(names)})."
            )
    return lines


def recipe(encoding: Encoding) -> dict[str, Any]:
    """An entry for each number of the model's input and output. docs/tables.md explains them."""
    inputs = [entry for own in encoding.inputs for entry in _entries(own, encoding.one_hot)]
    outputs: list[dict[str, Any]] = []
    for own in encoding.targets:
        if own.kind != CATEGORIES:
            outputs.append(_standardised(own))
        else:
            classes = own.categories[encoding.task == "binary" :]
            outputs += [{"column": own.name, "as": "logit", "class": name} for name in classes]
    return {"inputs": inputs, "outputs": outputs}


def _standardised(own: Feature) -> dict[str, Any]:
    return {"column": own.name, "as": "standardised", "mean": own.mean, "std": own.std}


def _entries(own: Feature, one_hot: bool) -> list[dict[str, Any]]:
    column = {"column": own.name}
    if own.kind == CATEGORIES and one_hot:
        equals = [column | {"as": "equals", "category": name} for name in own.categories]
        return [column | {"as": "other", "categories": own.categories}, *equals]
    if own.kind == CATEGORIES:
        return [column | {"as": "category", "categories": own.categories}]
    unit = {"unit": "seconds since 1970, UTC"} if own.kind == DATES else {}
    waves = [
        {**column, "as": wave, "period": PERIODS[cycle], **unit}
        for cycle in own.cycles
        for wave in ("sin", "cos")
    ]
    mark = [column | {"as": "is_missing"}] * own.marks_missing
    return [_standardised(own) | {"limit": FARTHEST} | unit, *waves, *mark]
