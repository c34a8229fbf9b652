"""What a rank shares with the others: its models and optimizers, and the calls of a step."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from . import _lifetime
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


def _buffers(models: list[nn.Module]) -> list[Tensor]:
    """Runs at every step, for which `Module.buffers`, which names each module, is too slow."""
    modules, seen = list(models), set(models)
    buffers: list[Tensor] = []
    for module in modules:
        if module._buffers:
            buffers += [buffer for buffer in module._buffers.values() if buffer is not None]
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return buffers


class Team:
    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.collectives = Collectives(native)
        self.reducer, self.join, self.steps = Reducer(self), Join(self), Steps(self)
        self.history = History()
        self.dense: set[nn.Parameter] = set()
        self.models: list[nn.Module] = []
        self.streams: dict[Optimizer, Stream] = {}
        self.folders: dict[str, _native.Checkpoints] = {}
        self.loaded_folders: set[str] = set()

    def sum(self, tensor: Tensor, name: str) -> Tensor:
        """The sum over the ranks that are at work, as a new tensor."""
        total = tensor.detach().to("cpu", copy=True)
        self.join.announce("sum", name, total.shape, str(total.dtype).removeprefix("torch."))
        self.collectives.allreduce(total, "sum", name)
        return total.to(tensor.device)

    def should_stop(self) -> bool:
        _lifetime.hold_ctrl_c()
        self.join.announce("should_stop")
        return self.native.should_stop()

    def share_buffers(self) -> None:
        """Ends a step: all buffers take the values of the first rank at work."""
        if self.collectives.size == 1:
            return
        self.join.announce("step")
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for buffer in _buffers(self.models):
            # Through `data`, autograd does not take a graph that has saved the buffer for stale.
            kinds[buffer.device, buffer.dtype].append(buffer.data)
        for buffers in kinds.values():
            joined = torch.cat([buffer.reshape(-1) for buffer in buffers])
            self.collectives.broadcast(joined, self.join.leader, "the buffers after a step")
            if self.collectives.rank != self.join.leader:
                parts = joined.split([buffer.numel() for buffer in buffers])
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer.copy_(part.view(buffer.shape))

    def take_tensors_of(self, root: int, model: nn.Module) -> None:
        for name, tensor in dense_tensors(model):
            self.collectives.broadcast(tensor, root, name)

    def take_state_of(self, root: int, owner: Stateful) -> None:
        if self.collectives.size == 1:
            return
        state = self.collectives.state_of(root, owner.state_dict(), type(owner).__name__)
        if self.collectives.rank != root:
            owner.load_state_dict(state)
