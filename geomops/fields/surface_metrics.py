"""Scores of a reconstructed surface against a target."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.checks import all_finite, as_tensor, check_floating, check_shape
from geomops._runtime.indices import as_count
from geomops._runtime.op import KERNEL_DEVICES
from geomops.ops.cloud.nearest_points import nearest_points
from geomops.ops.surface.face_geometry import face_normals
from geomops.ops.surface.sample_surface import sample_surface
from geomops.prepared.base import builder
from geomops.prepared.padded_clouds import check_cloud
from geomops.prepared.point_tree import PointTree
from geomops.prepared.topology import Topology

from .mesh_sdf import MeshSDF

SAMPLES = 100_000


class SurfaceMetrics(NamedTuple):
    """The scores, as plain numbers. Distances are in the units of the inputs, and are not squared.

    Attributes:
        chamfer: the mean of accuracy and completeness.
        accuracy: the mean distance from the predicted surface to the target.
        completeness: the mean distance from the target to the predicted surface.
        hausdorff: the largest distance in either direction, over the samples and the vertices.
        precision: the fraction of the predicted surface within the threshold of the target.
        recall: the fraction of the target within the threshold of the predicted surface.
        f_score: the harmonic mean of those two, or 0 if both are.
        normal_consistency: the mean |cosine| between the normals of a point and its closest, over both
            directions. None unless both sides have normals.
        iou: the volume of the intersection over that of the union. None unless both are meshes with
            an inside, as `MeshSDF` defines it.
    """

    chamfer: float
    accuracy: float
    completeness: float
    hausdorff: float
    precision: float
    recall: float
    f_score: float
    normal_consistency: float | None
    iou: float | None


class Errors(NamedTuple):
    """The distances from the points of one surface to the other, their maximum, and the normals' mean |cosine|."""

    points: Tensor
    distance: Tensor
    largest: float
    cosine: float | None


