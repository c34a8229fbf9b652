"""What a rank shares with the others: its models and optimizers, and the calls of a step."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer

from .. import _native
from . import _lifetime
from ._buffers import Buffers
from ._collectives import Collectives
from ._history import History
from ._join import Join, Stateful
from ._reducer import Reducer
from ._stand_ins import TableParameter
from ._steps import Steps

if TYPE_CHECKING:
    from ._stream import Stream


def dense_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not isinstance(tensor, TableParameter):
            yield name, tensor


class Team:
    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.collectives = Collectives(native)
        self.reducer, self.join, self.steps = Reducer(self), Join(self), Steps(self)
        self.history, self.buffers = History(), Buffers(self)
        self.dense: set[nn.Parameter] = set()
        self.models: list[nn.Module] = []
        self.streams: dict[Optimizer, Stream] = {}
        self.folders: dict[str, _native.Checkpoints] = {}
        self.loaded_folders: set[str] = set()
        # The modules that a distributed model was put into later.
        self.wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        register_module_module_registration_hook(self._note_wrapper)

    def _note_wrapper(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if any(child is known for known in (*self.models, *self.wrappers)):
            self.wrappers.add(parent)

    def sum(self, tensor: Tensor, name: str) -> Tensor:
        return self.reduce(tensor, "sum", name)

    def reduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        """The sum or the maximum over the ranks that are at work, as a new tensor."""
        total = tensor.detach().to("cpu", copy=True)
        self.join.announce(op, name, total.shape, str(total.dtype).removeprefix("torch."))
        self.collectives.allreduce(total, op, name)
        return total.to(tensor.device)

    def should_stop(self) -> bool:
        _lifetime.hold_ctrl_c()
        self.join.announce("should_stop")
        return self.native.should_stop()

    def take_tensors_of(self, root: int, model: nn.Module) -> None:
        for name, tensor in dense_tensors(model):
            self.collectives.broadcast(tensor, root, name)

    def take_state_of(self, root: int, owner: Stateful) -> None:
        if self.collectives.size == 1:
            return
        state = self.collectives.state_of(root, owner.state_dict(), type(owner).__name__)
        if self.collectives.rank != root:
            self.load_dense_state(owner, state)

    def load_dense_state(self, owner: Stateful, state: Any) -> None:
        """For an optimizer, the state of its tables must be right already."""
        if isinstance(owner, Optimizer) and owner in self.streams:
            state = self.streams[owner].with_own_rows(state)
        owner.load_state_dict(state)
