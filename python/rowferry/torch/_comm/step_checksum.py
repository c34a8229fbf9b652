"""What a rank's optimizers have done, in few enough bytes to compare at every backward."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.optim import Optimizer


def learning_rates(optimizers: Iterable[Optimizer]) -> list[float]:
    return [float(group.get("lr") or 0) for one in optimizers for group in one.param_groups]


@dataclass
class StepChecksum:
    steps: int = 0
    crc: int = 0
    # Those that `distribute` was given.
    optimizers: list[Optimizer] = field(default_factory=list)

    def record(self, *facts: object) -> None:
        """Adds facts that must be the same on all ranks."""
        self.crc = zlib.crc32(repr(facts).encode(), self.crc)

    def call_name(self, call: str, with_rates: bool = True) -> str:
        """A name for a collective call, which differs between ranks that have diverged.

        Errors show its first 64 bytes, and all of it counts.
        """
        rates = str(learning_rates(self.optimizers if with_rates else []))
        crc = zlib.crc32(rates.encode(), self.crc)
        return f"{call} after {self.steps} equal steps at equal lr {crc:08x} {rates}"
