"""Between Arrow's arrays and the values of Python, NumPy and pandas."""

import json
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ..general_util import UserError


@cache
def arrow() -> Any:
    """pyarrow, which is optional and slow to import."""
    try:
        import pyarrow.compute
        import pyarrow.csv
        import pyarrow.parquet
    except ModuleNotFoundError as error:
        raise UserError("reading a table needs pyarrow.\nRun: pip install pyarrow") from error
    return pyarrow


def floats_of(cells: Any) -> np.ndarray:
    """With NaN for null. `to_numpy` would import pandas, which takes 0.4 s."""
    batch = arrow().record_batch([cells.cast("double", safe=False)], [""])
    return batch.to_tensor(null_to_nan=True).to_numpy()[:, 0]


def as_written(value: Any, kind: Any) -> Any:
    """Parquet gives every record the fields of all the others, as nulls. They are taken out."""
    if isinstance(value, dict):
        return {k: as_written(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and arrow().types.is_map(kind):
        return {key: as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [as_written(item, kind.value_type) for item in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


def as_json(value: Any) -> Any:
    """NumPy's numbers as Python's, and None for NaN and for pandas' NA and NaT."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind != "m":
        value = str(value) if value.dtype.kind == "M" else value.tolist()
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def _plain(value: Any) -> Any:
    """For what JSON has no type for."""
    return str(value) if (plain := as_json(value)) is value else plain


def array_of_values(values: list[Any]) -> Any:
    """Values of several types become text, as they would be in a CSV file."""
    pa, types = arrow(), set(map(type, values)) - {type(None)}
    if types & {list, dict}:
        return pa.array([None if value is None else [] for value in values], pa.list_(pa.null()))
    if len(types) < 2 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values])


def array_of_series(cells: Any) -> Any:
    """Lists, such as chats, become JSON: Arrow would give all their records one form and type."""
    if cells.dtype == object and list in set(map(type, cells.values)):
        values = map(as_json, cells)
        texts = [None if one is None else json.dumps(one, default=_plain) for one in values]
        return arrow().array(texts, arrow().json_())
    with suppress(arrow().ArrowException, OverflowError):
        array = arrow().array(cells.values, from_pandas=True)
        return array.combine_chunks() if isinstance(array, arrow().ChunkedArray) else array
    return array_of_values(list(map(as_json, cells)))
