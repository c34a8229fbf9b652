"""What a rank shares with the others: its models and optimizers, and the calls of a step.

Every call of a step that needs all ranks goes through here. Inside `job.join()` each is announced
first, so that ranks which are done can make it too.
"""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from ._collectives import Collectives
from ._reducer import Reducer
from ._stand_ins import TableParameter

if TYPE_CHECKING:
    from ._job import Stateful
    from ._stream import Stream


def dense_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not isinstance(tensor, TableParameter):
            yield name, tensor


class Team:
    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.collectives = Collectives(native)
        self.reducer = Reducer(self)
        self.models: list[nn.Module] = []
        self.streams: dict[Optimizer, Stream] = {}
        self.is_joinable = False
        # The streams whose merged gradients wait on the servers.
        self.held: set[str] = set()
        self._last_at_work: int | None = None
        self.folders: dict[str, _native.Checkpoints] = {}
        self.loaded_folders: set[str] = set()

    def announce(self, *call: Any) -> None:
        if self.is_joinable:
            self._exchange(call)

    def _exchange(self, call: Sequence[Any]) -> list[Any]:
        """The call that the ranks still at work are about to make, or none once all are done."""
        texts = self.collectives.allgather_bytes(json.dumps(call).encode(), "job.join()")
        calls = [json.loads(text) for text in texts]
        at_work = [rank for rank, other in enumerate(calls) if other]
        if 0 < len(at_work) < len(calls):
            self._last_at_work = at_work[0]
        return calls[at_work[0]] if at_work else []

    def send(self, stream: str, tables: Sequence[tuple[_native.Table, float]], hold: bool) -> float:
        """Sends gradients, each times a factor. With `hold`, returns the merged sum of squares."""
        self.announce("send", stream, hold)
        if stream in self.held:
            self.native.decide(stream, None)
        (self.held.add if hold else self.held.discard)(stream)
        return self.native.send(stream, tables, hold)

    def commit(self, stream: str, scale: float) -> None:
        self.announce("commit", stream, scale)
        self.held.discard(stream)
        self.native.decide(stream, scale)

    def stand_by(self, stateful: "Sequence[Stateful]") -> None:
        """Takes part in the others' steps with nothing, and then catches up with them."""
        while call := self._exchange(()):
            match call:
                case ["gradients", name]:
                    self.reducer.stand_in(name)
                case ["send", stream, hold]:
                    self.send(stream, [], hold)
                case ["commit", stream, scale]:
                    self.commit(stream, scale)
        root, self._last_at_work = self._last_at_work, None
        if root is None:
            return
        for model in self.models:
            for name, tensor in dense_tensors(model):
                self.collectives.broadcast(tensor, root, name)
        for stream in self.streams.values():
            stream.forget_staged()
        for owner in [*self.streams, *stateful]:
            state = self.collectives.state_of(root, owner.state_dict(), type(owner).__name__)
            if self.collectives.rank != root:
                owner.load_state_dict(state)
