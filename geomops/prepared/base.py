"""What prepared objects share: they are immutable, move between devices, and pickle."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from geomops._runtime.torch_private import AttributeKey, register_pytree_node

P = TypeVar("P", bound="Prepared")
PICKLE_VERSION = 1


def check_version(what: str, version: object, newest: int) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(f"this {what} has format version {version!r}, but this geomops reads up to {newest}")


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Undoes torch.set_default_device. The mode slows every call, so it is entered only then."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def builder(build: Callable[..., Any]) -> Callable[..., Any]:
    """Runs outside inference mode, whose tensors a later backward could not keep, and outside torch.compile."""

    @functools.wraps(build)
    def run(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(build)(*arguments, **options)
        tracking = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracking), _on_cpu():
            return build(*arguments, **options)

    return run


class Prepared:
    """A pickle holds only `_sources()`, from which `_rebuild` starts again, so internal layouts may change.

    Sources must be tensors that the object keeps: a spawned worker cannot receive a temporary one.
    """

    def __init_subclass__(cls) -> None:
        register_pytree_node(
            cls,
            Prepared._flatten,
            cls._unflatten,
            serialized_type_name=f"geomops.{cls.__name__}",
            flatten_with_keys_fn=Prepared._flatten_with_keys,
        )

    def _sources(self) -> dict[str, Any]:
        return dict(self.__dict__)

    def _rebuild(self, *arguments: Any, **sources: Any) -> None:
        self._set(**sources)

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def _settle_on(self, device: torch.device) -> None:
        """Moves what was just built on the CPU."""
        if device.type != "cpu":
            self._set(**self.to(device).__dict__)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; build a new one")

    def __getstate__(self) -> dict[str, Any]:
        sources = {name: x.detach() if isinstance(x, Tensor) else x for name, x in self._sources().items()}
        return {"version": PICKLE_VERSION, **sources}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sources = dict(state)
        check_version(type(self).__name__, sources.pop("version"), PICKLE_VERSION)
        self._rebuild(**sources)

    @property
    def device(self) -> torch.device:
        return next(x.device for x in self.__dict__.values() if isinstance(x, Tensor | Prepared))

    @builder
    def to(self: P, device: torch.device | str | int) -> P:
        """The same object on another device."""
        target = torch.device(device)

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == torch.float64 and target.type == "mps":
                value = value.float()  # MPS has no float64.
            return value.to(target) if isinstance(value, Tensor | Prepared) else value

        copy = object.__new__(type(self))
        copy._set(**{name: moved(value) for name, value in self.__dict__.items()})
        return copy

    def _flatten(self) -> tuple[list[Any], list[Any]]:
        names = [name for name, value in self.__dict__.items() if isinstance(value, Tensor | Prepared)]
        constants = [[name, value] for name, value in self.__dict__.items() if name not in names]
        return [self.__dict__[name] for name in names], [names, constants]

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], list[Any]]:
        children, context = self._flatten()
        return list(zip(map(AttributeKey, context[0]), children, strict=True)), context

    @classmethod
    def _unflatten(cls: type[P], children: Iterable[Any], context: list[Any]) -> P:
        result = object.__new__(cls)
        result._set(**dict(zip(context[0], children, strict=True)), **dict(context[1]))
        return result


class Constants(Prepared):
    """Numbers kept in both precisions, so that no call has to convert them."""

    single: Tensor
    double: Tensor

    def __init__(self, values: Tensor) -> None:
        """Nothing else may hold `values`."""
        self._set(single=values.float(), double=values.double())

    def like(self, tensor: Tensor) -> Tensor:
        return self.double if tensor.dtype == torch.float64 else self.single
