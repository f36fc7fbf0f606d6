"""Random points on a mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.surface import SurfaceSamples
from geomops.prepared.topology import Topology, as_topology, as_vertices
from geomops.reference.surface.sample_surface import choose, formula

from .face_geometry import face_areas


class _Arguments(NamedTuple):
    vertices: Tensor
    areas: Tensor
    quantiles: Tensor  # Uniform numbers that choose the faces. In float32 they would skip small ones.
    offsets: Tensor  # Two more per sample, for the place in its face.
    faces: Tensor
    face_starts: Tensor  # The first face of each packed mesh, and then the total.


def _quantile_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64  # MPS has no float64.


class _SampleSurface(Op[_Arguments]):
    name = "sample_surface"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="surface.sample_surface")
    intermediates = ("face", "barycentric")
    differentiable = ("vertices",)
    batched = ("vertices", "areas", "quantiles", "offsets")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype, batch = accumulation_dtype(a.vertices.dtype), a.vertices.shape[:-2]
        check_exact("vertices", a.vertices, dtype, ..., "V", 3)
        check_exact("faces", a.faces, torch.int32, "F", 3)
        check_exact("face_starts", a.face_starts, torch.int32, "meshes + 1")
        check_exact("areas", a.areas, dtype, *batch, a.faces.shape[0])
        check_exact("quantiles", a.quantiles, _quantile_dtype(a.vertices), *batch, "N")
        check_exact("offsets", a.offsets, dtype, *a.quantiles.shape, 2)
        if a.faces.shape[0] == 0 or a.vertices.shape[-2] == 0:
            raise ValueError("vertices must give every mesh a finite, positive area to sample")
        if a.face_starts.shape[0] < 2 or a.quantiles.shape[-1] % (a.face_starts.shape[0] - 1):
            raise ValueError(
                f"face_starts must split the {a.quantiles.shape[-1]} quantiles evenly among its meshes"
            )
        return (
            ((*a.quantiles.shape, 3), dtype),
            (a.quantiles.shape, torch.int64),
            ((*a.quantiles.shape, 3), dtype),
        )

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return contiguous(a.vertices, a.areas, a.quantiles, a.offsets, a.faces, a.face_starts)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, face, barycentric), (upstream,) = results, gradients
        found = self.new_gradient("vertices", a.vertices)
        given = contiguous(upstream, a.faces, a.face_starts, face, barycentric)
        native.run("surface.sample_surface", "sample_surface_backward", *given, found)
        return (found,)

    def reference_intermediates(self, a: _Arguments) -> Tensors:
        return choose(a.areas, a.quantiles, a.offsets, a.face_starts)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        face, barycentric = intermediates
        return (formula(a.vertices, a.faces, face, barycentric),)


sample_op = _SampleSurface()


def sample_surface(
    vertices: Tensor, topology: Topology | Tensor, count: int, *, generator: torch.Generator | None = None
) -> SurfaceSamples:
    """`count` points per mesh, uniform by area. They move with the vertices; the choice of faces is constant.

    A packed topology adds an axis of meshes: the points are (..., meshes, N, 3). A mesh without a finite,
    positive area raises on CPU. On a GPU its points are NaN, and other meshes are not affected.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices, built from faces, or bare (F, 3) faces.
        count: N, the number of points on each mesh.
        generator: the source of random numbers, on the device of the vertices. The default is torch's own.

    Example:
        >>> vertices, faces = geomops.icosphere(2)
        >>> geomops.sample_surface(vertices, geomops.Topology(faces), 1000).points.shape
        torch.Size([1000, 3])
    """
    topology = as_topology(topology, vertices)
    vertices, count = as_vertices("vertices", vertices, topology), as_count("count", count)
    meshes, batch, device = len(topology.sizes), vertices.shape[:-2], vertices.device
    areas = face_areas(vertices.detach(), topology)
    if generator is not None and generator.device.type != device.type:
        raise ValueError(f"generator is on {generator.device}, but vertices is on {device}")
    quantiles = torch.rand(
        (*batch, meshes * count), generator=generator, dtype=_quantile_dtype(vertices), device=device
    )
    offsets = torch.rand((*quantiles.shape, 2), generator=generator, dtype=vertices.dtype, device=device)
    parts = sample_op(vertices, areas, quantiles, offsets, topology.triangles, topology.face_starts)
    return SurfaceSamples(
        *(parts if meshes == 1 else (x.unflatten(len(batch), (meshes, count)) for x in parts))
    )
