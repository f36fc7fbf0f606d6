"""The options and the cubic filter of grid_sdf and sample_features."""

from torch import Tensor

from geomops._runtime.checks import check_option


def is_cubic(mode: str) -> bool:
    check_option("mode", mode, ("linear", "cubic"))
    return mode == "cubic"


def pads_with_zeros(outside: str) -> bool:
    check_option("outside", outside, ("border", "zeros"))
    return outside == "zeros"


def cubic_weights(t: Tensor, a: float) -> tuple[Tensor, ...]:
    """The filter of Keys at the nodes -1, 0, 1 and 2, for t from 0 to 1. With a = -0.5 it is Catmull-Rom."""
    s = 1 - t
    return a * s * s * t, 1 + t * t * ((a + 2) * t - a - 3), 1 + s * s * ((a + 2) * s - a - 3), a * t * t * s
