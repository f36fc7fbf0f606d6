"""What the spiral ops, layers and references share: the activations and the check of their arguments."""

from torch import Tensor

from geomops._runtime.checks import check_floating, check_option, check_type
from geomops.prepared.spirals import Spirals

# Kernels take an index into this, so `Activation` in csrc/spiral/activation.h has the same order.
ACTIVATIONS = (None, "relu", "elu", "leaky_relu")


def check_convolution(
    x: Tensor, spirals: Spirals, weight: Tensor, bias: Tensor | None, activation: str | None
) -> None:
    check_type("spirals", spirals, Spirals)
    check_option("activation", activation, ACTIVATIONS)
    check_floating("x", x)
    check_floating("weight", weight)
    if bias is not None:
        check_floating("bias", bias)
    if x.dim() < 2 or x.shape[-2] != spirals.num_vertices:
        raise ValueError(
            f"x must have shape (..., {spirals.num_vertices}, C) for these spirals, got {tuple(x.shape)}"
        )
