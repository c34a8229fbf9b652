"""Merges the gradients of look-ups. Those on a GPU leave it together, when backward ends."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _native
from .._comm import cuda


class _Waiting:
    def __init__(self) -> None:
        self.by_gpu: dict[int, list[tuple[Sequence[_native.Scaled], _native.OnGpu]]]
        self.by_gpu = defaultdict(list)
        self.tensors: list[Tensor] = []

    def merge(self) -> None:
        while self.by_gpu:
            _native.add_gradients_cuda(self.by_gpu.popitem()[1])
        self.tensors.clear()


class Merges:
    def __init__(self) -> None:
        # Autograd holds the only strong reference, so a backward that raises leaves none behind.
        self._waiting: weakref.ref[_Waiting] | None = None

    def add(self, windows: Sequence["_native.Scaled"], gradient: Tensor) -> None:
        """From within backward."""
        if not cuda.is_on_gpu(gradient):
            _native.add_gradients(windows, gradient)
            return
        waiting = self._waiting and self._waiting()
        if not waiting or not waiting.tensors:
            waiting = _Waiting()
            self._waiting = weakref.ref(waiting)
            torch.autograd.Variable._execution_engine.queue_callback(waiting.merge)
        described = cuda.describe(gradient)
        waiting.by_gpu[described[0]].append((windows, described))
        waiting.tensors.append(gradient)

    def finish(self) -> None:
        if waiting := self._waiting and self._waiting():
            waiting.merge()
