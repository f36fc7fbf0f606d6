"""Convolution over ordered vertex neighbourhoods."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.spiral import ACTIVATIONS, check_convolution
from geomops.prepared.spirals import Spirals
from geomops.reference.spiral.spiral_conv import formula


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    spirals: Tensor
    starts: Tensor  # This and the next two are the transpose of the spirals, as `Spirals` describes it.
    readers: Tensor
    owners: Tensor
    activation: int  # An index into ACTIVATIONS.
    depthwise: bool


class _SpiralConv(Op[_Arguments]):
    name = "spiral_conv"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="spiral.spiral_conv", widened=True, narrow="spiral_conv_of_pairs")
    backward_kernel = native.Kernel(f"{name}_backward", triton="spiral.spiral_conv", widened=True)
    differentiable = ("x", "weight", "bias")
    batched = ("x",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_floating("x", a.x)
        check_shape("x", a.x, ..., "V", "C")
        check_exact("spirals", a.spirals, torch.int32, "V_out", "S")
        check_exact("weight", a.weight, a.x.dtype, "C_out", "S" if a.depthwise else "S * C")
        (rows, slots), channels, out_channels = a.spirals.shape, a.x.shape[-1], a.weight.shape[0]
        expected = (channels, slots) if a.depthwise else (out_channels, slots * channels)
        if a.weight.shape != expected or a.weight.numel() == 0:
            raise ValueError(
                f"weight must have the non-empty shape {expected} for x of {channels} channels and spirals "
                f"of length {slots}, got {tuple(a.weight.shape)}"
            )
        check_exact("bias", a.bias, a.x.dtype, out_channels)
        check_exact("starts", a.starts, torch.int32, a.x.shape[-2] * slots + 1)
        check_exact("readers", a.readers, torch.int32, "entries")
        check_exact("owners", a.owners, torch.int32, a.readers.shape[0])
        check_option("activation", a.activation, range(len(ACTIVATIONS)))
        return (((*a.x.shape[:-2], rows, out_channels), a.x.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        tensors = contiguous(a.x, a.spirals, a.starts, a.readers, a.owners, a.weight, a.bias)
        return *tensors, a.activation, a.depthwise

    def backward_reads_outputs(self, a: _Arguments) -> bool:
        return ACTIVATIONS[a.activation] is not None

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (output,), (upstream,) = results, gradients
        found = self.new_gradients(a, needs)
        inputs = (
            *contiguous(a.x, a.spirals, a.starts, a.readers, a.owners, a.weight),
            a.activation,
            a.depthwise,
            *contiguous(output, upstream),
        )
        self.backward_kernel(inputs, found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.x, a.spirals, a.weight, a.bias, ACTIVATIONS[a.activation], a.depthwise),)


_spiral_conv = _SpiralConv()


def _convolve(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None, activation: str | None, depthwise: bool
) -> Tensor:
    check_convolution(x, spirals, weight, bias, activation)
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    (output,) = _spiral_conv(
        x,
        weight,
        bias,
        spirals.indices,
        spirals.starts,
        spirals.readers,
        spirals.owners,
        ACTIVATIONS.index(activation),
        depthwise,
    )
    return output


def spiral_conv(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """y[v, o] = activation(bias[o] + Σₛ Σ_c weight[o, s·C + c] · x[spirals[v, s], c]).

    Args:
        x: (..., V, C) features of the vertices.
        spirals: V_out rows of S vertex indices. An index of -1 reads zeros.
        weight: (C_out, S·C), as in a Linear layer over the concatenated spiral.
        bias: (C_out,) or None.
        activation: "relu", "elu", "leaky_relu" (slope 0.01) or None.

    Returns:
        (..., V_out, C_out). Under autocast it has the autocast dtype, as a Linear layer's output does.

    >>> spirals = geomops.Spirals([[0, 1], [1, 2], [2, -1]])
    >>> geomops.spiral_conv(torch.tensor([[1.0], [2.0], [3.0]]), spirals, torch.tensor([[10.0, 1.0]]))
    tensor([[12.], [23.], [30.]])
    """
    return _convolve(x, spirals, weight, bias, activation, depthwise=False)


def spiral_depthwise_conv(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """z[v, c] = activation(bias[c] + Σₛ weight[c, s] · x[spirals[v, s], c]).

    Args:
        x: (..., V, C) features of the vertices.
        spirals: V_out rows of S vertex indices. An index of -1 reads zeros.
        weight: (C, S), one filter per channel.
        bias: (C,) or None.
        activation: "relu", "elu", "leaky_relu" (slope 0.01) or None.

    Returns:
        (..., V_out, C). Under autocast it has the autocast dtype.

    >>> x, weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    >>> geomops.spiral_depthwise_conv(x, geomops.Spirals([[0, 1]]), weight)
    tensor([[ 4., -2.]])
    """
    return _convolve(x, spirals, weight, bias, activation, depthwise=True)
