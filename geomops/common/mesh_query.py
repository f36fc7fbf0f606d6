"""What the mesh queries share with their references: result types and option checks."""

import math
from typing import NamedTuple

from torch import Tensor

from geomops._runtime.checks import check_option

SIGNS = ("none", "solid", "normal")  # As the ops take them.
MaxDistance = float | tuple[float, float] | None


class Closest(NamedTuple):
    distance: Tensor  # (..., P)
    face: Tensor  # (..., P) int64; -1 where max_distance clamps
    barycentric: Tensor  # (..., P, 3), the weights of that face's corners
    point: Tensor  # (..., P, 3)
    gradient: Tensor  # (..., P, 3), the unit gradient of the distance


def distance_limits(max_distance: MaxDistance, signed: bool) -> tuple[float, float]:
    """(inside, outside)."""
    if max_distance is None:
        return math.inf, math.inf
    is_pair = isinstance(max_distance, tuple | list)
    limits = list(max_distance) if isinstance(max_distance, tuple | list) else [max_distance] * 2
    if len(limits) != 2 or (is_pair and not signed):
        raise ValueError(
            f"max_distance must be a number, or (inside, outside) if signed; got {max_distance!r}"
        )
    inside, outside = (math.inf if limit is None else float(limit) for limit in limits)
    if not (inside >= 0 and outside >= 0):
        raise ValueError(f"max_distance must not be negative, got {max_distance!r}")
    return inside, outside


def query_options(signed: bool, sign: str, max_distance: MaxDistance) -> tuple[str, float, float]:
    """One of SIGNS, and the limits inside and outside."""
    check_option("sign", sign, SIGNS[1:])
    return sign if signed else "none", *distance_limits(max_distance, signed)


class RayHits(NamedTuple):
    """The first hit of each ray."""

    distance: Tensor  # (..., P), in units of the direction's length; inf on a miss
    face: Tensor  # (..., P) int64; -1 on a miss
    barycentric: Tensor  # (..., P, 3), the weights of that face's corners; zero on a miss
