"""Gives all ranks one rank's buffers after each step."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from ._team import Team

# Larger buffers are mostly constants, such as features, and are sent only when they have changed.
_ALWAYS_SENT_VALUES = 1 << 18
_SAMPLES = 1 << 10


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


def _stamp(buffer: Tensor) -> tuple[Any, ...]:
    """Writing through `data` leaves the version as it was, so some values are looked at too."""
    places = torch.linspace(0, buffer.numel() - 1, _SAMPLES, dtype=torch.float64, device="cpu")
    samples = buffer.data.take(places.long().to(buffer.device)).cpu().view(torch.uint8)
    return buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version, samples.tolist()


class Buffers:
    def __init__(self, team: "Team") -> None:
        self._team = team
        # Of the large buffers, in order, when they were last the same on all ranks.
        self._stamps: dict[int, tuple[Any, ...]] = {}

    def share(self) -> None:
        """Ends a step: all buffers take the values of the first rank at work."""
        team = self._team
        if team.collectives.size == 1:
            return
        team.join.announce("step")
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        large = []
        for buffer in _buffers(team.models):
            if buffer.numel() > _ALWAYS_SENT_VALUES:
                large.append(buffer)
            else:
                kinds[buffer.device, buffer.dtype].append(buffer)
        for buffers in kinds.values():
            self._send(buffers)
        if large:
            self._send_changed(large)

    def _send_changed(self, buffers: list[Tensor]) -> None:
        own = [self._stamps.get(number) != _stamp(one) for number, one in enumerate(buffers)]
        changes = torch.tensor(own, dtype=torch.int64, device="cpu")
        self._team.collectives.allreduce(changes, "max", "the buffers that have changed")
        for number, has_changed in enumerate(changes.tolist()):
            if has_changed:
                self._send([buffers[number]])
                self._stamps[number] = _stamp(buffers[number])

    def _send(self, buffers: list[Tensor]) -> None:
        collectives, root = self._team.collectives, self._team.join.leader
        # Through `data`, autograd does not take a graph that has saved the buffer for stale.
        joined = torch.cat([buffer.data.reshape(-1) for buffer in buffers])
        collectives.broadcast(joined, root, "the buffers after a step")
        if collectives.rank != root:
            parts = joined.split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.data.copy_(part.view(buffer.shape))
