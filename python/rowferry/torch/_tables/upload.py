"""Sends a table the rows of a plain weight, and the state that a plain optimizer has for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._errors import InvalidError
from .._comm.collectives import from_bytes

# Each rule's tensors, in the order in which a row keeps them.
STATE_KEYS = {
    "none": [],
    "sgd": [],
    "decaying_sgd": [],
    "momentum": ["momentum_buffer"],
    "sparse_adam": ["exp_avg", "exp_avg_sq"],
    "adagrad": ["sum"],
    "rowwise_adagrad": ["sum"],
    "adam": ["exp_avg", "exp_avg_sq"],
    "ftrl": ["squares", "linear"],
}
_CHUNK_VALUES = 1 << 20


def state_width(rule: str, width: int) -> int:
    """That of each of the rule's tensors."""
    return 1 if rule == "rowwise_adagrad" else width


def row_chunks(tensor: Tensor, values: int = _CHUNK_VALUES) -> Iterator[tuple[Tensor, Tensor]]:
    """The ids and a view of the rows, about `values` values at a time."""
    count = max(values // tensor.shape[1], 1)
    for start in range(0, len(tensor), count):
        rows = tensor.detach()[start : start + count]
        yield torch.arange(start, start + len(rows), device="cpu"), rows


def upload_rows(table: _native.Table, chunks: Iterable[tuple[Tensor, Tensor]], stored: int) -> None:
    """Fills a table that has taken no step, and has `stored` rows already.

    Those stay. The others are still sent, since an earlier job may have ended during its upload.
    """
    kept = None
    for ids, rows in chunks:
        rows = rows.cpu().contiguous()
        if stored:
            if kept is None:
                pages = bytearray().join(ids for ids, _ in table.scan())
                kept = from_bytes(pages, torch.int64).sort().values
            is_new = kept[torch.searchsorted(kept, ids).clamp(max=len(kept) - 1)] != ids
            ids = ids[is_new]
            rows = rows[is_new]
        if len(ids):
            table.set_initial(ids, rows)


@dataclass
class RowState:
    tensors: list[Tensor]
    steps: int

    def upload(self, table: _native.Table) -> None:
        # A rule's tensors have the same shape.
        for chunks in zip(*map(row_chunks, self.tensors), strict=True):
            ids, _ = chunks[0]
            values = torch.cat([rows for _, rows in chunks], 1).to("cpu", torch.float32)
            # A later job carries on with a table that has taken steps, so they come last.
            is_last = ids[-1] == len(self.tensors[0]) - 1
            table.set_optimizer_state(ids, values.contiguous(), self.steps if is_last else 0)


def is_fresh(state: dict[str, Any]) -> bool:
    """Adagrad fills its state in before any step, and counts them."""
    return not state or state.get("step", 1) == 0


def read_row_state(
    state: dict[str, Any], rule: str, name: str, height: int | None, width: int
) -> RowState | None:
    """Checks one weight's entry in an optimizer's state. Returns None if it has no values."""
    found = {key: value for key, value in state.items() if key != "step" and value is not None}
    has_rows = height is not None and not any(getattr(v, "is_meta", False) for v in found.values())
    if not found or (is_fresh(state) and not has_rows):
        return None
    if not has_rows:
        raise InvalidError(
            f"the optimizer's state has no values for the rows of {name}, which has no size or is "
            "on the meta device; load it into a sized table after rf.distribute, or use rf.load"
        )
    shapes = {key: list(getattr(value, "shape", [])) for key, value in found.items()}
    expected = {key: [height, state_width(rule, width)] for key in STATE_KEYS[rule]}
    if shapes != expected:
        raise InvalidError(
            f"the optimizer's state for {name} has {shapes}, but {rule} on this table keeps "
            f"{expected or 'nothing'}; load the state of the same kind of optimizer and model"
        )
    # This fetches the state of a table once, and copies no other.
    found = {key: value.detach()[:] for key, value in found.items()}
    for key, value in found.items():
        # Unlike isfinite, this needs no second tensor of the table's size.
        if not torch.stack(value.aminmax()).isfinite().all():
            raise InvalidError(
                f"the optimizer's {key} for {name} is not finite; load another state"
            )
    # Momentum counts no steps, and only its first differs from the others.
    steps = int(state.get("step", rule == "momentum"))
    return RowState([found[key] for key in STATE_KEYS[rule]], steps)
