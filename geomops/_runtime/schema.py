"""An op's arguments as the dispatcher sees them: their names, types and places."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

Tensors = Sequence[Any]  # Tensors, with None where one is absent or unwanted.
Spec = tuple[Sequence[int], torch.dtype]  # The shape and dtype of a result.

_INFINITY, _LARGEST = math.inf, sys.float_info.max
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    list[int]: "int[]",
    list[float]: "float[]",
}


def schema_types(arguments: type) -> dict[str, str]:
    """The dispatcher's type of each field of a NamedTuple."""
    return {name: _SCHEMA_TYPES[kind] for name, kind in get_type_hints(arguments).items()}


class Schema:
    def __init__(self, name: str, types: Mapping[str, str], result_count: int) -> None:
        self.name, self.types, self.fields = name, types, list(types)
        self.result_count = result_count
        self.tensors = [i for i, kind in enumerate(types.values()) if kind.startswith("Tensor")]
        self.floats = [i for i, kind in enumerate(types.values()) if kind == "float"]

    def __str__(self) -> str:
        parameters = ", ".join(f"{kind} {name}" for name, kind in self.types.items())
        return f"{self.name}({parameters}) -> ({', '.join(['Tensor'] * self.result_count)})"

    def to_dispatcher(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """An AOTInductor package cannot hold infinity, so the largest float stands for it in traced graphs."""
        return self._replaced(arguments, _INFINITY, _LARGEST)

    def from_dispatcher(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return self._replaced(arguments, _LARGEST, _INFINITY)

    def _replaced(self, arguments: Sequence[Any], old: float, new: float) -> tuple[Any, ...]:
        replaced = list(arguments)
        for i in self.floats:
            if replaced[i] == old:
                replaced[i] = new
        return tuple(replaced)

    def as_tuple(self, returned: Any) -> Tensors:
        """The dispatcher returns a single result bare."""
        return (returned,) if self.result_count == 1 else returned

    def as_returned(self, results: Tensors) -> Any:
        return results[0] if self.result_count == 1 else tuple(results)

    def requires_grad(self, arguments: Sequence[Any]) -> bool:
        return any(arguments[i] is not None and arguments[i].requires_grad for i in self.tensors)

    def check_one_device(self, arguments: Sequence[Any]) -> None:
        device = arguments[0].device
        for i in self.tensors:
            if arguments[i] is not None and arguments[i].device != device:
                raise ValueError(
                    f"{self.fields[i]} is on {arguments[i].device}, but {self.fields[0]} is on {device}. "
                    "Move one with .to(device); prepared objects such as a Topology have it too."
                )
