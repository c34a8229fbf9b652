"""Distributed training of models with huge embedding tables.

`rowferry.torch` has the API for training. `Model` and `Reader` score and read without torch.
"""

from typing import TYPE_CHECKING, Any

from ._errors import Error
from ._native import __version__

if TYPE_CHECKING:
    from ._model import Model
    from ._reader import Reader

__all__ = ["Error", "Model", "Reader", "__version__"]


def __getattr__(name: str) -> Any:
    """These need numpy, which would slow down every start of the command."""
    if name == "Model":
        from ._model import Model

        return Model
    if name == "Reader":
        from ._reader import Reader

        return Reader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
