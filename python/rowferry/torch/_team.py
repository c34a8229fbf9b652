"""What a rank shares with the others: its models and optimizers, and the calls of a step.

Every call of a step that needs all ranks goes through here. Inside `job.join()` each is announced
first, so that ranks which are done can make it too.
"""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .. import _native
from .._errors import InvalidError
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
        self.dense: set[nn.Parameter] = set()
        self.models: list[nn.Module] = []
        self.streams: dict[Optimizer, Stream] = {}
        self.is_joinable = False
        # The streams whose merged gradients wait on the servers.
        self.held: set[str] = set()
        self._last_at_work: int | None = None
        self.folders: dict[str, _native.Checkpoints] = {}
        self.loaded_folders: set[str] = set()
        register_optimizer_step_pre_hook(self.check_before_step)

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
            stream.forget_held()
        for owner in [*self.streams, *stateful]:
            self.take_state_of(root, owner)

    def take_state_of(self, root: int, owner: "Stateful") -> None:
        if self.collectives.size == 1:
            return
        state = self.collectives.state_of(root, owner.state_dict(), type(owner).__name__)
        if self.collectives.rank != root:
            owner.load_state_dict(state)

    def check_before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Refuses a step of any optimizer that would miss rows, or let the ranks drift apart."""
        stream = self.streams.get(optimizer)
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if isinstance(parameter, TableParameter):
                table = parameter.table
                if (not stream or table not in stream.tables) and parameter.requires_grad:
                    raise InvalidError(
                        f"{table.name} was not in this optimizer when rf.distribute was called, so "
                        "it cannot train it; make the optimizer first, and pass it to rf.distribute"
                    )
            elif stream and parameter.grad is not None and parameter not in self.dense:
                raise InvalidError(
                    f"this optimizer has a parameter of shape {list(parameter.shape)} that is in "
                    "no distributed model, so each rank would train it alone; pass its module to "
                    "rf.distribute too"
                )
