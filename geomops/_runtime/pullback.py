"""Derivatives of a plain PyTorch formula, inside or outside torch.func."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_private as private


def pullback(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], cotangents: Sequence[Any]
) -> Sequence[Any]:
    """The vector-Jacobian product, itself differentiable. A cotangent of None counts as zero."""
    given = tuple(cotangent for cotangent in cotangents if cotangent is not None)

    def used(*values: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            y for y, cotangent in zip(function(*values), cotangents, strict=True) if cotangent is not None
        )

    if private.transforms_active():
        return torch.func.vjp(used, *inputs)[1](given)
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even where one input was computed from another.
        inputs = [x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in inputs]
        pairs = [(y, cotangent) for y, cotangent in zip(used(*inputs), given, strict=True) if y.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in inputs]
        outputs, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, inputs, weights, create_graph=differentiable, materialize_grads=True
        )
