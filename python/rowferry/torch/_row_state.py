"""Carries the state that a plain optimizer has for a weight over to the rows of its table."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidError

# Each rule's tensors, in the order in which a row keeps them.
_KEYS = {
    "sgd": [],
    "adagrad": ["sum"],
    "rowwise_adagrad": ["sum"],
    "adam": ["exp_avg", "exp_avg_sq"],
    "ftrl": ["squares", "linear"],
}
_UPLOAD_VALUES = 1 << 20


@dataclass
class RowState:
    tensors: list[Tensor]
    steps: int

    def upload(self, table: _native.Table) -> None:
        height, width = self.tensors[0].shape
        count = max(_UPLOAD_VALUES // width, 1)
        for start in range(0, height, count):
            parts = [tensor.detach()[start : start + count] for tensor in self.tensors]
            values = torch.cat(parts, 1).to("cpu", torch.float32).contiguous()
            ids = torch.arange(start, start + len(values), device="cpu")
            # A later job carries on with a table that has taken steps, so they come last.
            is_last = start + count >= height
            table.set_optimizer_state(ids, values, self.steps if is_last else 0)


def is_fresh(state: dict[str, Any]) -> bool:
    """Adagrad fills its state in before any step, and counts them."""
    return not state or state.get("step", 1) == 0


def read(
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
    due = {key: [height, 1 if rule == "rowwise_adagrad" else width] for key in _KEYS[rule]}
    if shapes != due:
        raise InvalidError(
            f"the optimizer's state for {name} has {shapes}, but {rule} on this table keeps "
            f"{due or 'nothing'}; load the state of the same kind of optimizer and model"
        )
    for key, value in found.items():
        # Unlike isfinite, this needs no second tensor of the table's size.
        if not torch.stack(value.aminmax()).isfinite().all():
            raise InvalidError(
                f"the optimizer's {key} for {name} is not finite; load another state"
            )
    return RowState([found[key] for key in _KEYS[rule]], int(state.get("step", 0)))
