"""What was done with each column: as a line for the log, and as a recipe for an export."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np

from .columns import CATEGORIES, DATES, Column, Frame
from .encoding import FARTHEST, PERIODS, Encoding, Feature, some_of
from .spelling import PLAIN_NUMBER


def column_lines(encoding: Encoding, frame: Frame) -> list[str]:
    one_hot = encoding.one_hot
    lines = [_input_line(f, frame.inputs[f.name], frame.rows, one_hot) for f in encoding.inputs]
    return [*lines, *map(_target_line, encoding.targets)]


def _input_line(feature: Feature, column: Column, rows: np.ndarray, one_hot: bool) -> str:
    missing = int(column.is_missing[rows].sum())
    if feature.kind == CATEGORIES:
        named = [name for name in feature.categories if name]
        how = "one-hot" if one_hot else "embedded"
        parts = [f"{len(named):,} categories ({some_of(named)})", how]
        if rare := len(set(column.names) - {"", *named}):
            parts.append(f"{rare:,} more that are too rare count as unseen")
        if missing:
            parts.append(f"{missing:,} missing, as a category")
        are_codes = bool(named) and all(map(PLAIN_NUMBER.fullmatch, named))
        doubt = " If they are amounts, name it in data.numeric." * are_codes
        return f"Column {feature.name!r}: {', '.join(parts)}.{doubt}"
    parts = [f"numbers, standardised from {feature.mean:.6g} ± {feature.std:.6g}"]
    if feature.kind == DATES:
        middle = datetime(1970, 1, 1) + timedelta(seconds=min(feature.mean, 2.5e11))
        parts = [f"dates ({feature.date_format}), standardised around {middle:%Y-%m-%d}"]
        if feature.cycles:
            parts.append(f"with their place in the {' and the '.join(feature.cycles)}")
    if not feature.std:
        parts = [f"{feature.kind}, all alike in the training rows and so set to 0"]
    if missing:
        how = "marked and filled" if feature.marks_missing else "filled"
        parts.append(f"{missing:,} missing, {how} with the mean")
    return f"Column {feature.name!r}: {', '.join(parts)}."


def _target_line(feature: Feature) -> str:
    if feature.kind == CATEGORIES:
        classes = f"{len(feature.categories):,} classes ({some_of(feature.categories)})"
        doubt = " If NA means missing, add data.missing=NA." * ("NA" in feature.categories)
        return f"Column {feature.name!r}: the target, {classes}.{doubt}"
    scale = f"standardised from {feature.mean:.6g} ± {feature.std:.6g} for training"
    return f"Column {feature.name!r}: the target, numbers, {scale}."


def recipe(encoding: Encoding) -> dict[str, Any]:
    """An entry for each number of the model's input and output. docs/tables.md explains them."""
    inputs = [entry for f in encoding.inputs for entry in _entries(f, encoding.one_hot)]
    outputs: list[dict[str, Any]] = []
    for feature in encoding.targets:
        if feature.kind != CATEGORIES:
            outputs.append(_standardised(feature))
        else:
            classes = feature.categories[encoding.task == "binary" :]
            outputs += [{"column": feature.name, "as": "logit", "class": name} for name in classes]
    return {"inputs": inputs, "outputs": outputs}


def _standardised(feature: Feature) -> dict[str, Any]:
    return {"column": feature.name, "as": "standardised", "mean": feature.mean, "std": feature.std}


def _entries(feature: Feature, one_hot: bool) -> list[dict[str, Any]]:
    column = {"column": feature.name}
    if feature.kind == CATEGORIES and one_hot:
        equals = [column | {"as": "equals", "category": name} for name in feature.categories]
        return [column | {"as": "other", "categories": feature.categories}, *equals]
    if feature.kind == CATEGORIES:
        return [column | {"as": "category", "categories": feature.categories}]
    unit = {"unit": "seconds since 1970, UTC"} if feature.kind == DATES else {}
    waves = [
        {**column, "as": wave, "period": PERIODS[cycle], **unit}
        for cycle in feature.cycles
        for wave in ("sin", "cos")
    ]
    mark = [column | {"as": "is_missing"}] * feature.marks_missing
    return [_standardised(feature) | {"limit": FARTHEST} | unit, *waves, *mark]
