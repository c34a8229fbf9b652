"""A table's gradient so far, as one rank sees it. The bindings have the rows, and this the factors.

The gradient is the *mean* from the ranks' last average, of which each rank holds its own part, plus
what this rank has added since, which is *local*. It follows the arithmetic of a dense gradient.
"""

import ctypes
import math

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass

from ... import _native
from ..._errors import InvalidError

# The sum of some values' magnitudes, that of their squares, and the largest magnitude.
Norms = tuple[float, float, float]


class TableGradient:
    # What the script sees as the parameter's `grad`. It shares the memory of `factors`.
    proxy: Tensor

    def __init__(self, name: str, native: _native.Table, parameter: nn.Parameter) -> None:
        self._name = name
        self._native = native
        self._parameter = parameter
        self.factors = torch.ones(1, parameter.shape[1], dtype=torch.float32, device="cpu")
        # All factors are equal, and this reads one without a call into torch.
        self._first_factor = ctypes.c_float.from_address(self.factors.data_ptr())
        # What the mean was multiplied by before `factors` last started again from 1.
        self._mean_factor = 0.0
        self._has_local = False
        # The magnitude that the mean was clamped to, before any factor.
        self.limit: float | None = None
        # The shards compute a penalty's gradient from the weights that they have at the step.
        self._has_penalty = False
        self._is_stale = False

    def factor(self) -> float | None:
        """What the gradient has been multiplied by since backward, or None if there is none."""
        with DisableTorchFunctionSubclass():
            gradient = self._parameter.grad
        if gradient is not None and gradient is not self.proxy:
            raise InvalidError(f"the grad of {self._name} was replaced; change it only in place")
        return None if gradient is None else self._first_factor.value

    def _set_factor(self, factor: float) -> None:
        if self._first_factor.value != factor:
            self.factors.fill_(factor)

    def set_visible(self, is_visible: bool) -> None:
        with DisableTorchFunctionSubclass():
            self._parameter.grad = self.proxy if is_visible else None

    def mean_factor(self) -> float | None:
        """What the mean has been multiplied by on this rank, or None if there is no gradient."""
        factor = self.factor()
        return None if factor is None else self._mean_factor * factor

    def clamp(self, limit: float) -> None:
        if factor := abs(self.mean_factor() or 0.0):
            self.limit = min(limit / factor, math.inf if self.limit is None else self.limit)

    def add_penalty(self, l1: float, l2: float) -> None:
        self._native.add_penalty(l1, l2)
        self._has_penalty |= bool(l1 or l2)

    def note_change(self) -> None:
        """The table's weights have changed."""
        self._is_stale = self._has_penalty

    def check_is_current(self) -> None:
        if self._is_stale and self.factor():
            raise InvalidError(
                f"the gradient of {self._name} has a penalty on weights that have changed since; "
                "call zero_grad() after each step, and change weights only before forward"
            )

    def discard(self) -> None:
        self.set_visible(False)
        self._native.share_gradient(0.0, 0.0)

    def set_mean_factor(self, factor: float | None) -> None:
        """Makes the gradient that of a rank with this `mean_factor` and nothing local."""
        self.drop_local()
        self._mean_factor = 1.0
        self._set_factor(factor or 0.0)
        self.set_visible(factor is not None)

    def drop_local(self) -> None:
        self._native.scale_local_gradient(0.0)
        self._has_local = False

    def prepare_to_add(self) -> None:
        """Carries out the scaling or zeroing that the script has done, before more is added."""
        factor = self.factor()
        if not factor:
            self.limit = None
            self._has_penalty = self._is_stale = False
        if self.limit is not None:
            raise InvalidError(
                f"the gradient of {self._name} was clamped, and cannot take more; clamp it once, "
                "after the last backward of a step"
            )
        if factor is None or (factor != 1 and math.isfinite(factor)):
            self._native.scale_local_gradient(factor or 0.0)
            self._mean_factor *= factor or 0.0
            self._set_factor(1)
            self.set_visible(True)
        self._has_local = True

    def has_local(self) -> bool:
        return self._has_local and self.factor() is not None

    def local_status(self) -> tuple[bool, bool, float]:
        """Whether this rank has added to it, whether that is not finite, and `mean_factor` or 0."""
        factor = self.factor()
        has_local = self._has_local and factor is not None
        is_not_finite = has_local and factor != 0 and not self._native.local_gradient_is_finite()
        return has_local, is_not_finite, 0.0 if factor is None else self._mean_factor * factor

    def average(self, is_finite: bool, mean_factor: float, share: float) -> None:
        """Makes the new mean, once some rank has added to the gradient.

        It takes whether all that is finite, the average of the ranks' `mean_factor`, and this
        rank's share of the mean times the number of ranks.
        """
        self.prepare_to_add()
        self._native.share_gradient(mean_factor, share)
        self._mean_factor = 1.0
        self._has_local = False
        self._set_factor(1 if is_finite and math.isfinite(mean_factor) else math.inf)
