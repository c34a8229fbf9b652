"""Gives all ranks one rank's buffers after each step."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._comm.active_ranks import ActiveRanks
from .models import Models

# Larger buffers are mostly constants, such as features, and are sent only when they have changed.
_ALWAYS_SENT_VALUES = 1 << 18
_SAMPLES = 1 << 10


def _fingerprint(buffer: Tensor) -> tuple[Any, ...]:
    """Writing through `data` leaves the version as it was, so some values are looked at too."""
    places = torch.linspace(0, buffer.numel() - 1, _SAMPLES, dtype=torch.float64, device="cpu")
    samples = buffer.data.take(places.long().to(buffer.device)).cpu().view(torch.uint8)
    return buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version, samples.tolist()


class BufferSync:
    def __init__(self, ranks: ActiveRanks, models: Models) -> None:
        self._ranks = ranks
        self._collectives = ranks.collectives
        self._models = models
        # Of the large buffers, in order, when they were last the same on all ranks.
        self._fingerprints: dict[int, tuple[Any, ...]] = {}

    def broadcast(self) -> None:
        """Ends a step: all buffers take the values of the first active rank."""
        if self._collectives.size == 1:
            return
        self._ranks.announce("step")
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        large = []
        for buffer in self._models.buffers():
            if buffer.numel() > _ALWAYS_SENT_VALUES:
                large.append(buffer)
            else:
                kinds[buffer.device, buffer.dtype].append(buffer)
        for buffers in kinds.values():
            self._send(buffers)
        if large:
            self._send_changed(large)

    def _send_changed(self, buffers: list[Tensor]) -> None:
        own = [self._fingerprints.get(n) != _fingerprint(one) for n, one in enumerate(buffers)]
        changes = torch.tensor(own, dtype=torch.int64, device="cpu")
        self._collectives.allreduce(changes, "max", "the buffers that have changed")
        for number, has_changed in enumerate(changes.tolist()):
            if has_changed:
                self._send([buffers[number]])
                self._fingerprints[number] = _fingerprint(buffers[number])

    def _send(self, buffers: list[Tensor]) -> None:
        root = self._ranks.first
        # Through `data`, autograd does not take a graph that has saved the buffer for stale.
        joined = torch.cat([buffer.data.reshape(-1) for buffer in buffers])
        self._collectives.broadcast(joined, root, "the buffers after a step")
        if self._collectives.rank != root:
            parts = joined.split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.data.copy_(part.view(buffer.shape))
