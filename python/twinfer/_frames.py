"""Data frames as CSV, which the library reads as it does a user's file."""

import csv
import datetime
import io
import math
from collections.abc import Mapping
from typing import Any

from twinfer._errors import ScenarioError

SECOND = datetime.timedelta(seconds=1)
MILLISECOND = datetime.timedelta(milliseconds=1)


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    return hasattr(value, "columns")


def to_csv(frame: Any) -> str:
    """`frame` may also be a dict of columns, as a result has them."""
    columns = dict(_as_cells(str(name), values) for name, values in _columns(frame).items())
    if len({len(cells) for cells in columns.values()}) > 1:
        raise ScenarioError("the table's columns differ in length")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue()


def _columns(frame: Any) -> Mapping[Any, Any]:
    if isinstance(frame, Mapping):
        return frame
    if hasattr(frame, "to_pydict"):
        return frame.to_pydict()
    if hasattr(frame, "write_csv"):
        return frame.to_dict(as_series=False)
    if not hasattr(frame, "reset_index"):
        raise ScenarioError(f"a {type(frame).__name__} is no table; give a DataFrame of pandas or polars")
    if frame.columns.has_duplicates:
        raise ScenarioError(f"the table has two columns named `{frame.columns[frame.columns.duplicated()][0]}`")
    index_columns = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_columns:
        frame = frame.reset_index(index_columns)
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def _as_cells(name: str, values: Any) -> tuple[str, list[Any]]:
    """A column's header, and its cells."""
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise ScenarioError(f"the table's column `{name}` is no list")
    # This is how pandas' `to_dict` gives a column, by the frame's index.
    if isinstance(values, Mapping):
        values = list(values.values())
    # NumPy's times in nanoseconds would become plain integers.
    if str(getattr(values, "dtype", "")) in ("timedelta64[ns]", "datetime64[ns]"):
        values = values.astype(str(values.dtype).replace("ns", "us"))
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    # A `timestamp` has the unit of its trace's format, which need not be seconds.
    if name.lower() == "timestamp" and any(isinstance(value, datetime.timedelta) for value in values):
        name = "arrival_s"
    unit = MILLISECOND if name.lower().endswith("ms") else SECOND
    cells = [_cell(value, unit) for value in values]
    if name.lower() == "predicted_output_len":
        cells = [max(round(cell), 1) if isinstance(cell, float) and math.isfinite(cell) else cell for cell in cells]
    return name, cells


def _cell(value: Any, unit: datetime.timedelta) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, datetime.timedelta):
        return value / unit
    # One missing value makes floats of a column of whole numbers.
    if isinstance(value, float) and value.is_integer():
        return int(value)
    # In a file, a cell of several lines may be a stray quote, and is refused.
    if isinstance(value, str):
        return " ".join(value.splitlines())
    # The `hash_ids` of a trace have no sign, and Python's hashes do.
    if isinstance(value, list | tuple):
        return [each % 2**64 if isinstance(each, int) else each for each in value]
    # NaN and NaT differ from themselves, and pandas' NA does not say.
    is_missing = (value != value) is not False  # noqa: PLR0124
    return None if is_missing else value
