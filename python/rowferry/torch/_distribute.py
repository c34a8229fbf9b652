"""Moves a model's tables to the servers, and has the rest averaged over the ranks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InvalidError
from ._batch_norm import convert_sync_batch_norms
from ._job import current
from ._meta import STANDARD_NORMAL, Initializer, initializer_of
from ._modules import Unsized
from ._step.job_state import JobState, dense_tensors
from ._step.rules import Rule, rule_of
from ._tables import upload
from ._tables.proxies import TableParameter, install_proxies
from ._tables.table import Table, check_options

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)
Sized = nn.Embedding | nn.EmbeddingBag


def optimizer_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for one in optimizers:
        if not isinstance(one, Optimizer | None):
            raise InvalidError(f"expected an optimizer or a list of them, not {type(one).__name__}")
    return [one for one in optimizers if isinstance(one, Optimizer)]


@dataclass
class TableSpec:
    """A weight that will become a table."""

    name: str
    weight: nn.Parameter
    modules: list[Sized | Unsized]
    optimizer: Optimizer | None = None
    rule: Rule | None = None
    row_state: upload.RowState | None = None

    @property
    def unsized(self) -> Unsized | None:
        return self.modules[0] if isinstance(self.modules[0], Unsized) else None

    @property
    def height(self) -> int | None:
        return None if self.unsized else len(self.weight)

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def initializer(self) -> Initializer:
        paddings = {m.padding_idx for m in self.modules if m.padding_idx is not None}
        if self.unsized:
            return Initializer(("normal", 0.0, self.unsized.std), dict.fromkeys(paddings, 0.0))
        if self.weight.is_meta:
            return initializer_of(self.name, self.weight, paddings)
        return Initializer(STANDARD_NORMAL)


def distribute(model: Model, optimizer: Optimizers = None) -> tuple[Model, Optimizers]:  # type: ignore[assignment]
    """Makes `model` and its optimizers, one or a list, part of the job. All ranks must call this.

    Each `nn.Embedding` and `nn.EmbeddingBag` with `sparse=True`, and each of rowferry's own, moves
    to the servers. All other gradients are averaged during backward. Everything starts from rank
    0's values, except for rows that running servers have already. It changes its arguments in
    place, and returns them.
    """
    job = current()
    optimizers = optimizer_list(optimizer)
    specs, tied = _classify_weights(job, model)
    for spec in specs:
        _find_optimizer(spec, optimizers)
    _compare_ranks(job, model, specs)

    # Nothing has changed up to here.
    prefix = f"model{len(job.models)}." if job.models else ""
    for one in optimizers:
        job.add_optimizer(one)
    for spec in specs:
        _create_table(job, spec, prefix)
        for owner in spec.modules:
            # torch.compile would look for the weight's storage.
            owner.forward = torch.compiler.disable(owner.forward)  # type: ignore[method-assign]
    for name, (modules, other) in tied.items():
        for module in modules:
            module.sparse = False
        job.native.add_to_plan(prefix + name, f"stays dense, because a {other} shares it")
    convert_sync_batch_norms(model)
    job.broadcast_tensors(0, model)
    for one in optimizers:
        job.broadcast_state(0, one)
    known = job.dense_parameters
    dense = {
        name: tensor
        for name, tensor in dense_tensors(model)
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor not in known
    }
    job.reducer.add(dense)
    job.dense_parameters.update(dense.values())
    values = sum(parameter.numel() for parameter in dense.values())
    job.native.add_to_plan(f"{prefix}parameters", f"{values} values in {len(dense)} tensors")
    job.models.append(model)
    _native.keep_only_used_memory()
    job.native.barrier("rf.distribute")
    return model, optimizer


def _classify_weights(
    job: JobState, model: nn.Module
) -> tuple[list[TableSpec], dict[str, tuple[list[Sized], str]]]:
    """The future tables, and the sparse embeddings that another layer keeps dense."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise InvalidError("rf.distribute takes the place of DDP; give it the plain model")
    if any(model is known for known in job.models):
        raise InvalidError(
            "this model is distributed already; pass all its optimizers at once, and a layer that "
            "is attached later on its own"
        )
    owners: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    specs = []
    tied = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, TableParameter):
            continue
        own = [m for m in owners[weight] if getattr(m, "weight", None) is weight]
        sparse = [m for m in own if isinstance(m, Unsized) or (isinstance(m, Sized) and m.sparse)]
        others = [type(module).__name__ for module in owners[weight] if module not in sparse]
        if sparse and not others and weight not in job.dense_parameters:
            specs.append(TableSpec(name, weight, list(sparse)))
            _check_table(specs[-1])
            continue
        if any(isinstance(module, Unsized) for module in sparse):
            raise InvalidError(f"{name} has no size, so no other kind of layer can share it")
        if sparse:
            tied[name] = [m for m in sparse if isinstance(m, Sized)], (others or ["model"])[0]
        _check_dense(name, weight)
        if job.collectives.size > 1 and weight.requires_grad:
            for module in own:
                if isinstance(module, Sized):
                    check_options(name, module.max_norm, module.scale_grad_by_freq)
    for name, buffer in model.named_buffers():
        _check_dense(name, buffer)
    return specs, tied


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{name} is lazy; run one batch through the model before rf.distribute")
    if tensor.is_meta:
        raise InvalidError(
            f"{name} is on the meta device, where only tables may be; give it values"
        )
    if tensor.is_complex() and isinstance(tensor, nn.Parameter):
        raise InvalidError(f"{name} is complex; keep it as pairs of real numbers")


