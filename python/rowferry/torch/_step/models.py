"""The distributed models. The job does not keep them alive, so that their tables can go."""

import weakref
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from .._tables.proxies import TableParameter

Members = Mapping[str, Tensor | None]


class _Model:
    def __init__(self, model: nn.Module) -> None:
        self.reference = weakref.ref(model)
        self._members: list[tuple[Members, Members]] = []
        self.members()

    def members(self) -> list[tuple[Members, Members]]:
        """Each module's parameters and buffers. They stay, since ranks free a model at any time."""
        if (model := self.reference()) is not None:
            # This runs at every step, for which `Module.modules`, which names each, is too slow.
            modules = [model]
            seen = {model}
            for module in modules:
                for child in module._modules.values():
                    if child is not None and child not in seen:
                        seen.add(child)
                        modules.append(child)
            self._members = [(module._parameters, module._buffers) for module in modules]
        return self._members


class Models:
    def __init__(self) -> None:
        self._models: list[_Model] = []

    def add(self, model: nn.Module) -> None:
        self._models.append(_Model(model))

    @property
    def count(self) -> int:
        """Those that are gone count too."""
        return len(self._models)

    def __iter__(self) -> Iterator[nn.Module]:
        return (model for one in self._models if (model := one.reference()) is not None)

    def _members(self) -> Iterator[tuple[Members, Members]]:
        unique = {id(pair[1]): pair for model in self._models for pair in model.members()}
        return iter(unique.values())

    def buffers(self) -> list[Tensor]:
        return [
            one
            for _, buffers in self._members()
            if buffers
            for one in buffers.values()
            if one is not None
        ]

    def dense_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for parameters, buffers in self._members():
            for name, tensor in [*parameters.items(), *buffers.items()]:
                if tensor is not None and not isinstance(tensor, TableParameter):
                    yield name, tensor
