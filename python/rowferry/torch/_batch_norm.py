"""`nn.SyncBatchNorm` on the job's collectives, which also work on the CPU and inside `join`."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import InvalidError
from ._gradients import differentiable
from ._job import current


def convert_sync_batch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, nn.SyncBatchNorm) or isinstance(module, SyncBatchNorm):
            continue
        # One for some of the ranks stays torch's.
        if module.process_group not in (None, dist.group.WORLD):
            continue
        kind = type(module)
        if kind is nn.SyncBatchNorm:
            module.__class__ = SyncBatchNorm
        else:
            # A subclass's call of `super().forward` then comes here.
            module.__class__ = type(kind.__name__, (kind, SyncBatchNorm), {})


def restore_sync_batch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, SyncBatchNorm):
            module.__class__ = type(module).__bases__[0]


class SyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input) if self.training else super().forward(input)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _normalize(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(values)
        if self.track_running_stats and count:
            self._track(mean, variance * count / (count - 1))
        shape = [-1] + [1] * (input.dim() - 2)
        scale = (variance + self.eps).rsqrt().to(values.dtype)
        if self.weight is not None:
            scale = scale * self.weight
        output = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        if self.bias is not None:
            output = output + self.bias.view(shape)
        return output.to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        assert batches is not None and self.running_mean is not None
        assert self.running_var is not None
        batches.add_(1)
        momentum = 1 / int(batches) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
        self.running_var.lerp_(variance.to(self.running_var.dtype), momentum)


def _statistics(values: Tensor) -> tuple[int, Tensor, Tensor]:
    """The number of values in a channel on all ranks, and each channel's mean and variance."""
    dimensions = [0, *range(2, values.dim())]
    own = math.prod(values.shape[dimension] for dimension in dimensions)
    if own:
        variance, mean = torch.var_mean(values, dimensions, correction=0)
    else:
        mean = values.sum(dimensions)
        variance = mean
    # In float64, the mean's square can be added and taken away again without harm.
    variance = variance.double()
    mean = mean.double()
    moments = own * torch.cat([mean.new_ones(1), mean, variance + mean.square()])
    reducer = current().reducer
    moments = differentiable.allreduce(reducer, moments, "a SyncBatchNorm", is_empty=not own)
    if (count := int(moments.detach()[0])) == 1:
        raise InvalidError("SyncBatchNorm got 1 value per channel on all ranks, and needs more")
    mean, squares = (moments[1:] / max(count, 1)).chunk(2)
    return count, mean, (squares - mean.square()).clamp(min=0)
