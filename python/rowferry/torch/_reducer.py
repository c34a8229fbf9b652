"""Averages gradients over the ranks during backward.

One backward pass makes three kinds of collective call. The *roll call* shares the ranks' weights
and which parameters get a gradient anywhere. Each *bucket* with such a parameter is then summed, in
a fixed order, as soon as this rank has its gradients. The *closing* shares what only the end of
backward shows: which tables have a gradient, whether it is finite, and which buckets got more after
they had left.
"""

import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .._errors import InvalidError
from ._buckets import Bucket

if TYPE_CHECKING:
    from ._table import Table
    from ._team import Team

_BUCKET_VALUES = 1 << 20


@torch.enable_grad()
def _accumulator_of(parameter: nn.Parameter) -> torch.autograd.graph.Node:
    was_trainable = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
    parameter.requires_grad_(was_trainable)
    return node


class Reducer:
    def __init__(self, team: "Team") -> None:
        self.team = team
        self.parameters: list[nn.Parameter] = []
        self.buckets: list[Bucket] = []
        self.tables: list[Table] = []
        self.weight = 1.0
        self.is_syncing = True
        self.passes = 0
        # Autograd has a thread for each device.
        self.lock = threading.RLock()
        # The parameters with gradients that the other ranks have not seen.
        self.local: set[int] = set()
        self._accumulators: list[torch.autograd.graph.Node] = []
        self._kinds: list[tuple[torch.device, torch.dtype]] = []
        # Autograd holds the only strong reference, so a backward that raises leaves no pass behind.
        self._running: weakref.ref[Pass] | None = None

    def add(self, parameters: dict[str, nn.Parameter]) -> None:
        """Takes on parameters, given in the order in which forward uses them."""
        if self.team.collectives.size == 1:
            return
        members: dict[int, nn.Parameter] = {}
        values, last_kind = 0, None
        for name, parameter in reversed(parameters.items()):
            kind = (parameter.dtype == torch.float64, parameter.requires_grad, parameter.device)
            if kind != last_kind or values >= _BUCKET_VALUES:
                members, values, last_kind = {}, 0, kind
                self.buckets.append(Bucket(f"gradients from {name}", members))
            members[len(self.parameters)] = parameter
            values += parameter.numel()
            self._watch(name, parameter)

    def _watch(self, name: str, parameter: nn.Parameter) -> None:
        number = len(self.parameters)

        def arrive(parameter: Tensor) -> None:
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                raise InvalidError(
                    f"{name} has a sparse gradient, but is no table; make it an nn.Embedding with "
                    "sparse=True, or make its gradient dense"
                )
            with self.lock:
                self.local.add(number)
                if running := self.running_pass():
                    running.arrive(number)

        # A frozen parameter may be thawed later, and hooks can only be put on a thawed one.
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(arrive)
        parameter.requires_grad_(was_trainable)
        self.parameters.append(parameter)

    def _follow_moves(self) -> None:
        """A parameter gets a new accumulator when its device or its type changes."""
        kinds = [(parameter.device, parameter.dtype) for parameter in self.parameters]
        if kinds != self._kinds:
            self._kinds, self._accumulators = kinds, [_accumulator_of(p) for p in self.parameters]

    def running_pass(self) -> "Pass | None":
        """From within backward: sees to it that the gradients are averaged before it returns."""
        if not self.is_syncing:
            return None
        running = self._running and self._running()
        if not running or running.is_over:
            self._follow_moves()
            will_run = torch._C._will_engine_execute_node
            coming = {number for number, node in enumerate(self._accumulators) if will_run(node)}
            running = Pass(self, self.weight, coming)
            self._running = weakref.ref(running)
            torch.autograd.Variable._execution_engine.queue_callback(running.finish)
        return running

    def has_local_gradients(self) -> bool:
        has_dense = any(self.parameters[number].grad is not None for number in self.local)
        return has_dense or any(table.has_local_gradient() for table in self.tables)

    def catch_up(self) -> None:
        """Averages the gradients now if the last backward was in `no_sync`."""
        if self.has_local_gradients():
            Pass(self, self.weight, set()).finish()

    def stand_in(self, name: str) -> None:
        """Takes part in the other ranks' pass with nothing, and takes nothing from it."""
        Pass(self, 0.0, set(), standing_in=name).finish()

    def learning_rates(self) -> str:
        groups = (group for optimizer in self.team.streams for group in optimizer.param_groups)
        return str([float(group.get("lr") or 0) for group in groups])


