"""Which optimizers can train rows exactly, and how their settings reach the servers."""

from typing import Any

from torch import optim

from ..._errors import InvalidError
from .._optimizers import FTRL, RowwiseAdagrad

Rule = tuple[str, dict[str, float]]

_ADAGRAD = ["lr", "lr_decay", "eps", "initial_accumulator_value"]
_RULES: dict[type[optim.Optimizer], tuple[str, list[str]]] = {
    optim.SGD: ("sgd", ["lr"]),
    optim.Adagrad: ("adagrad", _ADAGRAD),
    optim.SparseAdam: ("adam", ["lr", "eps"]),
    RowwiseAdagrad: ("rowwise_adagrad", _ADAGRAD),
    FTRL: ("ftrl", ["lr", "l1", "l2", "beta", "initial_accumulator_value"]),
}
_INEXACT = {
    "momentum": "keeps moving rows that are in no batch",
    "weight_decay": "shrinks rows that are in no batch",
    "fused": "unscales inside the step",
    "differentiable": "needs the step in the autograd graph",
}


def rule_of(optimizer: optim.Optimizer, group: dict[str, Any], table: str) -> Rule:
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
            "second optimizer (SGD, Adagrad, SparseAdam, rf.RowwiseAdagrad or rf.FTRL), or set "
            "sparse=False to keep it dense"
        )
    for option, why in _INEXACT.items():
        if group.get(option):
            raise InvalidError(
                f"{option} cannot be exact on the rows of {table}, since it {why}; put the table "
                f"in a parameter group or an optimizer with no {option}, or set sparse=False"
            )
    rule, names = _RULES[stepping]
    settings = {name: float(group[name]) for name in names}
    if stepping is optim.Adagrad:
        # torch fills all groups' state from the constructor's value.
        settings["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    if is_paused(optimizer, group):
        # The servers refuse 0. They get no rows in such a step, so any rate will do.
        settings["lr"] = 1.0
    if rule == "adam":
        settings["beta1"], settings["beta2"] = map(float, group["betas"])
    return rule, settings


def is_paused(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether a step must change nothing, not even the optimizer's state."""
    return isinstance(optimizer, FTRL) and group["lr"] == 0


def _is_inherited_step(kind: type[Any]) -> bool:
    """torch puts a wrapper around the inherited step into each class that is instantiated."""
    step = vars(kind)["step"]
    return bool(step.__qualname__ != f"{kind.__qualname__}.step")
