"""Distributed training for PyTorch, with embedding tables on parameter servers.

    job = rf.init()
    model, optimizer = rf.distribute(model, optimizer)

The training loop stays as it was. Importing this also registers the `torch.distributed` backend
"rowferry", and starts to note how sparse embeddings on the meta device are initialised.

A training step passes through `_tables` in forward, `_gradients` in backward, and then `_step`.
"""

from typing import TYPE_CHECKING, Any

from . import _backend, _meta
from ._checkpoint import load, rescue, save
from ._clip import clip_grad_norm_
from ._collection import EmbeddingCollection, KeyedRows
from ._distribute import distribute
from ._job import Job, init, offer_rendezvous
from ._modules import Embedding, EmbeddingBag
from ._optimizers import FTRL, Adagrad, RowwiseAdagrad
from ._rows import Table, ids, table
from ._tables.forward import track_shared_weights
from ._undistribute import full_state_dict, undistribute

if TYPE_CHECKING:
    from ._lightning import LightningEnvironment as LightningEnvironment
    from ._lightning import LightningStrategy as LightningStrategy

_backend.register()
offer_rendezvous()
_meta.track_new_embeddings()
track_shared_weights()

__all__ = [
    "FTRL",
    "Adagrad",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Job",
    "KeyedRows",
    "RowwiseAdagrad",
    "Table",
    "clip_grad_norm_",
    "distribute",
    "full_state_dict",
    "ids",
    "init",
    "load",
    "rescue",
    "save",
    "table",
    "undistribute",
]


def __getattr__(name: str) -> Any:
    """Lightning is imported only for those who use it."""
    if name in ("LightningEnvironment", "LightningStrategy"):
        from . import _lightning

        return getattr(_lightning, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
