"""Distributed training for PyTorch, with embedding tables on parameter servers.

    job = rf.init()
    model, optimizer = rf.distribute(model, optimizer)

The training loop stays as it was. Importing this also registers the `torch.distributed` backend
"rowferry", and starts to note how sparse embeddings on the meta device are initialised.

A training step passes through `_tables` in forward, `_gradients` in backward, and then `_step`.
"""

from . import _backend, _meta
from ._checkpoint import full_state_dict, load, save
from ._clip import clip_grad_norm_
from ._distribute import distribute
from ._job import Job, init, offer_rendezvous
from ._modules import Embedding, EmbeddingBag
from ._optimizers import FTRL, RowwiseAdagrad

_backend.register()
offer_rendezvous()
_meta.track_new_embeddings()

__all__ = [
    "FTRL",
    "Embedding",
    "EmbeddingBag",
    "Job",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "distribute",
    "full_state_dict",
    "init",
    "load",
    "save",
]
