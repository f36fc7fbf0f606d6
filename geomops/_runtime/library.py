"""Registers ops with torch's dispatcher, as `torch.ops.geomops.<name>`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from . import native
from . import torch_private as private
from .vmap import vmap_rule

if TYPE_CHECKING:
    from .op import Op

_LIBRARY = torch.library.Library("geomops", "DEF")


def refuse_export(name: str) -> NoReturn:
    raise NotImplementedError(f"geomops::{name} has no form in standard operators")


def register(op: "Op[Any]") -> Any:
    """Returns the op's overload."""
    schema = op.schema

    def kernel(*arguments: Any) -> Any:
        return schema.as_returned(op.run_unrecorded(op.Arguments(*schema.from_dispatcher(arguments))))

    def fake(*arguments: Any) -> Any:
        return schema.as_returned(op.empty_results(op.Arguments(*schema.from_dispatcher(arguments))))

    def autograd(keys: Any, *given: Any) -> Any:
        arguments = schema.from_dispatcher(given)
        # Compiled code arrives here, and needs none of the dispatcher's lower layers.
        if private.is_plain_eager() and native.signature(arguments):
            return schema.as_returned(op(*arguments))
        if private.is_exporting_to_onnx():  # A program that was exported earlier holds the op itself.
            return op.decompose(*given)
        return schema.as_returned(op.recorder.dispatch(keys, arguments))

    tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if op.synchronises else [])]
    _LIBRARY.define(str(schema), tags=tags)
    overload = getattr(torch.ops.geomops, op.name).default
    _LIBRARY.impl(op.name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(op.name, fake, "Meta")
    _LIBRARY.impl(op.name, autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap(overload, functools.partial(vmap_rule, op), lib=_LIBRARY)
    return overload


def define_unbatched(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an op without derivatives, whose results' size depends on the data."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")

    def fake_unless_onnx(*arguments: Any) -> Any:
        if private.is_exporting_to_onnx():
            refuse_export(name)
        return fake(*arguments)

    torch.library.register_fake(f"geomops::{name}", fake_unless_onnx, lib=_LIBRARY)
    return getattr(torch.ops.geomops, name).default
