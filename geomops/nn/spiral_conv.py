"""Spiral convolution layers."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import check_option
from geomops._runtime.indices import as_count
from geomops.ops.spiral.spiral_conv import spiral_conv, spiral_depthwise_conv
from geomops.prepared.spirals import Spirals
from geomops.reference.spiral.spiral_conv import ACTIVATIONS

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

    `spirals` is a Spirals or a (V, S) index tensor. A call may give other Spirals, for another mesh.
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
        reset_linear(self.layer)

    def forward(self, x: Tensor, spirals: Spirals | None = None) -> Tensor:
        spirals = self.spirals if spirals is None else spirals
        if type(self.layer) is torch.nn.Linear:  # From a pickle of version 0.1, or put there by the user.
            self.layer.__class__ = SpiralLinear
        return self.layer(x, spirals, self.activation)


class SeparableSpiralConv(_SpiralLayer):
    """A depthwise spiral convolution (`depthwise`, of shape (C, S)), then a Linear layer (`pointwise`)."""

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
        bound = (3 / self.spirals.length) ** 0.5  # Keeps the variance of the input.
        torch.nn.init.uniform_(self.depthwise, -bound, bound)
        reset_linear(self.pointwise)

    def forward(self, x: Tensor, spirals: Spirals | None = None) -> Tensor:
        y = self.pointwise(
            spiral_depthwise_conv(x, self.spirals if spirals is None else spirals, self.depthwise)
        )
        return y if self.activation is None else getattr(torch.nn.functional, self.activation)(y)
