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
from . import _row_state
from ._batch_norm import sync_batch_norms
from ._collectives import from_bytes
from ._job import current
from ._meta import STANDARD_NORMAL, Initializer, initializer_of
from ._modules import Unsized
from ._rules import Rule, rule_of
from ._stand_ins import TableParameter
from ._stream import Stream
from ._table import Table, check_options
from ._team import Team, dense_tensors

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)
Sized = nn.Embedding | nn.EmbeddingBag

# Rank 0 sends its rows this many values at a time.
_UPLOAD_VALUES = 1 << 20


def listed(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for one in optimizers:
        if not isinstance(one, Optimizer | None):
            raise InvalidError(f"expected an optimizer or a list of them, not {type(one).__name__}")
    return [one for one in optimizers if isinstance(one, Optimizer)]


@dataclass
class Candidate:
    """A weight that will become a table."""

    name: str
    weight: nn.Parameter
    modules: list[Sized | Unsized]
    optimizer: Optimizer | None = None
    rule: Rule | None = None
    state: _row_state.RowState | None = None

    @property
    def unsized(self) -> Unsized | None:
        return self.modules[0] if isinstance(self.modules[0], Unsized) else None

    @property
    def height(self) -> int | None:
        return None if self.unsized else len(self.weight)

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
    team, optimizers = current(), listed(optimizer)
    candidates, tied = _sort_weights(team, model)
    for candidate in candidates:
        _find_optimizer(candidate, optimizers)
    _compare_ranks(team, model, candidates)

    # Nothing has changed up to here.
    prefix = f"model{len(team.models)}." if team.models else ""
    for one in optimizers:
        if one not in team.streams:
            team.streams[one] = Stream(team, one)
    for candidate in candidates:
        _move(team, candidate, prefix)
        for owner in candidate.modules:
            # torch.compile would look for the weight's storage.
            owner.forward = torch.compiler.disable(owner.forward)  # type: ignore[method-assign]
    for name, (modules, other) in tied.items():
        for module in modules:
            module.sparse = False
        team.native.add_to_plan(prefix + name, f"stays dense, because a {other} shares it")
    sync_batch_norms(model)
    team.take_tensors_of(0, model)
    for one in optimizers:
        team.take_state_of(0, one)
    known = team.dense
    dense = {
        name: tensor
        for name, tensor in dense_tensors(model)
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor not in known
    }
    team.reducer.add(dense)
    team.dense.update(dense.values())
    values = sum(parameter.numel() for parameter in dense.values())
    team.native.add_to_plan(f"{prefix}parameters", f"{values} values in {len(dense)} tensors")
    team.models.append(model)
    _native.keep_only_used_memory()
    team.native.barrier("rf.distribute")
    return model, optimizer


def _sort_weights(
    team: Team, model: nn.Module
) -> tuple[list[Candidate], dict[str, tuple[list[Sized], str]]]:
    """The future tables, and the sparse embeddings that another layer keeps dense."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise InvalidError("rf.distribute takes the place of DDP; give it the plain model")
    if any(model is known for known in team.models):
        raise InvalidError(
            "this model is distributed already; pass all its optimizers at once, and a layer that "
            "is attached later on its own"
        )
    owners: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    candidates, tied, shared = [], {}, team.dense
    for name, weight in model.named_parameters():
        if isinstance(weight, TableParameter):
            continue
        own = [m for m in owners[weight] if getattr(m, "weight", None) is weight]
        sparse = [m for m in own if isinstance(m, Unsized) or (isinstance(m, Sized) and m.sparse)]
        others = [type(module).__name__ for module in owners[weight] if module not in sparse]
        if sparse and not others and weight not in shared:
            candidates.append(Candidate(name, weight, list(sparse)))
            _check_table(candidates[-1])
            continue
        if any(isinstance(module, Unsized) for module in sparse):
            raise InvalidError(f"{name} has no size, so no other kind of layer can share it")
        if sparse:
            tied[name] = [m for m in sparse if isinstance(m, Sized)], (others or ["model"])[0]
        _check_dense(name, weight)
        for module in own if team.collectives.size > 1 and weight.requires_grad else ():
            if isinstance(module, Sized):
                check_options(name, module.max_norm, module.scale_grad_by_freq)
    for name, buffer in model.named_buffers():
        _check_dense(name, buffer)
    return candidates, tied


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{name} is lazy; run one batch through the model before rf.distribute")
    if tensor.is_meta:
        raise InvalidError(
            f"{name} is on the meta device, where only tables may be; give it values"
        )
    if tensor.is_complex() and isinstance(tensor, nn.Parameter):
        raise InvalidError(f"{name} is complex; keep it as pairs of real numbers")


def _check_table(candidate: Candidate) -> None:
    if candidate.weight.dtype != torch.float32:
        raise InvalidError(
            f"{candidate.name} is {candidate.weight.dtype}, but tables are float32; call .float() "
            "on it, or set sparse=False to keep it dense"
        )
    if candidate.weight._backward_hooks or candidate.weight._post_accumulate_grad_hooks:
        raise InvalidError(
            f"{candidate.name} has a hook, which would never see the rows' gradient; put it on "
            "the module's output instead"
        )
    candidate.initializer()
    for module in candidate.modules:
        if isinstance(module, Unsized) and not module.weight.is_meta and module.weight.any():
            raise InvalidError(
                f"{candidate.name} was initialised, but its rows do not exist yet; pass std= to "
                f"rf.{type(module).__name__} instead"
            )
        if isinstance(module, Sized):
            check_options(candidate.name, module.max_norm, module.scale_grad_by_freq)


def _find_optimizer(candidate: Candidate, optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if not any(parameter is candidate.weight for parameter in group["params"]):
                continue
            if candidate.optimizer is not None:
                raise InvalidError(f"{candidate.name} is in two optimizers, but a table has one")
            candidate.optimizer, candidate.rule = (
                optimizer,
                rule_of(optimizer, group, candidate.name),
            )
            _native.Optimizer(*candidate.rule)
            state = optimizer.state.get(candidate.weight, {})
            if not _row_state.is_fresh(state):
                shape = candidate.height, candidate.weight.shape[1]
                candidate.state = _row_state.read(state, candidate.rule[0], candidate.name, *shape)


def _compare_ranks(team: Team, model: nn.Module, candidates: list[Candidate]) -> None:
    roles = {
        c.name: f", a table with {c.rule[0] if c.rule else 'no optimizer'}" for c in candidates
    }
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"{name} {list(t.shape)} of {t.dtype}{roles.get(name, '')}" for name, t in tensors]
    texts = team.collectives.allgather_bytes(json.dumps(own).encode(), "rf.distribute")
    first, *others = ([*json.loads(text), "nothing more"] for text in texts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise InvalidError(
                    f"rank 0 has {ours}, where rank {rank} has {theirs}; build the same model on "
                    "all ranks"
                )


def _upload(native: _native.Table, candidate: Candidate, stored: int) -> None:
    """Fills a table that has taken no step. Rows that are `stored` already stay, and the others
    are still sent, since an earlier job may have ended in the middle of this."""
    kept = None
    for ids, values in _first_rows(candidate) if stored != candidate.height else []:
        if stored:
            kept = from_bytes(native.scan()[0], torch.int64).sort().values if kept is None else kept
            is_new = kept[torch.searchsorted(kept, ids).clamp(max=len(kept) - 1)] != ids
            ids, values = ids[is_new], values[is_new]
        if len(ids):
            native.set_initial(ids, values)
    if candidate.state:
        candidate.state.upload(native)


def _first_rows(candidate: Candidate) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The ids and values of the rows that the table's initialiser would not give, in parts."""
    weight = candidate.weight.detach()
    width = weight.shape[1]
    if candidate.height is None or weight.is_meta:
        for row, value in candidate.initializer().constant_rows.items():
            values = torch.full((1, width), value, dtype=torch.float32, device="cpu")
            yield torch.tensor([row], device="cpu"), values
        return
    count = max(_UPLOAD_VALUES // width, 1)
    for start in range(0, candidate.height, count):
        values = weight[start : start + count].cpu().contiguous()
        yield torch.arange(start, start + len(values), device="cpu"), values


def _move(team: Team, candidate: Candidate, prefix: str) -> None:
    weight, unsized, initializer = candidate.weight, candidate.unsized, candidate.initializer()
    assert initializer.distribution
    origin = (unsized and unsized.name) or candidate.name
    height, width = candidate.height, weight.shape[1]
    native = team.native.table(
        prefix + origin,
        origin=origin,
        width=width,
        height=height,
        initializer=initializer.distribution,
        seed=unsized.seed if unsized else 0,
        min_count=unsized.min_count if unsized else 1,
        max_age=unsized.max_age if unsized else None,
        optimizer=_native.Optimizer(*candidate.rule) if candidate.rule else None,
    )
    if team.collectives.rank == 0:
        rows, steps = native.when_declared
        if rows or steps:
            found = f"carries on with the servers' {rows} rows, after {steps} steps"
            team.native.add_to_plan(prefix + candidate.name, found)
        if not steps:
            _upload(native, candidate, rows)
    is_frozen, gradient = candidate.optimizer is None, weight.grad
    table = Table(
        team,
        native,
        weight,
        name=prefix + candidate.name,
        width=width,
        height=height,
        is_frozen=is_frozen,
    )
    if is_frozen:
        team.native.add_to_plan(table.name, "is a frozen table, because no optimizer has it")
    if candidate.optimizer is not None and candidate.rule is not None:
        candidate.optimizer.state.pop(weight, None)
        team.streams[candidate.optimizer].tables[table] = candidate.rule
        team.reducer.tables.append(table)
        if gradient is not None and not gradient.is_meta:
            table.take_over_gradient(gradient)
