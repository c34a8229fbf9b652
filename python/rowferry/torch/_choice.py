"""Decides which embeddings become tables, and says why. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InvalidError
from ._meta import STANDARD_NORMAL, Initializer, initializer_of
from ._modules import Unsized
from ._step.job_state import JobState
from ._step.rules import KEEP_DENSE, Rule, rule_of, sweeps
from ._tables import upload
from ._tables.proxies import TableParameter
from ._tables.table import check_options

Sized = nn.Embedding | nn.EmbeddingBag
Tables = Iterable[nn.Module] | Literal["all", "sparse"] | None

_MIB = 1 << 20
# From this size on, a dense embedding becomes a table unasked.
_LEAST_BYTES = 16 * _MIB


@dataclass
class Training:
    """How a table's rows are trained."""

    optimizer: Optimizer
    rule: Rule
    row_state: upload.RowState | None


@dataclass
class Choice:
    """The weight of some embeddings, and what becomes of it."""

    name: str
    weight: nn.Parameter
    modules: list[Sized | Unsized]
    # The layers of other kinds that share it.
    others: list[nn.Module]
    is_table: bool = False
    reasons: list[str] = field(default_factory=list)
    training: Training | None = None

    @property
    def unsized(self) -> Unsized | None:
        return next((module for module in self.modules if isinstance(module, Unsized)), None)

    @property
    def is_sparse(self) -> bool:
        return all(isinstance(module, Unsized) or module.sparse for module in self.modules)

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


def choose(
    job: JobState, model: nn.Module, optimizers: list[Optimizer], tables: Tables
) -> list[Choice]:
    """A choice for each embedding that is no table yet. Refuses a model that cannot be exact."""
    listed = _listed(model, tables)
    owners: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    choices = []
    for name, weight in model.named_parameters():
        if isinstance(weight, TableParameter):
            continue
        embeddings = [
            m for m in owners[weight] if isinstance(m, Sized | Unsized) and m.weight is weight
        ]
        choice = Choice(
            name, weight, embeddings, [m for m in owners[weight] if m not in embeddings]
        )
        if embeddings:
            choices.append(choice)
            is_listed = not listed.isdisjoint(embeddings)
            _decide(choice, optimizers, tables, is_listed, weight in job.dense_parameters)
        if not choice.is_table:
            _check_dense(name, weight)
            if job.collectives.size > 1 and weight.requires_grad:
                _check_options(choice)
    for name, buffer in model.named_buffers():
        _check_dense(name, buffer)
    return choices


def _listed(model: nn.Module, tables: Tables) -> set[nn.Module]:
    """The embeddings that `tables` asks for."""
    if tables in (None, "sparse"):
        return set()
    if tables == "all":
        return set(model.modules())
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise InvalidError(f'tables is {tables!r}; pass a list of modules, "all" or "sparse"')
    known = set(model.modules())
    listed: set[nn.Module] = set()
    for module in tables:
        kind = type(module).__name__
        if not isinstance(module, nn.Module) or module not in known:
            raise InvalidError(f"tables has a {kind} that is no module of this model; list those")
        inner = [m for m in module.modules() if isinstance(m, Sized | Unsized)]
        if not inner or any("weight" not in m._parameters for m in inner):
            raise InvalidError(
                f"tables has a {kind}, but only an nn.Embedding or nn.EmbeddingBag with a plain "
                "weight can become one; list those, or modules that contain them"
            )
        listed.update(inner)
    return listed


