"""Distributed training for PyTorch, with embedding tables on parameter servers.

    job = rf.init()
    model, optimizer = rf.distribute(model, optimizer)

The training loop stays as it was. Importing this also registers the `torch.distributed` backend
"rowferry".
"""

from . import _backend
from ._checkpoint import full_state_dict, load, save
from ._clip import clip_grad_norm_
from ._distribute import distribute
from ._job import Job, init
from ._modules import Embedding, EmbeddingBag
from ._optimizers import FTRL, RowwiseAdagrad

_backend.register()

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
