"""Distributed training of models with huge embedding tables. `rowferry.torch` has the API."""

from ._errors import Error
from ._native import __version__

__all__ = ["Error", "__version__"]