class Pass:
    def __init__(
        self, reducer: Reducer, weight: float, coming: set[int], standing_in: str | None = None
    ) -> None:
        self._reducer, self._weight, self._standing_in = reducer, weight, standing_in
        self._coming = coming
        self.is_over = False
        # Known after the roll call.
        self._used: set[int] | None = None
        self._share = 0.0
        self._waiting: list[Bucket] = []
        self._started: list[Bucket] = []
        self._late: set[int] = set()

    def arrive(self, number: int) -> None:
        if self._used is not None and number not in self._coming:
            # Reentrant checkpointing runs a second backward inside the first.
            self._late.add(number)
        self._coming.discard(number)
        if self._used is None:
            if not self._coming.isdisjoint(self._bucket_of(number).parameters):
                return
            self._call_roll()
        self._start_ready_buckets()

    def _bucket_of(self, number: int) -> Bucket:
        return next(bucket for bucket in self._reducer.buckets if number in bucket.parameters)

    def _exchange(self, name: str, values: Sequence[float], op: str) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._reducer.team.native.allreduce(name, tensor, "f64", op)
        return tensor.tolist()

    def _call_roll(self) -> set[int]:
        reducer = self._reducer
        name, own = self._standing_in or reducer.learning_rates(), [0.0] * len(reducer.parameters)
        if not self._standing_in:
            reducer.team.announce("gradients", name)
            for number in self._coming | reducer.local:
                own[number] = number in self._coming or reducer.parameters[number].grad is not None
        reducer.team.native.show_plan()
        # Ranks whose learning rates differ would drift apart. Their calls then mismatch.
        name = f"backward at equal lr {zlib.crc32(name.encode()):08x} {name}"
        *counts, total = self._exchange(name, [*own, self._weight], "sum")
        self._share = self._weight / total if total else 0.0
        self._used = used = {number for number, count in enumerate(counts) if count}
        self._waiting = [b for b in reducer.buckets if not used.isdisjoint(b.parameters)]
        return used

    @torch.no_grad()
    def _start_ready_buckets(self) -> None:
        while self._waiting and self._coming.isdisjoint(self._waiting[0].parameters):
            self._started.append(self._waiting.pop(0))
            self._started[-1].start(self._reducer.team.native, self._share)

    @torch.no_grad()
    def finish(self) -> None:
        reducer, self.is_over = self._reducer, True
        reducer.passes += 1
        self._coming.clear()
        used = self._call_roll() if self._used is None else self._used
        self._start_ready_buckets()
        own: list[float] = [not self._late.isdisjoint(b.parameters) for b in reducer.buckets]
        own += [0 if self._standing_in else table.report(self._share) for table in reducer.tables]
        closing = self._exchange("the end of backward", own, "max")
        late = [b for b, is_late in zip(reducer.buckets, closing, strict=False) if is_late]
        again = {number for bucket in late for number in bucket.parameters}
        for bucket in self._started:
            bucket.finish(set() if self._standing_in else used - again)
        if self._standing_in:
            return
        for table, verdict in zip(reducer.tables, closing[len(reducer.buckets) :], strict=True):
            table.settle(int(verdict), self._share * reducer.team.collectives.size)
        reducer.local &= again
        if late:
            Pass(reducer, self._weight, set()).finish()
