"""Tables with no size, which have a row for any 64-bit id."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._errors import InvalidError
from ._tables.proxies import TableParameter
from ._untrained import Untrained


class Unsized(nn.Module):
    # After `undistribute`, `weight` has the rows of these sorted ids, and this gives the others.
    ids: Tensor
    untrained: Untrained | None = None

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        padding_idx: int | None = None,
        std: float = 0.01,
        seed: int = 0,
        min_count: int = 1,
        max_age: int | None = None,
    ) -> None:
        super().__init__()
        if dim < 1:
            raise InvalidError(f"dim is {dim}, but must be at least 1")
        if padding_idx is not None and max_age is not None:
            raise InvalidError("with max_age, the padding row would be forgotten; drop one of them")
        self.embedding_dim = dim
        self.name = name
        self.padding_idx = padding_idx
        self.std = std
        self.seed = seed
        self.min_count = min_count
        self.max_age = max_age
        # On the meta device, an initialiser that must be refused would leave no trace.
        device = "cpu" if torch.get_default_device().type == "meta" else None
        self.weight = nn.Parameter(torch.zeros(1, dim, dtype=torch.float32, device=device))

    def _table(self) -> TableParameter:
        if not isinstance(self.weight, TableParameter):
            raise InvalidError(
                f"this rf.{type(self).__name__} has no rows yet; call rf.distribute on its model"
            )
        return self.weight

    def _look_up_here(self, input: Tensor, untrained: Untrained) -> Tensor:
        input = input.long()
        rows = untrained.rows(input, self.embedding_dim).to(self.weight.dtype)
        if not len(self.ids):
            return rows
        places = torch.searchsorted(self.ids, input.contiguous()).clamp(max=len(self.ids) - 1)
        is_stored = (self.ids[places] == input).unsqueeze(-1)
        return torch.where(is_stored, functional.embedding(places, self.weight), rows)

    def extra_repr(self) -> str:
        return str(self.embedding_dim) + (f", name={self.name!r}" if self.name else "")


class Embedding(Unsized):
    """Like `nn.Embedding`, for any 64-bit id. A row takes memory once a step has updated it.

    Rows start from a normal distribution with deviation `std`, as a function of `seed`, `name` and
    the id. The name is that of the weight in its model unless given. An id gets its row in the
    `min_count`-th step that has it, and loses it after `max_age` steps that do not.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.untrained:
            return self._look_up_here(input, self.untrained)
        return functional.embedding(input, self._table(), self.padding_idx)


class EmbeddingBag(Unsized):
    """Like `nn.EmbeddingBag`, for any 64-bit id. The other options are those of `Embedding`."""

    def __init__(
        self,
        dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        name: str | None = None,
        padding_idx: int | None = None,
        std: float = 0.01,
        seed: int = 0,
        min_count: int = 1,
        max_age: int | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidError(f"mode is {mode!r}, but must be 'sum', 'mean' or 'max'")
        super().__init__(
            dim,
            name=name,
            padding_idx=padding_idx,
            std=std,
            seed=seed,
            min_count=min_count,
            max_age=max_age,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if self.untrained:
            rows = self._look_up_here(input.flatten(), self.untrained)
            return self._pool_here(input, rows, offsets, per_sample_weights)
        return functional.embedding_bag(
            input,
            self._table(),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def _pool_here(
        self, input: Tensor, rows: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        places = torch.arange(input.numel(), device=input.device).view(input.shape)

        def pool(rows: Tensor, mode: str) -> Tensor:
            return functional.embedding_bag(
                places,
                rows,
                offsets,
                mode=mode,
                per_sample_weights=weights,
                include_last_offset=self.include_last_offset,
            )

        if self.padding_idx is None:
            return pool(rows, self.mode)
        # With torch's own padding, an exported program would take only one size of batch.
        is_padding = (input == self.padding_idx).reshape(-1, 1)
        if self.mode == "max":
            return pool(rows.masked_fill(is_padding, -torch.inf), "max").nan_to_num(neginf=0)
        sums = pool(rows.masked_fill(is_padding, 0), "sum")
        if self.mode == "sum":
            return sums
        return sums / pool((~is_padding).to(rows.dtype), "sum").clamp(min=1)
