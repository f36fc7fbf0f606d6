"""What the surface ops share with their references and kernels: result types, constants and maths."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.nn.functional import pad

from geomops._runtime.dtypes import at_least_float32

from .numerics import safe_inverse

# What the face_geometry op can compute. Its kernels take a position in this tuple.
QUANTITIES = ("half_cotangents", "normal", "area")


class Location(Protocol):
    """Points on a mesh, such as the result of `closest_points` or `sample_surface`."""

    @property
    def face(self) -> Tensor: ...

    @property
    def barycentric(self) -> Tensor: ...


class SurfaceSamples(NamedTuple):
    """Points on a mesh, from `sample_surface`.

    Attributes:
        points: (..., N, 3).
        face: (..., N) int64, the face that holds each point.
        barycentric: (..., N, 3), the weights of that face's corners.
    """

    points: Tensor
    face: Tensor
    barycentric: Tensor


class Welded(NamedTuple):
    """A mesh after `weld`.

    Attributes:
        vertices: (W, 3), the vertices that were kept.
        faces: (F, 3) int64 rows of those.
        index: (V,) int64, the new number of each old vertex.
    """

    vertices: Tensor
    faces: Tensor
    index: Tensor  # type: ignore[assignment]  # It hides tuple.index.


def inverse_areas(vertices: Tensor, areas_of: Callable[[Tensor], Tensor]) -> Tensor:
    """1 / areas_of(vertices), or zero, with derivatives that stay in range at any scale.

    A second derivative by a tiny area overflows long before that by the vertices does. So the areas are those
    of a copy that an exact power of two has scaled to a size of about a thousand.
    """
    vertices = at_least_float32(vertices)
    size = pad(vertices.detach().flatten(-2).nan_to_num(0, 0, 0).abs(), (0, 1), value=2.0**-40).amax(-1, True)
    factor = (10 - size.log2().round()).exp2()
    return safe_inverse(areas_of(vertices * factor.unsqueeze(-1))) * factor.square()
