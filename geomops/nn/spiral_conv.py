"""Spiral convolution layers."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import check_option
from geomops._runtime.indices import as_count
from geomops.common.spiral import ACTIVATIONS
from geomops.ops.spiral.spiral_conv import spiral_conv, spiral_depthwise_conv
from geomops.prepared.spirals import Spirals

from .base import PreparedModule


def reset_linear(layer: torch.nn.Linear) -> None:
    torch.nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)


class SpiralLinear(torch.nn.Linear):
    """The Linear layer of a SpiralConv. It is called, so that hooks such as spectral_norm's run."""

    def forward(self, x: Tensor, spirals: Spirals | None = None, activation: str | None = None) -> Tensor:
        if spirals is None:
            return super().forward(x)
        return spiral_conv(x, spirals, self.weight, self.bias, activation=activation)


class _SpiralLayer(PreparedModule):
    def __init__(self, in_channels: int, out_channels: int, spirals: Any, activation: str | None) -> None:
        super().__init__()
        check_option("activation", activation, ACTIVATIONS)
        self.in_channels, self.out_channels = (
            as_count("in_channels", in_channels, 1),
            as_count("out_channels", out_channels, 1),
        )
        self.spirals = spirals if isinstance(spirals, Spirals) else Spirals(spirals)
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{self.spirals}, activation={self.activation!r}"


class SpiralConv(_SpiralLayer):
    """`geomops.spiral_conv` with SpiralNet++'s parameters (`layer.weight`, `layer.bias`) and initialisation.

    Args:
        in_channels: C, for inputs of shape (..., V, C).
        out_channels: C_out, for outputs of shape (..., V_out, C_out).
        spirals: a Spirals, or (V_out, S) indices.
        activation: "relu", "elu", "leaky_relu" (slope 0.01) or None.
        bias: whether the layer learns one.

    >>> spirals = geomops.spiral_indices(*geomops.icosphere(1), 9, order="nearest")
    >>> geomops.nn.SpiralConv(3, 16, spirals, activation="elu")(torch.randn(8, 42, 3)).shape
    torch.Size([8, 42, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        spirals: Any,
        *,
        activation: str | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, spirals, activation)
        self.layer = SpiralLinear(in_channels * self.spirals.length, out_channels, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws Xavier-uniform weights, and zeroes the bias."""
        reset_linear(self.layer)

    def forward(self, x: Tensor, spirals: Spirals | None = None) -> Tensor:
        """(..., V, C) to (..., V_out, C_out). Other `spirals` of the same length serve another mesh."""
        spirals = self.spirals if spirals is None else spirals
        # A pickle of version 0.1 holds a plain Linear, and a user may put one there.
        if type(self.layer) is torch.nn.Linear:
            self.layer.__class__ = SpiralLinear
        return self.layer(x, spirals, self.activation)


class SeparableSpiralConv(_SpiralLayer):
    """A depthwise spiral convolution (`depthwise`, of shape (C, S)), then a Linear layer (`pointwise`).

    y = activation(pointwise(spiral_depthwise_conv(x, spirals, depthwise))), with C·(S + C_out) weights.

    Args:
        in_channels: C, for inputs of shape (..., V, C).
        out_channels: C_out, for outputs of shape (..., V_out, C_out).
        spirals: a Spirals, or (V_out, S) indices.
        activation: "relu", "elu", "leaky_relu" (slope 0.01) or None.
        bias: whether `pointwise` learns one.

    >>> spirals = geomops.spiral_indices(*geomops.icosphere(1), 9, order="nearest")
    >>> geomops.nn.SeparableSpiralConv(32, 16, spirals)(torch.randn(8, 42, 32)).shape
    torch.Size([8, 42, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        spirals: Any,
        *,
        activation: str | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, spirals, activation)
        self.depthwise = torch.nn.Parameter(torch.empty(in_channels, self.spirals.length))
        self.pointwise = torch.nn.Linear(in_channels, out_channels, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws depthwise weights that keep the input's variance, and Xavier-uniform pointwise ones."""
        bound = (3 / self.spirals.length) ** 0.5
        torch.nn.init.uniform_(self.depthwise, -bound, bound)
        reset_linear(self.pointwise)

    def forward(self, x: Tensor, spirals: Spirals | None = None) -> Tensor:
        """(..., V, C) to (..., V_out, C_out). Other `spirals` of the same length serve another mesh."""
        spirals = self.spirals if spirals is None else spirals
        y = self.pointwise(spiral_depthwise_conv(x, spirals, self.depthwise))
        return y if self.activation is None else getattr(torch.nn.functional, self.activation)(y)
