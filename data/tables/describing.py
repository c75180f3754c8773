"""What was done with each column: as a line for the log, and as a recipe for an export."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np

from .columns import CATEGORIES, DATES, Column
from .encoding import FARTHEST, PERIODS, Encoding, Feature, some_of
from .spelling import PLAIN_NUMBER


def input_line(own: Feature, column: Column, rows: np.ndarray, one_hot: bool) -> str:
    missing = int(column.is_missing[rows].sum())
    if own.kind == CATEGORIES:
        named = [name for name in own.categories if name]
        parts = [
            f"{len(named):,} categories ({some_of(named)})",
            "one-hot" if one_hot else "embedded",
        ]
        if rare := len(set(column.names) - {"", *named}):
            parts.append(f"{rare:,} more that are too rare count as unseen")
        if missing:
            parts.append(f"{missing:,} missing, as a category")
        are_codes = bool(named) and all(map(PLAIN_NUMBER.fullmatch, named))
        doubt = " If they are amounts, name it in data.numeric." * are_codes
        return f"Column {own.name!r}: {', '.join(parts)}.{doubt}"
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
    return f"Column {own.name!r}: {', '.join(parts)}."


def target_line(own: Feature) -> str:
    if own.kind == CATEGORIES:
        classes = f"{len(own.categories):,} classes ({some_of(own.categories)})"
        doubt = " If NA means missing, add data.missing=NA." * ("NA" in own.categories)
        return f"Column {own.name!r}: the target, {classes}.{doubt}"
    return (
        f"Column {own.name!r}: the target, numbers, standardised from {own.mean:.6g} ± "
        f"{own.std:.6g} for training."
    )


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
