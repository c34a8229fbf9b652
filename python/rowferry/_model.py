"""Scores data frames with a model of `rowferry train`."""

import functools
import json
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidError
from ._frames import altered_columns, column_values, write_parquet

LINES_AT_ONCE = 512


class Model:
    """The weights of the model in `dir`, which `rowferry train --out` has written.

    It loads the newest good checkpoint. A run that did not finish needs `unfinished`. Threads may
    share a model, and so may processes that are forked from its own. A pickle names the folder.
    """

    __module__ = "rowferry"

    def __init__(self, dir: str | os.PathLike[str], *, unfinished: bool = False) -> None:
        self._dir = os.fspath(dir)
        self._native = _native.Model(self._dir, unfinished)
        self._load = functools.partial(Model, os.path.abspath(self._dir), unfinished=unfinished)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._load, (), self.step

    def __setstate__(self, step: int) -> None:
        if step != self.step:
            raise InvalidError(
                f"the pickled model was of step {step}, but {self._dir} now has step {self.step}; "
                "make a new Model of that folder"
            )

    @property
    def step(self) -> int:
        """The step of its checkpoint."""
        return self._native.step

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return self._native.columns

    def predict(self, data: Any, *, allow_unseen: str | Sequence[str] = ()) -> NDArray[np.float32]:
        """The probability of a positive for each row, just as `rowferry predict` gives it.

        `data` is a frame of pandas or Polars, any table of Arrow, or the path of a file. Columns
        are matched by name, and others are ignored. Those in `allow_unseen` may be mostly new.
        """
        allowed = [allow_unseen] if isinstance(allow_unseen, str) else list(allow_unseen)
        if isinstance(data, str | os.PathLike):
            return self._predict(os.fspath(data), None, allowed)
        if self._native.is_libsvm:
            return self._predict_lines(column_values(data, "features"))
        # Through Parquet, a frame's cells are read by the same code as those of a file.
        with open(os.memfd_create("frame"), "wb") as file:
            rows = write_parquet(data, self._native.reads, file)
            file.flush()
            if not rows:
                return np.empty(0, np.float32)
            for doubt in altered_columns(
                data, dict(zip(self.columns, self._native.types, strict=True))
            ):
                warnings.warn(doubt, stacklevel=2)
            return self._predict(f"/proc/self/fd/{file.fileno()}", rows, allowed)

    def _predict_lines(self, lines: list[Any]) -> NDArray[np.float32]:
        scores = bytearray()
        for start in range(0, len(lines), LINES_AT_ONCE):
            rows = [{"features": line} for line in lines[start : start + LINES_AT_ONCE]]
            scores += self._native.predict_request(
                json.dumps({"rows": rows}, default=lambda _: None)
            )
        return np.frombuffer(scores, np.float32)

    def _predict(self, path: str, rows: int | None, allowed: list[str]) -> NDArray[np.float32]:
        scores, doubts = self._native.predict(path, rows, allowed)
        for doubt in doubts:
            warnings.warn(doubt.replace("--allow-unseen ", "allow_unseen="), stacklevel=3)
        return np.frombuffer(scores, np.float32)

    def __repr__(self) -> str:
        return f"Model({self._dir!r}, step={self.step})"
