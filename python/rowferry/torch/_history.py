"""What a rank's optimizers have done, in few enough bytes to compare at every backward."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from torch.optim import Optimizer


@dataclass
class History:
    steps: int = 0
    checksum: int = 0

    def record(self, *facts: object) -> None:
        """Adds facts that must be the same on all ranks."""
        self.checksum = zlib.crc32(repr(facts).encode(), self.checksum)

    def describe(self, call: str, optimizers: Iterable[Optimizer]) -> str:
        """A name for a collective call. Errors show its first 64 bytes, and all of it counts."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        rates = str([float(group.get("lr") or 0) for group in groups])
        checksum = zlib.crc32(rates.encode(), self.checksum)
        return f"{call} after {self.steps} equal steps at equal lr {checksum:08x} {rates}"
