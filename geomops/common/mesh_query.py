"""What the mesh queries share with their references: result types and option checks."""

import math
from typing import NamedTuple

from torch import Tensor

from geomops._runtime.checks import check_option

SIGNS = ("none", "solid", "normal")  # The kernels take a sign as its place in this list.
# The bits of a query's state, as in csrc/mesh_query/closest.h.
INTERIOR, NEGATIVE, ON_SURFACE, AGAINST_NORMAL, UNDEFINED = 7, 8, 16, 32, 64
MaxDistance = float | tuple[float, float] | None


class Closest(NamedTuple):
    """The nearest place on a mesh to each of (..., P) points.

    Attributes:
        distance: (..., P), negative inside.
        face: (..., P) int64, counted within its mesh. It is -1 where `max_distance` clamps the distance.
        barycentric: (..., P, 3), the weights of that face's corners.
        point: (..., P, 3), the closest point. A clamped query is its own.
        gradient: (..., P, 3), the unit gradient of the distance by the query.
    """

    distance: Tensor
    face: Tensor
    barycentric: Tensor
    point: Tensor
    gradient: Tensor


class RayHits(NamedTuple):
    """The first hit of each of (..., P) rays.

    Attributes:
        distance: (..., P), in units of the direction's length, and inf on a miss.
        face: (..., P) int64, counted within its mesh, and -1 on a miss.
        barycentric: (..., P, 3), the weights of that face's corners, and zero on a miss.
    """

    distance: Tensor
    face: Tensor
    barycentric: Tensor


def distance_limits(max_distance: MaxDistance, signed: bool) -> tuple[float, float]:
    """The largest distances that are reported inside and outside the mesh."""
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
