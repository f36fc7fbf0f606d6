"""What the Laplacians share with their references: option checks and constants."""

import math
from typing import Any

from torch import Tensor

from geomops._runtime.checks import check_option

# Of the iteration for the nearest rotation. Until the singular values are alike, a step multiplies the two
# smaller ones by 2.7 against the largest, so this many suit a ratio of 10⁻⁹.
ROTATION_STEPS = 24


def needs_vertices(weights: str, normalize: str | None) -> bool:
    """Whether this kind of Laplacian depends on the shape of the mesh. Unknown options raise."""
    if weights == "uniform" and normalize in ("degree", None):
        return False
    check_option("weights", weights, ("uniform", "cotangent"))
    check_option("normalize", normalize, ("degree", "area", None))
    return True


def required_vertices(vertices: Tensor | None, weights: str, normalize: str | None) -> Tensor:
    if vertices is None:
        option = "weights='cotangent'" if weights == "cotangent" else f"normalize={normalize!r}"
        raise ValueError(f"{option} needs vertices")
    return vertices


def as_strength(strength: Any) -> float:
    if isinstance(strength, Tensor) and strength.requires_grad:
        raise ValueError("strength requires a gradient, but a solver's matrix is constant; detach it")
    if not hasattr(strength, "__float__"):
        raise TypeError(f"strength must be a number, got {type(strength).__name__}")
    if not 0 <= float(strength) < math.inf:
        raise ValueError(f"strength must be finite and not negative, got {strength}")
    return float(strength)
