"""Choosing the task that a table's targets ask for, and the columns that the model gets."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from ...general_util.errors import UserError
from .columns import CATEGORIES, DATES, NUMBERS, Column
from .encoding import Feature
from .spelling import PLAIN_NUMBER, Spelling, override

_FEW_VALUES = 20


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


def without_missing_words(column: Column, spelling: Spelling) -> Column:
    """Among classes that are numbers or truth values, NA is no class."""
    others = [name for name in column.names if not spelling.means_no_number(name)]
    if not others or not all(PLAIN_NUMBER.fullmatch(n) or n in ("true", "false") for n in others):
        return column
    names = ["" if spelling.means_no_number(name) else name for name in column.names]
    return Column.of_categories(names, column.values)


def fitted_target(name: str, column: Column, rows: np.ndarray, training: np.ndarray) -> Feature:
    """The classes are those of all `rows`, so that every fold has the same."""
    if column.kind != CATEGORIES:
        if not (feature := Feature.fitted(name, column, training)).std:
            raise _one_value(name, feature.mean)
        return feature
    classes = [column.names[place] for place in np.flatnonzero(np.bincount(column.values[rows]))]
    if len(classes) == 1:
        raise _one_value(name, classes[0])
    if len(classes) > max(_FEW_VALUES, len(rows) // 2):
        raise UserError(
            f"the target {name!r} has {len(classes):,} classes in {len(rows):,} rows, so few of "
            "them recur.\nCheck data.target. For amounts, use task=regression."
        )
    if all(map(PLAIN_NUMBER.fullmatch, classes)):
        classes.sort(key=float)
    return Feature(name, CATEGORIES, categories=classes)


def refuse_misspelt_classes(name: str, column: Column) -> None:
    """A rare Yes beside many a yes. Classes such as a and A are about equally common."""
    counts = np.bincount(column.values, minlength=len(column.names)).tolist()
    usual: dict[str, tuple[int, str]] = {}
    for count, own in sorted(zip(counts, column.names, strict=True), reverse=True):
        plain = unicodedata.normalize("NFKC", own).casefold().removesuffix(".")
        most, other = usual.setdefault(plain, (count, own))
        if plain and 5 * count <= most:
            raise UserError(
                f"the target {name!r} is {other!r} in {most:,} rows and {own!r} in {count:,}.\n"
                f"Spell them alike, or if they are two classes, name {name!r} in data.categorical."
            )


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


def refuse_misleading(
    inputs: Mapping[str, Column],
    targets: Mapping[str, Column],
    rows: np.ndarray,
    dropped: list[str],
) -> None:
    """Columns from which a model would learn nothing, or the answer."""
    faults = {}
    for name, column in inputs.items():
        # These are the names that DuckDB and pandas give a column without one.
        if re.fullmatch(r"column\d+|Unnamed: \d+", name) and counts_rows(column):
            faults[name] = "has no name of its own, and numbers the rows"
        elif len(column.names) >= len(rows) and np.bincount(column.values[rows]).max() == 1:
            faults[name] = "has another text in every row"
        for target, other in targets.items():
            if _are_equal(column, other, rows[:100]) and _are_equal(column, other, rows):
                faults[name] = f"equals the target {target!r}"
    if faults:
        listed = "; ".join(f"the column {name!r} {fault}" for name, fault in [*faults.items()][:10])
        raise UserError(f"{listed}.\nAdd {override('drop', [*dropped, *faults])}")


def counts_rows(column: Column) -> bool:
    values = column.values
    is_likely = column.kind == NUMBERS and len(values) > 2 and values[1] - values[0] == 1
    return bool(is_likely and (np.diff(values) >= 1).all() and not (values % 1).any())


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
