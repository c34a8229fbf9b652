"""Collectives on tensors of any type, shape and layout, and on plain objects."""

import io
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._errors import InvalidError
from . import cuda
from .cuda import TYPES


def from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _is_of_table(tensor: Tensor) -> bool:
    return hasattr(tensor, "is_on_servers")


def _to_supported(tensor: Tensor) -> Tensor:
    """The tensor's own memory if a collective can work on that, and otherwise a copy."""
    if tensor.layout is not torch.strided:
        raise InvalidError(
            f"a collective takes dense tensors, not {tensor.layout}; call to_dense()"
        )
    if _is_of_table(tensor):
        tensor = tensor.detach().clone()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in TYPES:
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
    return tensor.resolve_neg().contiguous()


def _like(data: Tensor, original: Tensor) -> Tensor:
    if original.is_complex():
        data = torch.view_as_complex(data.view(-1, 2))
    return data.to(original.device, original.dtype)


def _write_back(data: Tensor, tensor: Tensor) -> None:
    if data is tensor:
        torch.autograd.graph.increment_version(tensor)
    else:
        tensor.copy_(_like(data, tensor).view(tensor.shape))


class Collectives:
    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.rank, self.size, _ = native.identity

    def allreduce(self, tensor: Tensor, op: str, name: str = "") -> None:
        if tensor.is_complex() and op not in ("sum", "mean"):
            raise InvalidError(f"complex numbers have no {op}; use sum or mean")
        tensor = tensor.detach() if tensor.requires_grad else tensor
        data = _to_supported(tensor)
        if cuda.is_on_gpu(data):
            self.native.allreduce_cuda(name, cuda.describe(data), op)
        else:
            self.native.allreduce(name, data, TYPES[data.dtype], op)
        _write_back(data, tensor)

    def broadcast(self, tensor: Tensor, root: int, name: str = "") -> None:
        if not 0 <= root < self.size:
            raise InvalidError(f"the root is {root}, but the job has ranks 0 to {self.size - 1}")
        tensor = tensor.detach()
        data = _to_supported(tensor)
        if cuda.is_on_gpu(data):
            self.native.broadcast_cuda(name, cuda.describe(data), root)
        else:
            self.native.broadcast(name, data, TYPES[data.dtype], root)
        # Writing to a table takes all ranks.
        if self.rank != root or _is_of_table(tensor):
            _write_back(data, tensor)

    def allgather(self, tensor: Tensor, name: str = "") -> list[Tensor]:
        """Every rank's values, flat. Their numbers may differ."""
        data = _to_supported(tensor.detach())
        if cuda.is_on_gpu(data):
            gathered = self.native.allgather_cuda(name, cuda.describe(data))
            outputs = [data.new_empty(length) for length in gathered.lengths]
            gathered.copy_to([cuda.describe(output) for output in outputs])
            return [_like(output, tensor) for output in outputs]
        parts = self.native.allgather(name, data, TYPES[data.dtype])
        return [_like(from_bytes(part, data.dtype), tensor) for part in parts]

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """The equal part that each rank has for this one, flat."""
        data = _to_supported(tensor.detach())
        out = data.new_empty(data.numel())
        if cuda.is_on_gpu(data):
            self.native.all_to_all_cuda(cuda.describe(data), cuda.describe(out))
        else:
            self.native.all_to_all("", data, TYPES[data.dtype], out)
        return _like(out, tensor)

    def allgather_bytes(self, data: bytes, name: str) -> list[bytearray]:
        padding = 4 - len(data) % 4
        words = from_bytes(bytearray(data) + bytes([padding]) * padding, torch.int32)
        return [part[: -part[-1]] for part in self.native.allgather(name, words, "i32")]

    def broadcast_object(self, root: int, value: Any, name: str) -> Any:
        """The root's `value`, which is tensors and plain values."""
        own = serialize(value) if self.rank == root else b""
        return deserialize(bytes(self.allgather_bytes(own, name)[root]))


def serialize(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
