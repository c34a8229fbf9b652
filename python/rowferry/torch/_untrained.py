"""The rows of ids that were never trained, in operators that `torch.export` takes.

`kernels/src/rows/initial.rs` has the rule.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

_LOG2 = [1.4419652, -0.70965916, 0.41758358, -0.19625364, 0.046378154]
_QUANTILE = [0.8299083, 0.7029689, -0.7298848, 0.61237884, -0.18610154, 0.025828132, -0.0013762554]
_LOW_HALF = 2**32 - 1


class Untrained(NamedTuple):
    key: int
    std: float

    def rows(self, ids: Tensor, width: int) -> Tensor:
        key = _mix64(_mix64(ids + _signed(0x9E3779B97F4A7C15)) ^ _signed(self.key)).unsqueeze(-1)
        a = (key + torch.arange(width, device=ids.device) * 0x9E3779B9) & _LOW_HALF
        b = (_fold(a, 16) * 0x21F0AAAD) & _LOW_HALF
        c = ((_fold(b, 15) + (key >> 32)) * 0x735A2D97) & _LOW_HALF
        odd = (_fold(c, 15) >> 7) | 1
        x = ((odd ^ 2**24) - 2**24).float() / 2**24
        q = (1 - x) * (1 + x)
        exponent = q.log2().floor()
        f = q / exponent.exp2() - 1
        s = ((1 - exponent) - f * _polynomial(_LOG2, f)).sqrt()
        return torch.mul(x * _polynomial(_QUANTILE, s), self.std)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _fold(x: Tensor, bits: int) -> Tensor:
    # torch shifts the sign in.
    return x ^ ((x >> bits) & ((1 << 64 - bits) - 1))


def _mix64(x: Tensor) -> Tensor:
    x = _fold(x, 30) * _signed(0xBF58476D1CE4E5B9)
    return _fold(_fold(x, 27) * _signed(0x94D049BB133111EB), 31)


def _polynomial(terms: list[float], x: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: total * x + term, terms[::-1], torch.zeros_like(x))
