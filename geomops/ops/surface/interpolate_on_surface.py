"""Values at the vertices, carried to points on the faces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import as_tensor, check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, as_dtype, at_least_float32
from geomops._runtime.indices import check_integer
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.surface import Location
from geomops.prepared.topology import Topology
from geomops.reference.surface.interpolate_on_surface import formula


class _Arguments(NamedTuple):
    values: Tensor
    faces: Tensor
    face: Tensor  # The values broadcast to its batch shape.
    barycentric: Tensor


class _InterpolateOnSurface(Op[_Arguments]):
    name = "interpolate_on_surface"
    Arguments = _Arguments
    kernel = native.Kernel("interpolate_on_surface")
    differentiable = ("values", "barycentric")
    batched = ("values", "face", "barycentric")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.values.dtype)
        check_exact("values", a.values, dtype, ..., "V", "C")
        check_exact("faces", a.faces, torch.int64, "F", 3)
        check_exact("face", a.face, torch.int64, ..., "P")
        check_exact("barycentric", a.barycentric, dtype, *a.face.shape, 3)
        batch = tuple(a.face.shape[:-1])
        if broadcast_batches(values=a.values.shape[:-2], face=batch) != batch:
            raise ValueError(f"values must broadcast to the batch shape {batch}, got {tuple(a.values.shape)}")
        if a.faces.shape[0] == 0 or a.values.shape[-2] == 0:
            raise ValueError(
                f"faces and values must not be empty, got {tuple(a.faces.shape)} and {tuple(a.values.shape)}"
            )
        return (((*a.face.shape, a.values.shape[-1]), dtype),)

    def kernel_inputs(self, a: _Arguments) -> Sequence[Any]:
        return contiguous(a.values, a.faces, a.face, a.barycentric)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (upstream,), (by_values, by_weights) = contiguous(*gradients), self.new_gradients(a, needs)
        inputs = *self.kernel_inputs(a), upstream
        if by_values is None or not (a.values.is_cuda and torch.are_deterministic_algorithms_enabled()):
            native.run_native("interpolate_on_surface_backward", *inputs, by_values, by_weights, None)
            return by_values, by_weights
        # Atomic additions have no fixed order, so torch adds the terms. Those of misses go to a spare row.
        rows = a.face.new_empty(a.barycentric.numel())
        native.run_native("interpolate_on_surface_backward", *inputs, None, by_weights, rows)
        terms = (a.barycentric[..., None] * upstream[..., None, :]).flatten(0, -2)
        sums = a.values.new_zeros((a.values.shape[:-1].numel() + 1, a.values.shape[-1]))
        return by_values.copy_(sums.index_add_(0, rows, terms)[:-1].view(a.values.shape)), by_weights

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.values, a.faces, a.face, a.barycentric),)


_op = _InterpolateOnSurface()


def interpolate_on_surface(values: Tensor, faces: Any, location: Location) -> Tensor:
    """Σᵢ barycentricᵢ · values[faces[face, i]] at each location, and zero where its face is -1.

    It is differentiable in the values and in the weights.

    Args:
        values: (..., V, C), such as colours, normals or skinning weights.
        faces: (F, 3), or a `Topology`.
        location: anything with `.face` (..., P) and `.barycentric` (..., P, 3). The batch shapes broadcast.

    Returns:
        (..., P, C) in the dtype of the values.

    Example:
        >>> vertices, faces = geomops.icosphere(2)
        >>> found = geomops.closest_points(torch.randn(100, 3), vertices, faces)
        >>> geomops.interpolate_on_surface(torch.rand(len(vertices), 4), faces, found).shape
        torch.Size([100, 4])
    """
    if not (hasattr(location, "face") and hasattr(location, "barycentric")):
        raise TypeError(f"location must have .face and .barycentric, got {type(location).__name__}")
    faces = faces.faces if isinstance(faces, Topology) else as_tensor(faces)
    face, weights = location.face, location.barycentric
    check_floating("values", values)
    check_integer("faces", faces)
    check_integer("location.face", face)
    check_floating("location.barycentric", weights)
    wide = at_least_float32(values)
    if faces.device != values.device:
        faces = faces.to(values.device, non_blocking=values.is_cuda)
    if values.dim() != 2 or face.dim() != 1:
        check_shape("values", values, ..., "V", "C")
        check_shape("location.face", face, ..., "P")
        check_shape("location.barycentric", weights, *face.shape, 3)
        batch = broadcast_batches(values=values.shape[:-2], location=face.shape[:-1])
        face, weights = face.expand(*batch, -1), weights.expand(*batch, -1, -1)
        # vmap puts its axis in front of both, which lines up only if they have equally many.
        wide = wide[(None,) * (weights.dim() - wide.dim())]
    indices = as_dtype(faces, torch.int64), as_dtype(face, torch.int64)
    (blended,) = _op(wide, *indices, as_dtype(weights, wide.dtype))
    return as_dtype(blended, values.dtype)
