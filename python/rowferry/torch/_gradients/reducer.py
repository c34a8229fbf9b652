"""Averages gradients over the ranks during backward.

One backward pass is one `Reduction`. It sums each *bucket* in a fixed order, once this rank has its
gradients. A *tally* then shares the ranks' weights, which parameters and tables have a gradient
anywhere, whether it is finite, and which buckets got more after their sum had started.

The sums need the total weight and the buckets in use. While those stay the same from step to step,
the ranks count on that, and sum again if the tally proves them wrong. Otherwise they first wait
for a tally of what they expect.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._errors import InvalidError
from .._comm import cuda
from .._comm.active_ranks import ActiveRanks
from .._comm.step_checksum import StepChecksum
from .bucket import Bucket
from .merges import Merges
from .table_gradient import TableGradient

_BUCKET_VALUES = 1 << 20


@torch.enable_grad()
def _accumulator_of(parameter: nn.Parameter) -> torch.autograd.graph.Node:
    was_trainable = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
    parameter.requires_grad_(was_trainable)
    return node


def _scale_incoming(parameter: nn.Parameter, scale: int) -> None:
    """Makes the mean of the ranks' new gradients their sum. What `grad` has stays as it is."""

    def scaled(gradient: Tensor | None) -> Tensor | None:
        try:
            # It raises within `autograd.grad`, whose result is this rank's own.
            torch._C._will_engine_execute_node(_accumulator_of(parameter))
        except RuntimeError:
            return gradient
        return None if gradient is None else gradient * scale

    was_trainable = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(scaled)
    parameter.requires_grad_(was_trainable)
    if parameter.grad is not None:
        parameter.grad.mul_(scale)


class Schedule(NamedTuple):
    """What the ranks must agree on before they sum a bucket."""

    total_weight: float
    # If all weights are 0, nothing was added, and each active rank's old gradient counts as 1.
    is_weightless: bool
    buckets: tuple[Bucket, ...]


class Tally(NamedTuple):
    schedule: Schedule
    used: set[int]
    late: list[Bucket]
    # For each table: whether it has a new gradient, whether that is finite, and its mean factor.
    tables: list[tuple[bool, bool, float]]


