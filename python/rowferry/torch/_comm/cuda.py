"""Hands a tensor on a GPU to the bindings, with torch's current stream."""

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