class _Cloud:
    def __init__(self, points: Tensor, normals: Tensor | None) -> None:
        self.points, self.normals, self._tree = points, normals, PointTree(points)
        self.extra_points = points[:0]

    def closest(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """The distance of each point, and the normal where it is closest."""
        distance, index = nearest_points(points, self._tree)
        return distance[:, 0], None if self.normals is None else self.normals[index[:, 0]]


class _Mesh:
    def __init__(self, vertices: Tensor, faces: Tensor, samples: int, seed: int) -> None:
        # Samples are drawn on the CPU, so that every device scores the same ones.
        host, topology, device = vertices.cpu(), Topology(faces.cpu(), len(vertices)), vertices.device
        drawn = sample_surface(host, topology, samples, generator=torch.Generator().manual_seed(seed))
        self._face_normals = face_normals(host, topology).to(device)
        self.points, self.normals = drawn.points.to(device), self._face_normals[drawn.face.to(device)]
        # The farthest point of a mesh is often a vertex, which no sample hits.
        self.extra_points = host[topology.faces.unique()].to(device)
        self.sdf = MeshSDF(vertices, topology.faces)

    def closest(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        found = self.sdf.closest(points, signed=False)
        return found.distance, self._face_normals[found.face]

    def fraction_inside(self, other: "_Mesh", unit_points: Tensor) -> float | None:
        """The fraction of this mesh's volume that lies in the other, or None if it has no volume."""
        low, high = self.extra_points.aminmax(dim=0)
        if (low == high).any():
            return None
        points = low + (high - low) * unit_points
        inside = points[self.sdf(points) < 0]
        return float((other.sdf(inside) < 0).double().mean()) if len(inside) else None


def _as_doubles(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    tensor = as_tensor(value).detach()
    check_floating(name, tensor)
    device = device or tensor.device
    tensor = tensor.to(device if device.type in KERNEL_DEVICES else "cpu").double()
    if not all_finite(tensor):
        raise ValueError(f"{name} must be finite")
    return tensor


def _as_surface(name: str, given: Any, samples: int, seed: int) -> _Cloud | _Mesh:
    first, second = given, None
    if isinstance(given, tuple | list) and len(given) == 2 and as_tensor(given[0]).dim() >= 2:
        first, second = given
    if isinstance(first, PointTree):
        first = (
            first.points if first.lengths is None or first.lengths.dim() else first.points[: first.lengths]
        )
    points = _as_doubles(f"the points of {name}", first)
    check_cloud(name, points)
    check_shape(name, points, "N", points.shape[-1])
    if second is None:
        return _Cloud(points, None)
    second = second.faces if isinstance(second, Topology) else as_tensor(second)
    if second.is_floating_point():
        normals = _as_doubles(f"the normals of {name}", second, points.device)
        check_shape(f"the normals of {name}", normals, *points.shape)
        return _Cloud(points, (normals / normals.norm(dim=-1, keepdim=True)).nan_to_num(0))
    try:
        return _Mesh(points, second, samples, seed)
    except ValueError as error:
        raise ValueError(f"the mesh {name}: {error}") from error


def _errors(source: _Cloud | _Mesh, other: _Cloud | _Mesh) -> Errors:
    distance, normals = other.closest(source.points)
    largest = float(torch.cat([distance, other.closest(source.extra_points)[0]]).max())
    cosine = None
    if source.normals is not None and normals is not None:
        # A zero normal, such as that of a face without area, has no direction to compare.
        cosines = (source.normals * normals).sum(-1).abs()[source.normals.any(-1) & normals.any(-1)]
        cosine = float(cosines.mean().clamp_max(1)) if len(cosines) else None
    return Errors(points=source.points, distance=distance, largest=largest, cosine=cosine)


def _iou(a: _Cloud | _Mesh, b: _Cloud | _Mesh, samples: int, seed: int) -> float | None:
    """Each mesh is sampled in its own box, since one around both may hardly hit either."""
    if not (isinstance(a, _Mesh) and isinstance(b, _Mesh)):
        return None
    sobol = torch.quasirandom.SobolEngine(3, scramble=True, seed=seed)
    unit_points = sobol.draw(samples, dtype=torch.float64).to(a.points.device)
    of_a, of_b = a.fraction_inside(b, unit_points), b.fraction_inside(a, unit_points)
    if of_a is None or of_b is None:
        return None
    return of_a * of_b / (of_a + of_b - of_a * of_b) if of_a and of_b else 0.0


@builder
def measure_surfaces(
    predicted: Any, target: Any, threshold: float, samples: int, seed: int
) -> tuple[SurfaceMetrics, Errors, Errors]:
    """The scores, and the errors of the predicted surface and of the target."""
    if isinstance(threshold, Tensor) and threshold.numel() == 1:
        threshold = threshold.item()
    if not isinstance(threshold, Real) or not 0 <= threshold < math.inf:
        raise ValueError(f"threshold must be a finite distance of at least 0, got {threshold!r}")
    samples, seed = as_count("samples", samples, 1), as_count("seed", seed)
    ours, theirs = (
        _as_surface("predicted", predicted, samples, seed),
        _as_surface("target", target, samples, seed),
    )
    if ours.points.device != theirs.points.device:
        raise ValueError(f"predicted is on {ours.points.device}, but target is on {theirs.points.device}")
    if ours.points.shape[1] != theirs.points.shape[1]:
        raise ValueError(
            f"predicted has {ours.points.shape[1]} coordinates, but target has {theirs.points.shape[1]}"
        )

    there, back = _errors(ours, theirs), _errors(theirs, ours)
    accuracy, completeness = (float(side.distance.mean()) for side in (there, back))
    precision, recall = (float((side.distance <= threshold).double().mean()) for side in (there, back))
    metrics = SurfaceMetrics(
        chamfer=(accuracy + completeness) / 2,
        accuracy=accuracy,
        completeness=completeness,
        hausdorff=max(there.largest, back.largest),
        precision=precision,
        recall=recall,
        f_score=2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        normal_consistency=None
        if there.cosine is None or back.cosine is None
        else (there.cosine + back.cosine) / 2,
        iou=_iou(ours, theirs, samples, seed),
    )
    return metrics, there, back


def surface_metrics(
    predicted: Any, target: Any, *, threshold: float, samples: int = SAMPLES, seed: int = 0
) -> SurfaceMetrics:
    """The usual scores of a reconstruction, as `SurfaceMetrics` defines them. They have no gradient.

    A mesh is scored at points drawn evenly over its area, and distances to it are exact. A cloud is scored at
    all its points. The work is in float64, and the same inputs and seed give the same figures.

    Args:
        predicted, target: each a mesh `(vertices, faces)`, an (N, 3) cloud, or a cloud `(points, normals)`
            such as `load_points` gives.
        threshold: the distance that precision and recall allow, in the units of the inputs.
        samples: the points on each mesh, and in each mesh's box for the IoU.
        seed: chooses those points. Torch's own random state is neither used nor changed.

    Example:
        >>> vertices, faces = geomops.icosphere(3)
        >>> geomops.surface_metrics((1.1 * vertices, faces), (vertices, faces), threshold=0.2).f_score
        1.0
    """
    return measure_surfaces(predicted, target, threshold, samples, seed)[0]
