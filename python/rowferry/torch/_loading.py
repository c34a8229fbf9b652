"""Fits a checkpoint to a model, which may have other tables, a new head or more rows."""

import contextlib
import secrets
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InvalidError
from ._choice import Sized
from ._comm.collectives import deserialize
from ._step.job_state import JobState, parameters_of
from ._step.row_state import entry_of
from ._tables import download, upload
from ._tables.proxies import TableParameter
from ._tables.table import Table

VERSION = 1


def _shape(value: Any) -> list[int]:
    return list(getattr(value, "shape", []))


def _grown(saved: Tensor, own: Tensor) -> Tensor:
    return torch.cat([saved, own.detach()[len(saved) :].to(saved.device)])


class Loading:
    def __init__(
        self,
        job: JobState,
        path: str,
        model: nn.Module,
        optimizers: list[Optimizer],
        *,
        weights_only: bool,
        skip: Iterable[str | nn.Module],
        grow: bool,
    ) -> None:
        self._job = job
        self._path = path
        self._model = model
        self._optimizers = optimizers
        self._weights_only = weights_only
        self._grow = grow
        self._skip = [
            self._name_of(one) for one in ([skip] if isinstance(skip, str | nn.Module) else skip)
        ]
        # A weight that is shared has several keys.
        self._own = model.state_dict(keep_vars=True)
        self._embeddings = {m.weight for m in model.modules() if isinstance(m, Sized)}
        self._skipped = {
            v for key, v in self._own.items() if self._is_skipped(key) and isinstance(v, Tensor)
        }

    def _name_of(self, part: str | nn.Module) -> str:
        if isinstance(part, str):
            return part.removesuffix(".")
        for name, module in self._model.named_modules():
            if module is part:
                return str(name)
        raise InvalidError(f"skip has a {type(part).__name__} that is no module of this model")

    def _is_skipped(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{name}.") for name in self._skip)

    def run(self) -> Any:
        """Returns what `rf.save` had put together, or None if there is no checkpoint."""
        checkpoints = self._job.native.checkpoints(self._path, resume=True, read_only=True)
        if (found := checkpoints.peek()) is None:
            return None
        data, all_tables = found
        tables = {table.name: table for table in all_tables if not self._is_skipped(table.name)}
        self._check(self._decode(data), tables, [table.name for table in all_tables])
        staying = {
            name: own.table for name in tables if isinstance(own := self._own[name], TableParameter)
        }
        with contextlib.ExitStack() as stack:
            # The shards alone can read their files, so a table that is now dense passes through
            # them.
            passing = {}
            for name in sorted(tables.keys() - staying.keys()):
                unique = self._job.collectives.broadcast_object(0, secrets.token_hex(8), "rf.load")
                passing[name] = checkpoints.declare(tables[name], f"loading {unique}")
                stack.callback(passing[name].remove)
            new_rows = {
                table: self._new_rows(table, tables[name]) for name, table in staying.items()
            }
            for table in staying.values():
                table.before_edit()
            checkpoints.select(
                [*passing.items(), *((name, t.native) for name, t in staying.items())]
            )
            loaded = checkpoints.load(weights_only=self._weights_only, grow=self._grow)
            if loaded is None:
                return None
            # If the newest checkpoint's rows are damaged, this is an earlier one.
            saved = self._decode(loaded)
            self._check(saved, tables, [table.name for table in all_tables])
            for table, rows in new_rows.items():
                if rows is not None:
                    table.write((table.height or 0) - len(rows), rows)
            entries = {
                self._own[name]: self._read_out(saved, tables[name], it)
                for name, it in passing.items()
            }
        self._load_weights(saved["model"])
        if not self._optimizers and not self._weights_only:
            self._reset_dense_embeddings(list(staying.values()))
        for optimizer, (_, state) in zip(self._optimizers, saved["optimizers"], strict=False):
            self._load_optimizer(optimizer, state, entries)
        return saved

    def _reset_dense_embeddings(self, loaded: list[Table]) -> None:
        """Had such an embedding stayed dense, it would have got no state without its optimizer."""
        weights = [m.weight for m in self._model.modules() if isinstance(m, Sized) and not m.sparse]
        dense = {weight.table for weight in weights if isinstance(weight, TableParameter)}
        for table in filter(dense.__contains__, loaded):
            table.set_state(None)

    def _decode(self, data: bytes) -> Any:
        try:
            saved = deserialize(data)
            version = saved["rowferry_torch"]
        except Exception as error:
            raise InvalidError(f"{self._path} was not saved by rf.save") from error
        if version > VERSION:
            raise InvalidError(
                f"{self._path} has PyTorch state of version {version}; upgrade rowferry"
            )
        return saved

    def _check(
        self, saved: Any, tables: dict[str, _native.SavedTable], all_tables: list[str]
    ) -> None:
        """Refuses a checkpoint that does not fit, before anything changes."""
        for name in self._skip:
            if not any(
                f"{key}.".startswith(f"{name}.")
                for key in [*self._own, *saved["model"], *all_tables]
            ):
                raise InvalidError(
                    f"skip has {name!r}, which neither the model nor {self._path} has"
                )

        def fact(key: str, shape: list[Any]) -> str:
            own = self._own.get(key)
            is_embedding = isinstance(own, Tensor) and own in self._embeddings
            if self._grow and is_embedding and shape and shape[0] and shape[0] <= _shape(own)[0]:
                shape = [_shape(own)[0], *shape[1:]]
            return f"{key} {shape}".replace("None", "any id")

        def own_shape(value: Any) -> list[Any]:
            if isinstance(value, TableParameter):
                return [value.table.height, value.table.width]
            return _shape(value)

        shapes: dict[str, list[Any]] = {key: _shape(value) for key, value in saved["model"].items()}
        for name, table in tables.items():
            keys = [key for key, value in self._own.items() if value is self._own.get(name)]
            shapes |= {key: [table.height, table.width] for key in keys or [name]}
        then = {fact(key, shape) for key, shape in shapes.items() if not self._is_skipped(key)}
        now = {fact(key, own_shape(v)) for key, v in self._own.items() if not self._is_skipped(key)}
        advice = (
            "build the model as it was, skip= what was replaced, or pass grow=True for more rows"
        )
        if then == now and self._optimizers:
            then = _describe(saved["optimizers"])
            now = _describe(
                [
                    (type(one).__name__, {"param_groups": one.param_groups})
                    for one in self._optimizers
                ]
            )
            advice = "build the optimizers as they were, or pass weights_only=True"
        if then != now:
            raise InvalidError(
                f"{self._path} has {min(then - now, default='nothing')}, where this job has "
                f"{min(now - then, default='nothing')}; {advice}"
            )

    def _new_rows(self, table: Table, saved: _native.SavedTable) -> Tensor | None:
        """The values that the model gave to rows that the checkpoint lacks."""
        if not table.was_uploaded or table.height == saved.height:
            return None
        return table.read(range(saved.height or 0, table.height or 0))

    def _read_out(
        self, saved: Any, table: _native.SavedTable, native: _native.Table
    ) -> dict[str, Any]:
        """Adds a table to the saved weights, and returns its optimizer's state."""
        shape = table.height or 0, table.width
        rows = download.read_rows(self._job.native, native, range(shape[0]), table.width)
        saved["model"][table.name] = rows
        return entry_of(native, table.rule, shape) if self._optimizers else {}

    def _load_weights(self, saved: dict[str, Any]) -> None:
        state = {}
        for key, value in saved.items():
            own = self._own.get(key)
            if self._is_skipped(key) or (isinstance(own, Tensor) and own in self._skipped):
                continue
            state[key] = value if _shape(value) == _shape(own) else _grown(value, self._own[key])
            if isinstance(own, TableParameter) and (self._weights_only or self._optimizers):
                own.table.set_state(None)
        self._model.load_state_dict(state, strict=False)

    def _load_optimizer(
        self, optimizer: Optimizer, saved: dict[str, Any], entries: dict[Tensor, dict[str, Any]]
    ) -> None:
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        state = {}
        for parameter, key in zip(parameters_of(optimizer), keys, strict=True):
            own = optimizer.state.get(parameter, {})
            entry = (
                own
                if parameter in self._skipped
                else entries.get(parameter) or saved["state"].get(key)
            )
            if entry and self._grow and parameter in self._embeddings:
                entry = {
                    name: _grown_state(optimizer, name, value, len(parameter))
                    for name, value in entry.items()
                }
            if entry or (entry := own if upload.is_fresh(own) else None):
                state[key] = entry
        self._job.load_dense_state(optimizer, {**saved, "state": state})


def _grown_state(optimizer: Optimizer, name: str, value: Any, height: int) -> Any:
    if not isinstance(value, Tensor) or value.dim() != 2 or len(value) == height:
        return value
    first = (
        optimizer.defaults.get("initial_accumulator_value", 0) if name in ("sum", "squares") else 0
    )
    return torch.cat(
        [
            value.to_dense(),
            torch.full((height - len(value), value.shape[1]), first, dtype=value.dtype),
        ]
    )


def _describe(optimizers: list[tuple[str, dict[str, Any]]]) -> set[str]:
    return {
        f"{kind} with groups of {[len(group['params']) for group in state['param_groups']]} "
        f"parameters as optimizer {number}"
        for number, (kind, state) in enumerate(optimizers)
    }
