"""Training scripts that run unchanged in one plain PyTorch process and as the ranks of a job.

Each case takes a world, which is `SingleProcess` or `Distributed`, and returns tensors that must
agree. `harness` has what they share, and importing one of the other modules adds its cases.
"""

# The cases with `join` come first, since the end of each copies all models so far.
from . import random_loops, uneven  # noqa: F401

# isort: split
from . import collections, data, gradients, models, optimizers  # noqa: F401

# isort: split
from . import stock  # noqa: F401
from .harness import CASES, Distributed, SingleProcess

__all__ = ["CASES", "Distributed", "SingleProcess"]
