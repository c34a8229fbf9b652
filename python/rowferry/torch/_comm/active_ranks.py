"""The ranks that still have batches, which outside `job.join()` are all of them.

Inside it, they announce each call that needs all ranks, so that the others can make it too.
"""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._errors import InvalidError
from .collectives import Collectives


class ActiveRanks:
    def __init__(self, collectives: Collectives) -> None:
        self.collectives = collectives
        self.is_in_join = False
        # The lowest active rank, and whether some rank has been inactive in this join.
        self.first = 0
        self.is_uneven = False

    def announce(self, *call: Any) -> None:
        if self.is_in_join:
            self.exchange_calls(call)

    def exchange_calls(self, call: Sequence[Any]) -> list[Any]:
        """The call that the active ranks are about to make, or none once all are done."""
        texts = self.collectives.allgather_bytes(json.dumps(call).encode(), "job.join()")
        calls: list[list[Any]] = [json.loads(text) for text in texts]
        active = [rank for rank, other in enumerate(calls) if other]
        if not active:
            return []
        self.first = active[0]
        self.is_uneven |= len(active) < len(calls)
        kind = calls[self.first][0]
        for rank in active:
            if calls[rank][0] != kind:
                raise InvalidError(
                    f"rank {self.first} is at `{kind}`, where rank {rank} is at "
                    f"`{calls[rank][0]}`; ranks that are still at work must make the same calls"
                )
        return calls[self.first]

    def allreduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        """The sum or the maximum over the active ranks, as a new tensor."""
        total = tensor.detach().to("cpu", copy=True)
        self.announce(op, name, total.shape, str(total.dtype).removeprefix("torch."))
        self.collectives.allreduce(total, op, name)
        return total.to(tensor.device)
