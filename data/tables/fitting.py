"""Choosing the task that a table's targets ask for, and the columns that the model gets."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ...general_util.errors import UserError
from .columns import CATEGORIES, DATES, NUMBERS, Column
from .encoding import Feature
from .labels import classes_of
from .spelling import PLAIN_NUMBER, override

_FEW_VALUES = 20
# With the names that the reader, pandas and R give a column without one.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(u?u?id|idx)|id[\W_].*|index|level_\d|key|n[or]\.?|#|row[\W_]?(n\w*|id|index)?)"
    r"|.*[a-z]I[dD]|column0+|Unnamed: [\d.]+|\.\.\.\d+"
)
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(t|time|year|month|week|day|hour|step|epoch|period|age)s?")
_TOTAL = re.compile(r"(?i)\b(total\w*|sum|summe|gesamt\w*)\b")


def as_target(name: str, column: Column, is_declared: bool, is_auto: bool) -> Column:
    """Whole numbers become classes, stay amounts, or are asked about."""
    if column.kind == DATES:
        raise UserError(f"the target {name!r} holds dates.\nSave them as numbers, such as of days.")
    if column.kind == CATEGORIES or is_declared:
        return column
    present = column.values[~column.is_missing]
    if not present.size or (present % 1).any():
        return column
    values, counts = np.unique(present, return_counts=True)
    if len(values) <= 2:
        names = [*(str(int(value)) for value in values), ""]
        return Column.of_categories(names, values.searchsorted(column.values))
    # Classes recur, or else are numbered without gaps.
    has_gaps = values[-1] - values[0] >= len(values)
    if len(values) > _FEW_VALUES and has_gaps and 10 * (counts == 1).sum() >= len(values):
        return column
    answers = "task=classification", "task=regression"
    if not is_auto:
        answers = f"{name!r} to data.categorical", "to data.numeric"
    raise UserError(
        f"the target {name!r} has {len(values):,} whole numbers from {values[0]:.0f} to "
        f"{values[-1]:.0f}, which may be classes or amounts.\nAdd {answers[0]} for classes, or "
        f"{answers[1]} for amounts."
    )


def fitted_target(name: str, column: Column, rows: np.ndarray, training: np.ndarray) -> Feature:
    """The classes are those of all `rows`, so that every fold has the same."""
    if column.kind != CATEGORIES:
        if not (feature := Feature.fitted(name, column, training)).std:
            raise _one_value(name, feature.mean)
        return feature
    classes = classes_of(Column(CATEGORIES, column.values[rows], column.names))
    if len(classes) == 1:
        raise _one_value(name, classes[0])
    if len(classes) > max(_FEW_VALUES, len(rows) // 2):
        raise UserError(
            f"the target {name!r} has {len(classes):,} classes in {len(rows):,} rows, so few of "
            "them recur.\nCheck data.target. For amounts, use task=regression."
        )
    return Feature(name, CATEGORIES, categories=classes)


def _one_value(name: str, value: object) -> UserError:
    return UserError(
        f"the target {name!r} is {value!r} in every training row, so there is nothing to learn.\n"
        "Check data.target."
    )


def task_of(targets: Sequence[Feature], asked: str) -> str:
    """`asked` is the config's task, which has decided the targets' kinds if it is a built-in."""
    if all(own.kind == NUMBERS for own in targets):
        return "regression"
    if len(targets) == 1 and asked != "binary":
        return "classification"
    odd = [own for own in targets if len(own.categories) != 2]
    if not odd and asked != "classification":
        return "binary"
    if len(targets) == 1:
        raise UserError(
            f"task=binary needs two classes, and {odd[0].name!r} has {len(odd[0].categories):,}.\n"
            "Use task=classification."
        )
    raise UserError(
        "several targets must all be amounts, or each have two classes.\nUse task=regression or "
        "task=binary, or train a run for each target."
    )


def row_of_totals(columns: Mapping[str, Column], count: int) -> int | None:
    """The first or the last row, if it holds the sums of the others."""
    for row, others in ((count - 1, slice(-1)), (0, slice(1, None))):
        are_sums, words = [], ""
        for column in columns.values():
            if column.kind == CATEGORIES:
                words += f" {column.names[column.values[row]]}"
            elif column.kind == NUMBERS and abs(value := column.values[row]) > 0:
                parts = column.values[others]
                is_largest = not (np.abs(parts[:100]) >= abs(value)).any()  # Quick, and rare.
                is_sum = is_largest and abs(np.nansum(parts) / value - 1) < 1e-4
                are_sums.append(bool(is_sum and (np.abs(parts) > 0).sum() > 4))
        if any(are_sums) and (_TOTAL.search(words) or 2 * sum(are_sums) >= len(are_sums)):
            return row
    return None


def reason_to_leave_out(name: str, column: Column, rows: np.ndarray) -> str | None:
    """For a column that says nothing about a row but which one it is."""
    if column.is_missing.all():
        return "is empty"
    if len(column.names) >= len(rows) and np.bincount(column.values[rows]).max() == 1:
        return "has another text in every row"
    if _ID_NAME.fullmatch(name) and column.kind != DATES:
        values = column.values[rows]
        # The index of joined frames starts again with each.
        is_id = 2 * len(np.unique(values)) >= len(rows) or (np.diff(values) == 1).mean() > 0.9
        return "is an id" if is_id and not (values % 1 > 0).any() else None
    return None


def numbers_rows(
    name: str, column: Column, targets: Mapping[str, Column], rows: np.ndarray
) -> bool:
    """For a column that is not named as an id. One that the target follows is asked about."""
    if column.kind != NUMBERS or len(rows) < _FEW_VALUES or _TIME_NAME.fullmatch(name):
        return False
    first = column.values[rows[:1000]]
    if (first % 1).any() or len(np.unique(first)) < len(first):
        return False
    values = column.values[rows]
    order = np.argsort(values)
    is_dense, rises = np.ptp(values) < 2 * len(rows), (np.diff(values) > 0).all()
    if not ((is_dense or rises) and np.diff(values[order]).all()):
        return False
    for target, answers in targets.items():
        if _disorder(answers, rows[order]) < (0.5 if is_dense else 0.02):
            raise UserError(
                f"the column {name!r} looks like a row number, and the target {target!r} is sorted "
                "along it, which would give the answer away.\nName it in data.drop, or in "
                "data.numeric if new rows will have it with the same meaning."
            )
    return bool(rises and is_dense and values[0] in (0, 1))


def _disorder(target: Column, rows: np.ndarray) -> float:
    """How much neighbours differ: 1 for a random order, and near 0 for a sorted one."""
    values = target.values[rows]
    if target.kind == CATEGORIES:
        found, chance = np.diff(values) != 0, 1 - ((np.bincount(values) / len(rows)) ** 2).sum()
    else:
        found, chance = np.diff(values) ** 2, 2 * values.var()
    return float(found.mean() / chance) if chance else 1.0


def refuse_copies_of_targets(
    inputs: Mapping[str, Column],
    targets: Mapping[str, Column],
    rows: np.ndarray,
    dropped: list[str],
) -> None:
    copies = {
        name: f"the column {name!r} equals the target {target!r}"
        for name, column in inputs.items()
        for target, other in targets.items()
        if _are_equal(column, other, rows[:100]) and _are_equal(column, other, rows)
    }
    if copies:
        listed = "; ".join([*copies.values()][:10])
        raise UserError(f"{listed}.\nAdd {override('drop', [*dropped, *copies])}")


def _are_equal(column: Column, target: Column, rows: np.ndarray) -> bool:
    """Apart from a few missing cells."""
    own, wanted = column.values[rows], target.values[rows]
    if column.kind == CATEGORIES:
        if target.kind != CATEGORIES or len(column.names) > len(target.names) + 1:
            return False
        own = np.where(column.is_missing[rows], np.nan, column.places_in(target.names)[own])
    elif target.kind == CATEGORIES:
        numbers = [float(n) if PLAIN_NUMBER.fullmatch(n) else np.nan for n in target.names]
        wanted = np.array(numbers)[wanted]
    is_same = own == wanted
    return bool((is_same | np.isnan(own)).all() and is_same.mean() >= 0.9)
