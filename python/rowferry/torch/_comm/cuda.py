"""Hands a tensor on a GPU to the bindings, with torch's current stream."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _native

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def gpu_and_stream(tensor: Tensor) -> tuple[int, int]:
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


def describe(tensor: Tensor) -> "_native.OnGpu":
    assert tensor.is_contiguous()
    return *gpu_and_stream(tensor), tensor.data_ptr(), TYPES[tensor.dtype], tensor.numel()


def follow(tensors: Iterable[Tensor], streams: set[tuple[int, int]]) -> None:
    """Has the current stream of the tensors' GPUs wait for what those streams have queued."""
    for gpu, stream in {gpu_and_stream(tensor) for tensor in tensors if is_on_gpu(tensor)}:
        if earlier := [other for its_gpu, other in streams if its_gpu == gpu and other != stream]:
            _native.follow_streams(gpu, stream, earlier)


def chosen_gpu() -> int | None:
    """The GPU that the script has made torch's current one. Torch's own default is no choice."""
    return (torch.cuda.is_initialized() and torch.cuda.current_device()) or None


def _bytes_of(tensor: Tensor) -> Tensor:
    # A tensor of one value or none is contiguous with any stride.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_host(tensors: Sequence[Tensor | None]) -> list[Any]:
    """The tensors on the CPU. Those on a GPU come in one copy, and so with one wait."""
    copies = list(tensors)
    away = {at: one for at, one in enumerate(tensors) if one is not None and is_on_gpu(one)}
    # The widest values come first, so that all are aligned.
    order = sorted(away, key=lambda at: -away[at].itemsize)
    if order:
        parts = [_bytes_of(away[at]) for at in order]
        joined = torch.cat([part.to(parts[0].device) for part in parts]).cpu()
        for at, part in zip(order, joined.split([len(part) for part in parts]), strict=True):
            copies[at] = part.view(away[at].dtype).view(away[at].shape)
    return copies
