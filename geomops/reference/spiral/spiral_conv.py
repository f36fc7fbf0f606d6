"""The specification of spiral convolution."""

import torch
from torch import Tensor
from torch.nn import functional

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.row_sums import take_rows
from geomops.common.spiral import check_convolution
from geomops.prepared.spirals import Spirals


def formula(
    x: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, depthwise: bool
) -> Tensor:
    dtype = accumulation_dtype(x.dtype)
    gathered = take_rows(functional.pad(x.to(dtype), (0, 0, 1, 0)), indices + 1)  # (..., V_out, S, C)
    if depthwise:
        result = (gathered * weight.to(dtype).T).sum(-2)
    else:
        result = torch.matmul(gathered.flatten(-2), weight.to(dtype).T)
    if bias is not None:
        result = result + bias
    return (result if activation is None else getattr(functional, activation)(result)).to(x.dtype)


def spiral_conv(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`geomops.spiral_conv` in plain PyTorch."""
    check_convolution(x, spirals, weight, bias, activation)
    return formula(x, spirals.indices, weight, bias, activation, depthwise=False)


def spiral_depthwise_conv(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`geomops.spiral_depthwise_conv` in plain PyTorch."""
    check_convolution(x, spirals, weight, bias, activation)
    return formula(x, spirals.indices, weight, bias, activation, depthwise=True)
