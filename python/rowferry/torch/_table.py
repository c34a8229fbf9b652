"""A table on the servers, as one rank sees it: its look-ups, and its gradient so far.

The gradient is the *mean* from the ranks' last average, of which each rank holds its own part, plus
what this rank has added since, which is *local*. It follows the arithmetic of a dense gradient.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _native
from .._errors import InvalidError, RangeError
from . import _cuda
from ._lookup import Read, flat_ids
from ._stand_ins import RowGradient, TableParameter, plainly

if TYPE_CHECKING:
    from ._team import Team

_UNUSED, _FINITE, _NOT_FINITE = range(3)


def check_options(name: str, max_norm: float | None, scale_grad_by_freq: bool) -> None:
    for option, is_set in [
        ("max_norm", max_norm is not None),
        ("scale_grad_by_freq", scale_grad_by_freq),
    ]:
        if is_set:
            raise InvalidError(
                f"{name} has {option}, which cannot be exact on rows that ranks share; drop it, or "
                "with one rank, set sparse=False to keep this embedding dense"
            )


class Table:
    def __init__(
        self,
        team: "Team",
        native: _native.Table,
        parameter: nn.Parameter,
        *,
        name: str,
        width: int,
        height: int | None,
        is_frozen: bool,
    ) -> None:
        """Turns `parameter` into the table's stand-in, and frees its memory."""
        self._team, self.native = team, native
        self.name, self.width, self.height = name, width, height
        self._is_frozen = is_frozen
        # Where rows are delivered for ids that are on the CPU.
        self.device = torch.device("cpu") if parameter.is_meta else parameter.device
        self.last_copied_to = self.device
        self._factor = torch.ones(1, width, dtype=torch.float32, device="cpu")
        self._first_factor = self._factor[0, 0]
        self._gradient = self._factor.as_subclass(RowGradient)
        # What the mean was multiplied by before `_factor` last started again from 1.
        self._mean_factor = 0.0
        self._has_local = False
        parameter.grad = None
        empty = nn.Parameter(torch.zeros_like(self._factor), parameter.requires_grad)
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, empty)
        else:
            parameter.data = empty.data
        parameter.__class__ = TableParameter
        assert isinstance(parameter, TableParameter)
        self.parameter = parameter
        parameter.table = self._gradient.table = self

    def _look_up(self, ids: Tensor, padding: int | None) -> _native.Lookup:
        if padding is not None and self.height is not None:
            if not -self.height <= padding < self.height:
                raise RangeError(
                    f"{self.name} has {self.height} rows, and padding_idx is {padding}"
                )
            padding %= self.height
        return self._team.native.look_up(self.native, flat_ids(ids), padding)

    def _read(self, lookup: _native.Lookup, shape: tuple[int, ...], like: Tensor) -> Tensor:
        weight = self._factor if self._is_frozen else self.parameter
        device = self.device if like.is_cpu else like.device
        rows: Tensor = Read.apply(weight, self, lookup, shape, device)
        return rows

    def embedding(
        self,
        input: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        check_options(self.name, max_norm, scale_grad_by_freq)
        return self._read(self._look_up(input, padding_idx), input.shape, input)

    def embedding_bag(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Tensor:
        check_options(self.name, max_norm, scale_grad_by_freq)
        lookup, weights = self._look_up(input, padding_idx), per_sample_weights
        is_plain = padding_idx is None and mode in ("sum", "mean")
        if weights is not None:
            is_plain &= mode == "sum" and weights.dtype == torch.float32
            is_plain &= weights.shape == input.shape and not weights.requires_grad
        starts, has_last = None, False
        if is_plain and input.dim() == 2 and offsets is None and input.numel():
            starts = torch.arange(0, input.numel(), input.shape[1], device="cpu")
        elif is_plain and input.dim() == 1 and offsets is not None and offsets.dim() == 1:
            starts, has_last = flat_ids(offsets), include_last_offset
        if starts is not None:
            flat_weights = None if weights is None else weights.cpu().contiguous()
            if lookup.as_bags(starts, has_last, flat_weights, mode == "mean"):
                return self._read(lookup, (len(starts) - has_last,), input)

        # Whatever is rare or wrong is left to torch, on just the rows that the batch has.
        index = torch.empty(input.shape, dtype=torch.int64, device="cpu")
        count, padding = lookup.as_distinct(index)
        rows = self._read(lookup, (count,), input)
        return functional.embedding_bag(
            index.to(rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=mode,
            per_sample_weights=None if weights is None else weights.to(rows.device),
            include_last_offset=include_last_offset,
            padding_idx=padding,
        )

    def factor(self) -> float | None:
        """What the gradient has been multiplied by since backward, or None if there is none."""
        with plainly():
            gradient = self.parameter.grad
        if gradient is not None and gradient is not self._gradient:
            raise InvalidError(f"the grad of {self.name} was replaced; change it only in place")
        return None if gradient is None else float(self._first_factor)

    def scale(self, factor: float) -> None:
        self._factor.mul_(factor)

    def show_gradient(self, is_shown: bool) -> None:
        with plainly():
            self.parameter.grad = self._gradient if is_shown else None

    def mean_factor(self) -> float | None:
        """What the mean has been multiplied by on this rank, or None if there is no gradient."""
        factor = self.factor()
        return None if factor is None else self._mean_factor * factor

    def set_mean_factor(self, factor: float | None) -> None:
        """Makes the gradient that of a rank with this `mean_factor` and nothing local."""
        self.drop_local_gradient()
        self._mean_factor = 1.0
        self._factor.fill_(factor or 0.0)
        self.show_gradient(factor is not None)

    def drop_local_gradient(self) -> None:
        self.native.scale_local_gradient(0.0)
        self._has_local = False

    def _open_gradient(self) -> None:
        """Readies the gradient for more to be added to it, by carrying out what was done to it."""
        factor = self.factor()
        if factor is None or (factor != 1 and math.isfinite(factor)):
            self.native.scale_local_gradient(factor or 0.0)
            self._mean_factor *= factor or 0.0
            self._factor.fill_(1)
            self.show_gradient(True)

    def add_gradient(self, lookup: _native.Lookup, gradient: Tensor) -> None:
        reducer = self._team.reducer
        with reducer.lock:
            reducer.check_weight(reducer.weight)
            self._open_gradient()
            self._has_local = True
            if reducer.weight > 0 and _cuda.holds(gradient):
                lookup.add_gradient_cuda(_cuda.describe(gradient))
            elif reducer.weight > 0:
                lookup.add_gradient(gradient)
            reducer.note_gradient()

    def take_over_gradient(self, gradient: Tensor) -> None:
        """Keeps what backward had left in `grad` before `distribute`, as a dense weight does."""
        rows = gradient.cpu().to_sparse(1).coalesce()
        self._open_gradient()
        self._has_local = True
        self._look_up(rows.indices()[0], None).add_gradient(rows.values().contiguous())

    def has_local_gradient(self) -> bool:
        return self._has_local and self.factor() is not None

    def report(self) -> int:
        """What this rank has added since the ranks last compared. The highest report counts."""
        if not self.has_local_gradient():
            return _UNUSED
        is_finite = self.native.local_gradient_is_finite() or self.factor() == 0
        return _FINITE if is_finite else _NOT_FINITE

    def settle(self, verdict: int, mean_factor: float, share: float) -> None:
        """Makes the new mean.

        It takes the ranks' highest report, the average of their `mean_factor`, and this rank's
        share of the mean times the number of ranks.
        """
        if verdict == _UNUSED:
            return
        self._open_gradient()
        self.native.share_gradient(mean_factor, share)
        self._mean_factor, self._has_local = 1.0, False
        self._factor.fill_(1 if verdict == _FINITE and math.isfinite(mean_factor) else math.inf)
