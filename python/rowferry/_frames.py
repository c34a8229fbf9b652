"""Writes the columns that a model reads as Parquet, from any kind of data frame."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from ._errors import InvalidError

Reads = Callable[[str], bool]


def write_parquet(frame: Any, reads: Reads, file: BinaryIO) -> int:
    """Returns the number of rows."""
    polars = sys.modules.get("polars")
    if polars and isinstance(frame, polars.DataFrame | polars.LazyFrame):
        frame = frame.lazy()
        frame = frame.select(polars.nth(_places(frame.collect_schema().names(), reads))).collect()
        frame.write_parquet(file, compression="uncompressed", statistics=False)
        return len(frame)
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InvalidError(
            "predict takes a frame of pandas or Polars, a table of Arrow or a path, not a "
            f"{type(frame).__name__}; pandas.DataFrame(rows) makes one of dicts"
        )
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InvalidError("reading this frame needs pyarrow; pip install pyarrow") from error
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        table = _table_of_pandas(frame, reads)
    else:
        table = pyarrow.table(frame)
        table = table.select(_places(table.column_names, reads))
    pyarrow.parquet.write_table(
        table, file, compression="none", write_statistics=False, store_schema=False
    )
    return len(table)


def _names(frame: Any) -> list[Any]:
    """Those of a frame that holds its columns. A stream or a query has none."""
    if hasattr(frame, "column_names"):
        return list(frame.column_names)
    return list(frame.columns) if hasattr(frame, "shape") else []


def column_values(frame: Any, name: str) -> list[Any]:
    frame = frame.collect() if hasattr(frame, "collect") else frame
    for found in _names(frame):
        if str(found).strip().lower() == name:
            return list(np.asarray(frame[found], object))
    raise InvalidError(f'the model reads the column "{name}", which the frame lacks; add it')


def altered_columns(frame: Any, types: dict[str, str]) -> Iterator[str]:
    """Warns where the library that read a file has probably changed its cells."""
    types = {name.strip().lower(): kind for name, kind in types.items()}
    for name in _names(frame):
        kind = types.get(str(name).strip().lower())
        if kind not in ("text", "whole", "id"):
            continue
        column = frame[name]
        spelling = str(column.type if hasattr(column, "type") else column.dtype).lower()
        is_float = spelling.startswith(("float", "double"))
        if not is_float and not spelling.startswith(("int", "uint")):
            continue
        values = np.asarray(column, float)
        if kind == "text" and not np.isnan(values).all():
            why = "has numbers where training had text, which loses the zeros of 01234 and 1.10"
        elif is_float and (abs(values) > 2**53).any():
            why = "has floats, which cannot hold ids as long as these"
        else:
            continue
        yield f"column {name!r} {why}; read it as text, in pandas with dtype=str"


def _places(names: Iterable[str], reads: Reads) -> list[int]:
    """With no column that the model reads, the error names those that there are."""
    names = list(names)
    return [at for at, name in enumerate(names) if reads(name)] or list(range(len(names)))


def _table_of_pandas(frame: Any, reads: Reads) -> Any:
    import pyarrow

    columns = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            columns.append((str(name), frame.index.get_level_values(level).to_series()))
    columns = [columns[at] for at in _places((name for name, _ in columns), reads)]
    arrays = []
    for _, column in columns:
        try:
            arrays.append(pyarrow.array(column, from_pandas=True))
        except (pyarrow.ArrowException, OverflowError):
            # Arrow has no type for a mix of numbers and text, which pandas writes to CSV like this.
            texts = column.astype(object).map(str, na_action="ignore")
            arrays.append(pyarrow.array(texts, pyarrow.string(), from_pandas=True))
    return pyarrow.table(arrays, names=[name for name, _ in columns])
