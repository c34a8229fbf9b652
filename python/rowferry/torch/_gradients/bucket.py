"""Parameters whose gradients are summed in one call. 16-bit ones are summed as float32."""

import ctypes

import torch
from torch import Tensor, nn

from ... import _native
from .._comm import cuda


class Bucket:
    def __init__(self, name: str, parameters: dict[int, nn.Parameter]) -> None:
        self._name = name
        self.parameters = parameters
        # Each GPU and stream on which backward has written one of the gradients.
        self.streams: set[tuple[int, int]] = set()
        self._on_host: _native.Bucket | None = None
        self._views: list[Tensor] = []
        self._on_gpu: _native.CudaSum | None = None

    def start(self, job: _native.Job, share: float) -> None:
        """Starts to sum the gradients, each rank's times its share."""
        parameters = self.parameters.values()
        if self.streams:
            cuda.follow(parameters, self.streams)
            self.streams.clear()
        if all(cuda.is_on_gpu(p) and p.dtype != torch.float64 for p in parameters):
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            gradients = [gradient.contiguous() for gradient in gradients]
            described = [cuda.describe(gradient) for gradient in gradients]
            self._on_gpu = job.start_sum_cuda(self._name, described, share)
            return
        if not self._on_host or self._views[0].dtype != self._dtype():
            self._on_host = self._allocate(job)
        self._on_gpu = None
        # A backward pass that raised may have left a sum running.
        self._on_host.wait()
        for view, parameter in zip(self._views, parameters, strict=True):
            if parameter.grad is None or share == 0:
                view.zero_()
            elif parameter.grad.dtype == view.dtype and parameter.grad.is_cpu:
                torch.mul(parameter.grad, share, out=view)
            else:
                view.copy_(parameter.grad).mul_(share)
        self._on_host.start_sum()

    def _dtype(self) -> torch.dtype:
        is_double = any(parameter.dtype == torch.float64 for parameter in self.parameters.values())
        return torch.float64 if is_double else torch.float32

    def _allocate(self, job: _native.Job) -> _native.Bucket:
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        dtype = self._dtype()
        length = max(sum(sizes), 1)
        native = job.bucket(self._name, length, dtype == torch.float64)
        memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(native.address)
        # Each tensor holds on to `memory`, and so to the mapping.
        memory.owner = native  # type: ignore[attr-defined]
        # A tensor that was made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            parts = torch.frombuffer(memory, dtype=dtype)[: sum(sizes)].split(sizes)
            self._views = [
                part.view(parameter.shape)
                for part, parameter in zip(parts, self.parameters.values(), strict=True)
            ]
        return native

    def finish(self, wanted: set[int]) -> None:
        """Makes the sums the gradients of the `wanted` parameters."""
        for number in wanted & self.parameters.keys():
            if (parameter := self.parameters[number]).grad is None:
                parameter.grad = torch.empty_like(parameter)
        targets = [p.grad if number in wanted else None for number, p in self.parameters.items()]
        sums = self._views
        if self._on_gpu:
            sums = [
                target if target is not None and target.is_contiguous() else p.new_empty(p.shape)
                for target, p in zip(targets, self.parameters.values(), strict=True)
            ]
            self._on_gpu.finish([cuda.describe(tensor) for tensor in sums])
        elif self._on_host:
            self._on_host.wait()
        for target, tensor in zip(targets, sums, strict=True):
            if target is not None and target is not tensor:
                target.copy_(tensor)
