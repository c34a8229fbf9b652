"""`send` and `recv`, through torch's store. A send is kept there, and so waits for nobody."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ... import _native
from ..._errors import InvalidError, StalledError
from .._process.rendezvous import polls

# A store takes values of up to 8 MiB.
_PART_BYTES = 1 << 22


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} values of {tensor.dtype}"


class Mailbox:
    def __init__(self, job: _native.Job, store: Store, timeout: timedelta) -> None:
        self._job = job
        self._rank = job.identity[0]
        self._store = store
        self._timeout = timeout.total_seconds()
        # By the other rank and the tag.
        self._sent: Counter[tuple[int, int]] = Counter()
        self._awaited: Counter[tuple[int, int]] = Counter()

    def send(self, tensor: Tensor, to: int, tag: int) -> None:
        key = f"{self._rank}/{to}/{tag}/{self._sent[to, tag]}"
        self._sent[to, tag] += 1
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        parts = data.split(_PART_BYTES) if len(data) else ()
        for number, part in enumerate(parts):
            buffer = bytearray(len(part))
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(part)
            self._store.set(f"{key}/{number}", bytes(buffer))  # type: ignore[arg-type]
        self._store.set(key, json.dumps([_describe(tensor), len(parts)]))

    def next_key(self, source: int, tag: int) -> str:
        return f"{source}/{self._rank}/{tag}/{self._awaited[source, tag]}"

    def reserve(self, source: int, tag: int) -> str:
        key = self.next_key(source, tag)
        self._awaited[source, tag] += 1
        return key

    def has(self, key: str) -> bool:
        return self._store.check([key])

    def wait_for_any(self, keys: dict[int, str], timeout: float | None) -> int:
        """The first rank whose key has come."""
        for _ in polls(timeout or self._timeout):
            for source, key in keys.items():
                if self.has(key):
                    return source
            self._job.check_running()
        raise StalledError(
            f"rank {self._rank} waited {timeout or self._timeout:g} s for a send from rank "
            f"{' or '.join(map(str, keys))}; check that the ranks and the tags match"
        )

    def take(self, key: str, source: int, tensor: Tensor) -> None:
        described, parts = json.loads(self._store.get(key))
        keys = [f"{key}/{number}" for number in range(parts)]
        data = bytearray().join(self._store.get(part) for part in keys)
        for one in [key, *keys]:
            self._store.delete_key(one)
        if described != _describe(tensor):
            raise InvalidError(
                f"rank {source} sent {described}, but rank {self._rank} expects {_describe(tensor)}"
            )
        if data:
            tensor.detach().copy_(torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape))


class Receipt(dist.Work):
    """A `recv`, which fills its tensor when it is waited for."""

    def __init__(self, mailbox: Mailbox, tensor: Tensor, sources: Sequence[int], tag: int) -> None:
        super().__init__()
        self._mailbox = mailbox
        self._tensor = tensor
        self._tag = tag
        self._sources = sources
        # Receipts from one rank get its sends in the order in which they were made.
        self._reserved = {one: mailbox.reserve(one, tag) for one in sources if len(sources) == 1}
        self._source: int | None = None

    def _keys(self) -> dict[int, str]:
        return self._reserved or {
            one: self._mailbox.next_key(one, self._tag) for one in self._sources
        }

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._source is None:
            source = self._mailbox.wait_for_any(
                self._keys(), timeout.total_seconds() if timeout else None
            )
            key = self._reserved.get(source) or self._mailbox.reserve(source, self._tag)
            self._source = source
            self._mailbox.take(key, source, self._tensor)
        return True

    def is_completed(self) -> bool:
        has_come = self._source is not None or any(map(self._mailbox.has, self._keys().values()))
        return has_come and self.wait()

    def _source_rank(self) -> int:
        self.wait()
        assert self._source is not None
        return self._source
