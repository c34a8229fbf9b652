"""Which optimizers can train rows exactly, and how their settings reach the servers."""

from typing import Any

from torch import optim

from ..._errors import InvalidError
from .._optimizers import FTRL, Adagrad, RowwiseAdagrad

Rule = tuple[str, dict[str, float]]

_ADAGRAD = ["lr", "lr_decay", "eps", "initial_accumulator_value"]
_ADAM = ["lr", "eps", "weight_decay", "decoupled_weight_decay"]
_RULES: dict[type[optim.Optimizer], tuple[str, list[str]]] = {
    optim.SGD: ("sgd", ["lr", "weight_decay", "momentum", "dampening", "nesterov"]),
    optim.Adagrad: ("adagrad", [*_ADAGRAD, "weight_decay"]),
    optim.Adam: ("adam", _ADAM),
    optim.SparseAdam: ("sparse_adam", ["lr", "eps"]),
    Adagrad: ("adagrad", [*_ADAGRAD, "l2"]),
    RowwiseAdagrad: ("rowwise_adagrad", [*_ADAGRAD, "l2"]),
    FTRL: ("ftrl", ["lr", "l1", "l2", "beta", "initial_accumulator_value"]),
}
# Each can do all that those before it can, and keeps more beside a row.
_KINDS_OF_SGD = ["sgd", "decaying_sgd", "momentum"]
_INEXACT = {
    "amsgrad": "has no rule on the servers",
    "differentiable": "needs the step in the autograd graph",
}
KEEP_DENSE = 'set sparse=False and pass tables="sparse" to keep it dense'


def rule_of(
    optimizer: optim.Optimizer, group: dict[str, Any], table: str, declared: str | None = None
) -> Rule:
    """The rule and the hyperparameters that `group` has just now."""
    # A subclass follows its base's rule only if it has no step of its own.
    stepping = next(
        kind
        for kind in type(optimizer).__mro__
        if kind in _RULES or ("step" in vars(kind) and not _is_inherited_step(kind))
    )
    if stepping not in _RULES:
        raise InvalidError(
            f"{type(optimizer).__name__} cannot train the rows of {table}; give the table to a "
            "second optimizer (SGD, Adagrad, Adam, AdamW, SparseAdam, rf.RowwiseAdagrad or "
            f"rf.FTRL), or {KEEP_DENSE}"
        )
    for option, why in _INEXACT.items():
        if group.get(option):
            raise InvalidError(
                f"{option} cannot be exact on the rows of {table}, since it {why}; put the table "
                f"in a parameter group or an optimizer with no {option}, or {KEEP_DENSE}"
            )
    rule, names = _RULES[stepping]
    settings = {name: float(group[name]) for name in names}
    if stepping is optim.Adagrad:
        # torch fills all groups' state from the constructor's value.
        settings["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    if is_paused(optimizer, group):
        # The servers refuse 0. They get no rows in such a step, so any rate will do.
        settings["lr"] = 1.0
    if "betas" in group and rule in ("adam", "sparse_adam"):
        settings["beta1"], settings["beta2"] = map(float, group["betas"])
    if rule == "sgd":
        rule = _kind_of_sgd(settings, table, declared)
    return rule, settings


def _kind_of_sgd(settings: dict[str, float], table: str, declared: str | None) -> str:
    if not settings["momentum"]:
        del settings["dampening"], settings["nesterov"]
    needed = 2 if settings["momentum"] else 1 if settings["weight_decay"] else 0
    if declared not in _KINDS_OF_SGD:
        return _KINDS_OF_SGD[needed]
    if needed > _KINDS_OF_SGD.index(declared):
        option = "momentum" if settings["momentum"] else "weight_decay"
        raise InvalidError(
            f"{table} became a table with no {option}, and has no room for it; set {option}, and "
            "make any scheduler that does, before rf.distribute"
        )
    return declared


def sweeps(rule: Rule) -> bool:
    """Whether a step goes through all rows, since those in no batch cannot be caught up later."""
    kind, settings = rule
    is_coupled = settings.get("weight_decay") and not settings.get("decoupled_weight_decay")
    return kind in ("adam", "adagrad") and bool(is_coupled)


def is_paused(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether a step must change nothing, not even the optimizer's state."""
    return isinstance(optimizer, FTRL) and group["lr"] == 0


def _is_inherited_step(kind: type[Any]) -> bool:
    """torch puts a wrapper around the inherited step into each class that is instantiated."""
    step = vars(kind)["step"]
    return bool(step.__qualname__ != f"{kind.__qualname__}.step")