def _check_table(spec: TableSpec) -> None:
    if spec.weight.dtype != torch.float32:
        raise InvalidError(
            f"{spec.name} is {spec.weight.dtype}, but tables are float32; call .float() "
            "on it, or set sparse=False to keep it dense"
        )
    if spec.weight._backward_hooks or spec.weight._post_accumulate_grad_hooks:
        raise InvalidError(
            f"{spec.name} has a hook, which would never see the rows' gradient; put it on "
            "the module's output instead"
        )
    spec.initializer()
    for module in spec.modules:
        if isinstance(module, Unsized) and not module.weight.is_meta and module.weight.any():
            raise InvalidError(
                f"{spec.name} was initialised, but its rows do not exist yet; pass std= to "
                f"rf.{type(module).__name__} instead"
            )
        if isinstance(module, Sized):
            check_options(spec.name, module.max_norm, module.scale_grad_by_freq)


def _find_optimizer(spec: TableSpec, optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if not any(parameter is spec.weight for parameter in group["params"]):
                continue
            if spec.optimizer is not None:
                raise InvalidError(f"{spec.name} is in two optimizers, but a table has one")
            spec.optimizer = optimizer
            spec.rule = rule_of(optimizer, group, spec.name)
            _native.Optimizer(*spec.rule)
            state = optimizer.state.get(spec.weight, {})
            if not upload.is_fresh(state):
                kind, _ = spec.rule
                spec.row_state = upload.read_row_state(
                    state, kind, spec.name, spec.height, spec.width
                )


def _compare_ranks(job: JobState, model: nn.Module, specs: list[TableSpec]) -> None:
    roles = {s.name: f", a table with {s.rule[0] if s.rule else 'no optimizer'}" for s in specs}
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"{name} {list(t.shape)} of {t.dtype}{roles.get(name, '')}" for name, t in tensors]
    texts = job.collectives.allgather_bytes(json.dumps(own).encode(), "rf.distribute")
    first, *others = ([*json.loads(text), "nothing more"] for text in texts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise InvalidError(
                    f"rank 0 has {ours}, where rank {rank} has {theirs}; build the same model on "
                    "all ranks"
                )


def _initial_rows(spec: TableSpec) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The ids and values of the rows that the table's initialiser would not give, in chunks."""
    if spec.height is not None and not spec.weight.is_meta:
        yield from upload.row_chunks(spec.weight)
        return
    for row, value in spec.initializer().constant_rows.items():
        values = torch.full((1, spec.width), value, dtype=torch.float32, device="cpu")
        yield torch.tensor([row], device="cpu"), values


def _create_table(job: JobState, spec: TableSpec, prefix: str) -> None:
    weight = spec.weight
    unsized = spec.unsized
    initializer = spec.initializer()
    assert initializer.distribution
    origin = (unsized and unsized.name) or spec.name
    name = prefix + spec.name
    native = job.native.table(
        prefix + origin,
        origin=origin,
        width=spec.width,
        height=spec.height,
        initializer=initializer.distribution,
        seed=unsized.seed if unsized else 0,
        min_count=unsized.min_count if unsized else 1,
        max_age=unsized.max_age if unsized else None,
        optimizer=_native.Optimizer(*spec.rule) if spec.rule else None,
    )
    if job.collectives.rank == 0:
        rows, steps = native.when_declared
        if rows or steps:
            found = f"carries on with the servers' {rows} rows, after {steps} steps"
            job.native.add_to_plan(name, found)
        if not steps and rows != spec.height:
            upload.upload_rows(native, _initial_rows(spec), rows)
        if not steps and spec.row_state:
            spec.row_state.upload(native)
    is_frozen = spec.optimizer is None
    gradient = weight.grad
    table = Table(job.reducer, native, weight, name=name, height=spec.height, is_frozen=is_frozen)
    install_proxies(table, weight)
    if is_frozen:
        job.native.add_to_plan(name, "is a frozen table, because no optimizer has it")
    if spec.optimizer is not None and spec.rule is not None:
        spec.optimizer.state.pop(weight, None)
        job.optimizer_hooks[spec.optimizer].tables[table] = spec.rule
        job.reducer.tables.append(table.gradient)
        if gradient is not None and not gradient.is_meta:
            table.take_over_gradient(gradient)