def _decide(
    choice: Choice, optimizers: list[Optimizer], tables: Tables, is_listed: bool, is_known: bool
) -> None:
    if choice.unsized and (
        choice.others or not all(isinstance(m, Unsized) for m in choice.modules)
    ):
        raise InvalidError(f"{choice.name} has no size, so no other kind of layer can share it")
    sharer = type(choice.others[0]).__name__ if choice.others else None
    size = f"{choice.weight.numel() * choice.weight.element_size() / _MIB:.3g} MiB"
    if is_known:
        choice.reasons = ["stays dense, because a model shares it"]
    elif choice.is_sparse and not sharer:
        _make_table(
            choice, optimizers, "it has no size" if choice.unsized else "it has sparse=True"
        )
    elif is_listed:
        _make_table(choice, optimizers, "tables= asks for it")
    elif sharer or any(getattr(module, "sparse", False) for module in choice.modules):
        choice.reasons = [f"stays dense, because a {sharer or 'dense embedding'} shares it"]
    elif tables is not None:
        choice.reasons = ["stays dense, because tables= leaves it out"]
    elif choice.weight.nbytes < _LEAST_BYTES:
        choice.reasons = [f"stays dense, because its {size} are under {_LEAST_BYTES // _MIB}"]
    elif not choice.weight.is_cpu:
        choice.reasons = [f"stays dense, because it is on {choice.weight.device.type}"]
    elif not choice.weight.requires_grad or not _groups_with(choice.weight, optimizers):
        choice.reasons = ["stays dense, because no optimizer that was passed trains it"]
    else:
        try:
            _make_table(choice, optimizers, f"it has {size}, and can stay exact")
        except InvalidError as error:
            choice.reasons = [f"stays dense, because {str(error).partition(';')[0]}"]


def _make_table(choice: Choice, optimizers: list[Optimizer], reason: str) -> None:
    _check_table(choice)
    training = find_training(choice.name, choice.weight, choice.height, optimizers)
    if training and training.rule[0] == "ftrl" and not choice.is_sparse:
        raise InvalidError(
            f"FTRL rewrites all rows of {choice.name} from a dense gradient; set sparse=True to "
            "have it train only those of a batch"
        )
    choice.is_table = True
    choice.training = training
    choice.reasons = [f"is a table, because {reason}"]
    if training is None:
        choice.reasons.append("is a frozen table, because no optimizer has it")
    elif sweeps(training.rule):
        rows = f"{choice.height} rows" if choice.height else "stored rows"
        choice.reasons.append(
            f"costs a pass over all {rows} in each step, shared by the shards, because coupled "
            "weight decay cannot be caught up; AdamW's can"
        )
    if choice.others:
        sharer = type(choice.others[0]).__name__
        choice.reasons.append(f"is fetched whole for the {sharer} that shares it, which is slow")


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{name} is lazy; run one batch through the model before rf.distribute")
    if tensor.is_meta:
        raise InvalidError(
            f"{name} is on the meta device, where only embeddings with sparse=True may be; give it "
            "values"
        )
    if tensor.is_complex() and isinstance(tensor, nn.Parameter):
        raise InvalidError(f"{name} is complex; keep it as pairs of real numbers")


def _check_options(choice: Choice) -> None:
    for module in choice.modules:
        if isinstance(module, Sized):
            check_options(choice.name, module.max_norm, module.scale_grad_by_freq)


def _check_table(choice: Choice) -> None:
    name, weight = choice.name, choice.weight
    if weight.dtype != torch.float32:
        raise InvalidError(
            f"{name} is {weight.dtype}, but tables are float32; call .float() on it, or "
            f"{KEEP_DENSE}"
        )
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        raise InvalidError(
            f"{name} has a hook, which would never see the rows' gradient; put it on the module's "
            "output instead"
        )
    if not choice.is_sparse:
        _check_dense(name, weight)
    choice.initializer()
    if choice.unsized and not weight.is_meta and weight.any():
        raise InvalidError(
            f"{name} was initialised, but its rows do not exist yet; pass std= to "
            f"rf.{type(choice.unsized).__name__} instead"
        )
    _check_options(choice)


def _groups_with(weight: nn.Parameter, optimizers: list[Optimizer]) -> list[tuple[Optimizer, int]]:
    return [
        (optimizer, number)
        for optimizer in optimizers
        for number, group in enumerate(optimizer.param_groups)
        if any(parameter is weight for parameter in group["params"])
    ]


def find_training(
    name: str,
    weight: nn.Parameter,
    height: int | None,
    optimizers: list[Optimizer],
    declared: str | None = None,
) -> Training | None:
    groups = _groups_with(weight, optimizers)
    if len(groups) > 1:
        raise InvalidError(f"{name} is in two optimizers, but a table has one")
    if not groups:
        return None
    optimizer, number = groups[0]
    rule = rule_of(optimizer, optimizer.param_groups[number], name, declared)
    _native.Optimizer(*rule)
    state = optimizer.state.get(weight, {})
    if upload.is_fresh(state):
        return Training(optimizer, rule, None)
    return Training(
        optimizer, rule, upload.read_row_state(state, rule[0], name, height, weight.shape[1])
    )
