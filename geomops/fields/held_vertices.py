"""The vertices that a MeshSDF answers for, which may be parameters or buffers of a module."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class HeldVertices:
    """Tensors as they were given or, while `follows` is set, whichever have their `names` in a module."""

    def __init__(self, parts: list[Tensor], names: Sequence[str | None], follows: bool) -> None:
        self._given, self.names, self.follows = parts, list(names), follows
        self._module: Callable[[], torch.nn.Module | None] | None = None

    @property
    def parts(self) -> list[Tensor]:
        """The vertices of each mesh, or one tensor for all."""
        return self._named_parts() if self.follows else self._given

    def replace(self, parts: list[Tensor]) -> None:
        """Tensors other than the module's own end the following."""
        self._given = parts
        self.follows = len(parts) == len(self.names) and all(
            new is held for new, held in zip(parts, self._named_parts(), strict=True)
        )

    def link(self, module: torch.nn.Module, keeps_names: bool) -> bool:
        """Follows the parts that are parameters or buffers of the module. False if another module has them."""
        owner = self._owner()
        if owner is not None and owner is not module:
            return False
        if keeps_names and any(self.names):
            self._module = weakref.ref(module)
        self._given = self.parts
        by_identity = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        known = self.names if self.follows and self._module is not None else []
        names = [
            name or by_identity.get(id(part))
            for part, name in itertools.zip_longest(self._given, known[: len(self._given)])
        ]
        if any(names):
            self._module, self.names, self.follows = weakref.ref(module), names, True
        elif self._module is None:
            self.names, self.follows = [], False
        return True

    def _owner(self) -> torch.nn.Module | None:
        return None if self._module is None else self._module()

    def _named_parts(self) -> list[Tensor]:
        owner = self._owner()
        if owner is None or len(self.names) != len(self._given):
            return self._given
        named = zip(self.names, self._given, strict=True)
        return [given if name is None else _attribute(owner, name, given) for name, given in named]


def _attribute(module: Any, dotted_name: str, last_known: Tensor) -> Tensor:
    """A module may lack the tensor for a moment, while a parametrisation takes its place."""
    for name in dotted_name.split("."):
        module = getattr(module, name, None)
    return last_known if module is None else module
