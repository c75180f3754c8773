"""Finding a table's rows of totals and subtotals, which are no samples."""

import re
from collections.abc import Callable

import numpy as np

TOTAL = re.compile(r"(?i)\b((sub)?total\w*|sum|(zwischen)?summe|gesamt\w*)\b")
_MOST_ROWS_WITH_SUBTOTALS = 100_000


def rows_of_sums(
    columns: list[np.ndarray], text_at: Callable[[int], str], ends: list[int]
) -> set[int]:
    """By the columns of numbers and each row's text. `ends` are the rows that may sum up all."""
    subtotals = [
        _subtotals(column) if ends and len(column) <= _MOST_ROWS_WITH_SUBTOTALS else set()
        for column in columns
    ]
    candidates = set(ends).union(*subtotals)
    return {row for row in candidates if _holds_totals(columns, subtotals, row, text_at(row))}


def _subtotals(column: np.ndarray) -> set[int]:
    """If the column consists of groups that each end in their sum: those rows, and a grand total.

    Their labels cannot tell, since a run need not read that column.
    """
    values, last = np.abs(np.nan_to_num(column)), len(column) - 1
    above = np.append(0, values.cumsum())
    for row in (last, last - 1):
        found, parts = list[int](), 0
        # Any column of zeros and ones has groups of one, which would take long to follow.
        while row > 0 and parts > 2 * len(found) - 9:
            start = int(above.searchsorted(above[row] - 1.001 * values[row]))
            if above[row] - above[start] < 0.999 * values[row]:
                break
            found.append(row)
            parts += int(np.count_nonzero(values[start:row]))
            row = start - 1
        if row < 0 and parts > max(9, 2 * len(found)):
            has_grand_total = np.isclose(values[last], values[found].sum(), 1e-3, 0)
            return {*found, last} if has_grand_total else set(found)
    return set()


def _holds_totals(
    columns: list[np.ndarray], subtotals: list[set[int]], row: int, text: str
) -> bool:
    """Whether it holds subtotals, or as the first or the last row the sums of the others."""
    is_named, are_sums = bool(TOTAL.search(text)), []
    for column, rows in zip(columns, subtotals, strict=True):
        if row in rows:
            are_sums.append(True)
        elif abs(value := column[row]) > 0:
            parts = column[:-1] if row else column[1:]
            is_largest = not (np.abs(parts[:100]) >= abs(value)).any()  # Quick, and rare.
            is_sum = is_largest and abs(np.nansum(parts) / value - 1) < 1e-4
            # A few small numbers may add up to another by chance.
            are_sums.append(bool(is_sum and (np.abs(parts) > 0).sum() > (4 if is_named else 9)))
    return any(are_sums) and (is_named or 2 * sum(are_sums) >= len(are_sums))