class Reducer:
    def __init__(self, ranks: ActiveRanks, checksum: StepChecksum) -> None:
        self.ranks = ranks
        self.collectives = ranks.collectives
        self.checksum = checksum
        self.parameters: list[nn.Parameter] = []
        self.buckets: list[Bucket] = []
        self.tables: list[TableGradient] = []
        self.merges = Merges()
        # That of the last reduction, and whether the one before it had the same.
        self.schedule: Schedule | None = None
        self.is_steady = False
        self.weight = 1.0
        # The parameters whose gradients are summed, where there are several ranks.
        self._summed: set[int] = set()
        self.has_sums = False
        self.is_syncing = True
        # Whether sums may start before backward ends. If it has collectives of its own, ranks whose
        # graphs differ would start them on different sides of those.
        self.overlaps = True
        self.reduction_count = 0
        # Autograd has a thread for each device.
        self.lock = threading.RLock()
        # The parameters with gradients that the other ranks have not seen, and those gradients'
        # weight.
        self.local: set[int] = set()
        self.local_weight: float | None = None
        self._averaged: dict[int, weakref.ref[Tensor]] = {}
        self._accumulators: list[torch.autograd.graph.Node] = []
        self._kinds: list[tuple[torch.device, torch.dtype]] = []
        self._weight_hooks: list[RemovableHandle] = []
        # Autograd holds the only strong reference, so a backward that raises leaves none behind.
        self._running: weakref.ref[Reduction] | None = None

    def add(self, parameters: dict[str, nn.Parameter], loss_scale: int) -> None:
        """Takes on parameters, given in the order in which forward uses them."""
        members: dict[int, nn.Parameter] = {}
        values = 0
        last_kind = None
        for name, parameter in reversed(parameters.items()):
            if self.collectives.size > 1:
                kind = (parameter.dtype == torch.float64, parameter.requires_grad, parameter.device)
                if kind != last_kind or values >= _BUCKET_VALUES:
                    members = {}
                    values = 0
                    last_kind = kind
                    self.buckets.append(Bucket(f"gradients from {name}", members))
                members[len(self.parameters)] = parameter
                values += parameter.numel()
                self._register_hook(name, parameter, len(self.parameters), self.buckets[-1])
            if loss_scale != 1:
                self._summed.add(len(self.parameters))
                if parameter.grad is not None:
                    self.local.add(len(self.parameters))
                _scale_incoming(parameter, loss_scale)
            self.parameters.append(parameter)
        self.has_sums |= loss_scale != 1
        self.set_weight(self.weight)

    def _register_hook(
        self, name: str, parameter: nn.Parameter, number: int, bucket: Bucket
    ) -> None:
        def on_accumulated(parameter: Tensor) -> None:
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                raise InvalidError(
                    f"{name} has a sparse gradient, but is no table; make it an nn.Embedding with "
                    "sparse=True, or make its gradient dense"
                )
            with self.lock:
                self.local.add(number)
                if cuda.is_on_gpu(parameter):
                    bucket.streams.add(cuda.gpu_and_stream(parameter))
                if running := self.on_gradient():
                    running.mark_ready(number, bucket)

        # A frozen parameter may be thawed later, and hooks can only be put on a thawed one.
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(on_accumulated)
        parameter.requires_grad_(was_trainable)

    def _refresh_accumulators(self) -> None:
        """A parameter gets a new accumulator when its device or its type changes."""
        kinds = [(parameter.device, parameter.dtype) for parameter in self.parameters]
        if kinds != self._kinds:
            self._kinds = kinds
            self._accumulators = [_accumulator_of(p) for p in self.parameters]

    def set_weight(self, weight: float) -> None:
        self.weight = weight
        while self._weight_hooks:
            self._weight_hooks.pop().remove()
        # A second hook on every parameter costs time, so it is there only while it has work.
        if weight == 0 or self.local_weight not in (None, weight):
            self._refresh_accumulators()
            self._weight_hooks = [
                node.register_prehook(self._check_incoming) for node in self._accumulators
            ]

    def _check_incoming(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        """Sees a gradient before it is added to `grad`. At weight 0, it adds nothing."""
        with self.lock:
            self.check_weight(self.weight)
        if self.weight > 0:
            return gradients
        return tuple(None if one is None else torch.zeros_like(one) for one in gradients)

    def check_is_mean(self, call: str) -> None:
        if self.has_sums:
            raise InvalidError(
                f'{call} shapes a mean, and cannot go with reduce="sum", which needs no weights; '
                "give a rank that has no examples an empty batch"
            )

    def check_weight(self, weight: float) -> None:
        """Refuses a weight that is not that of the local gradients."""
        if self.local_weight in (None, weight):
            return
        if self.has_local_values():
            raise InvalidError(
                f"the weight would change from {self.local_weight} to {weight} while gradients "
                "from no_sync wait, and one weight covers them all; pass their total before the "
                "first, and keep it until the last"
            )
        self.local_weight = None

    def on_gradient(self) -> "Reduction | None":
        """From within backward: sees to it that the gradients are averaged before it returns."""
        self.local_weight = self.weight
        if not self.is_syncing:
            return None
        running = self._running and self._running()
        if not running or running.is_finished:
            expected: set[int] = set()
            if self.buckets:
                self._refresh_accumulators()
                will_run = torch._C._will_engine_execute_node
                expected = {n for n, node in enumerate(self._accumulators) if will_run(node)}
            running = Reduction(self, self.weight, expected)
            self._running = weakref.ref(running)
            running.finish_with_backward()
        return running

    def has_local_values(self) -> bool:
        """Whether there are local gradients that have not been zeroed since."""
        gradients = (self.parameters[number].grad for number in self.local)
        if any(gradient is not None and gradient.any() for gradient in gradients):
            return True
        has_rows = any(table.has_local() and table.factor() for table in self.tables)
        return has_rows and self.local_weight != 0

    def drop_local_gradients(self) -> None:
        """Leaves the dense ones in `grad`, which must be overwritten before it counts again."""
        self.mark_averaged(range(len(self.parameters)))
        self.local.clear()
        self.local_weight = None
        for table in self.tables:
            table.drop_local()

    def mark_averaged(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (gradient := self.parameters[number].grad) is not None:
                self._averaged[number] = weakref.ref(gradient)

    def reduce_pending(self) -> None:
        """Averages the gradients now, if some are from `no_sync` or were assigned to `grad`."""
        is_pending = any(table.has_local() for table in self.tables)
        if self.buckets:
            for number, parameter in enumerate(self.parameters):
                if (gradient := parameter.grad) is None:
                    continue
                averaged = self._averaged.get(number)
                if number in self.local or averaged is None or averaged() is not gradient:
                    if number in self._summed and number not in self.local:
                        raise InvalidError(
                            'with reduce="sum", a tensor that is assigned to grad could be '
                            "a rank's own part or the sum; change grad only in place, or use a "
                            "mean loss"
                        )
                    self.local.add(number)
                    is_pending = True
        if is_pending:
            weight = self.weight if self.local_weight is None else self.local_weight
            Reduction(self, weight, set()).finish()

    def shadow(self, name: str) -> None:
        """For an inactive rank: joins the others' reduction, with any gradients that wait here."""
        if not self.has_local_values():
            self.drop_local_gradients()
        Reduction(self, self.local_weight or 0.0, set(), name, is_active=False).finish()


class Reduction:
    def __init__(
        self,
        reducer: Reducer,
        weight: float,
        expected: set[int],
        name: str | None = None,
        is_active: bool = True,
        is_repeat: bool = False,
    ) -> None:
        """A reduction with a `name` is one that the other ranks already know of."""
        self._reducer = reducer
        self._weight = weight
        self._expected = expected
        self._name = name
        self._is_active = is_active
        self.is_finished = False
        self._is_repeat = is_repeat
        # Known once it has begun.
        self._schedule: Schedule | None = None
        self._waiting: list[Bucket] = []
        self._started: list[Bucket] = []
        self._late: set[int] = set()

    def finish_with_backward(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._finish_if_outermost)

    def _finish_if_outermost(self) -> None:
        """Reentrant checkpointing runs backward inside a node, and not as often on every rank."""
        if (outer := torch._C._current_autograd_node()) is None:
            return self.finish()

        def finish_with_outer(*_: Any) -> None:
            hook.remove()
            self.finish_with_backward()

        hook = outer.register_hook(finish_with_outer)

    def mark_ready(self, number: int, bucket: Bucket) -> None:
        if self._schedule and number not in self._expected:
            # It belongs to another backward, around or inside the one that began this reduction.
            self._late.add(number)
        self._expected.discard(number)
        if self._schedule or (
            self._reducer.overlaps and self._expected.isdisjoint(bucket.parameters)
        ):
            self._start_ready_buckets()

    def _begin(self) -> Schedule:
        reducer = self._reducer
        if self._name is None:
            # The calls of ranks that have diverged then mismatch.
            self._name = reducer.checksum.call_name("backward")
            reducer.ranks.announce("gradients", self._name)
        reducer.collectives.native.show_plan()
        if reducer.schedule and reducer.is_steady and not self._is_repeat:
            return reducer.schedule
        return self._tally().schedule

    def _share(self, schedule: Schedule) -> float:
        return (self._is_active if schedule.is_weightless else self._weight) / schedule.total_weight

    def _tally(self) -> Tally:
        reducer = self._reducer
        assert self._name
        own = [0.0] * len(reducer.parameters)
        for number in self._expected | reducer.local:
            own[number] = number in self._expected or reducer.parameters[number].grad is not None
        own += [not self._late.isdisjoint(bucket.parameters) for bucket in reducer.buckets]
        statuses = [table.local_status() for table in reducer.tables]
        for is_weightless in (False, True):
            weight = float(self._is_active) if is_weightless else self._weight
            values = [*own, weight]
            for is_used, is_not_finite, factor in statuses:
                values += is_used, is_not_finite, weight * factor if weight else 0.0
            tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
            reducer.collectives.native.allreduce(self._name, tensor, "f64", "sum")
            sums = iter(tensor.tolist())
            used = {number for number in range(len(reducer.parameters)) if next(sums)}
            late = [bucket for bucket in reducer.buckets if next(sums)]
            if total := next(sums):
                break
        tables = [(next(sums) > 0, next(sums) == 0, next(sums) / total) for _ in reducer.tables]
        buckets = tuple(b for b in reducer.buckets if not used.isdisjoint(b.parameters))
        return Tally(Schedule(total, is_weightless, buckets), used, late, tables)

    @torch.no_grad()
    def _start_ready_buckets(self) -> Schedule:
        if self._schedule is None:
            self._schedule = self._begin()
            self._waiting = list(self._schedule.buckets)
        while self._waiting and self._expected.isdisjoint(self._waiting[0].parameters):
            self._started.append(self._waiting.pop(0))
            self._started[-1].start(self._reducer.collectives.native, self._share(self._schedule))
        return self._schedule

    @torch.no_grad()
    def finish(self) -> None:
        reducer = self._reducer
        self.is_finished = True
        reducer.reduction_count += 1
        self._expected.clear()
        assumed = self._start_ready_buckets()
        reducer.merges.finish()
        schedule, used, late, tables = self._tally()
        if not self._is_repeat:
            reducer.is_steady = schedule == reducer.schedule
            reducer.schedule = schedule
        are_shares_right = schedule._replace(buckets=assumed.buckets) == assumed
        late += [b for b in schedule.buckets if not are_shares_right or b not in self._started]
        repeated = {number for bucket in late for number in bucket.parameters}
        for bucket in self._started:
            bucket.finish(used - repeated)
        reducer.mark_averaged(used - repeated)
        share = self._share(schedule) * reducer.collectives.size
        for table, (is_used, is_finite, factor) in zip(reducer.tables, tables, strict=True):
            if is_used:
                table.average(is_finite, factor, share)
        reducer.local &= repeated
        reducer.local_weight = None
        if late:
            Reduction(reducer, self._weight, set(), self._name, self._is_active, True).finish()
