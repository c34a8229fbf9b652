"""Formats figures with no more digits than their rounds support."""

import math
from collections.abc import Sequence
from statistics import median


def magnitude(value: float) -> int:
    """The power of ten of the leading digit."""
    return math.floor(math.log10(value)) if value else 0


def significant(value: float, digits: int = 2) -> str:
    rounded = float(f"{value:.{digits}g}")
    decimals = max(0, digits - 1 - magnitude(rounded))
    return f"{rounded:,.{decimals}f}"


def supported_digits(samples: Sequence[float]) -> int:
    """Two or three: the last digit is the first that varies between rounds.

    Fewer than three rounds say little about the spread, so they get two.
    """
    half_range = (max(samples) - min(samples)) / 2
    if len(samples) < 3:
        return 2
    if half_range == 0:
        return 3
    return min(3, max(2, magnitude(median(samples)) - magnitude(half_range) + 1))


def format_median(samples: Sequence[float], unit: float = 1) -> str:
    return significant(median(samples) / unit, supported_digits(samples))


def format_range(samples: Sequence[float]) -> str:
    digits = supported_digits(samples)
    return f"{significant(min(samples), digits)} to {significant(max(samples), digits)}"


def format_speedup(speedup: float) -> str:
    """Two digits, rounded down so that a loss never reads as 1.0."""
    last_place = 10.0 ** (magnitude(speedup) - 1)
    return f"{significant(math.floor(speedup / last_place + 1e-9) * last_place)}×"


def format_speedups(speedups: Sequence[float]) -> str:
    low = format_speedup(min(speedups))
    high = format_speedup(max(speedups))
    span = low if low == high else f"{low} to {high}"
    if max(speedups) < 1:
        return f"{span}, slower"
    if min(speedups) < 1:
        return f"{span}, slower in some cases"
    return span
