"""Regularisers of edge lengths and of angles between faces."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches, expand_to
from geomops._runtime.checks import check_exact, check_tensor
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.layout import contiguous, contiguous_rows, scalar_to
from geomops._runtime.op import Op, Spec, Tensors
from geomops.ops.sparse.laplacian_loss import batch_mean, widened
from geomops.ops.sparse.sparse_product import PLAIN, check_pattern, run_product
from geomops.prepared.differences import Differences
from geomops.prepared.topology import Topology
from geomops.reference.surface.mesh_losses import formula

from .face_geometry import face_quantity


class _Arguments(NamedTuple):
    x: Tensor
    targets: Tensor | None  # Each row's own target, in place of `target`.
    starts: Tensor
    columns: Tensor
    signs: Tensor
    transposed_starts: Tensor
    transposed_columns: Tensor
    transposed_signs: Tensor
    shares: Tensor | None  # Each row's weight in the sum; equal by default.
    zero_costs: Tensor | None  # What each vector of x adds if it is zero.
    target: float
    constant: float


class _DifferenceLoss(Op[_Arguments]):
    """Σ share · (|a signed sum of the vectors x| - target)², over the rows of a sparse matrix."""

    name = "difference_loss"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="sparse.sparse_product")
    intermediates = ("directions", "slopes")
    differentiable = batched = ("x", "targets")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.x.dtype)
        check_exact("x", a.x, dtype, ..., "V", 3)
        check_pattern("", a.starts, a.columns, "rows + 1")
        check_pattern("transposed_", a.transposed_starts, a.transposed_columns, a.x.shape[-2])
        check_exact("signs", a.signs, dtype, a.columns.shape[0])
        check_exact("transposed_signs", a.transposed_signs, dtype, a.transposed_columns.shape[0])
        batch, rows = a.x.shape[:-2], a.starts.shape[0] - 1
        check_exact("targets", a.targets, dtype, *batch, rows)
        check_exact("shares", a.shares, dtype, rows)
        check_exact("zero_costs", a.zero_costs, dtype, a.x.shape[-2])
        return (batch, dtype), ((*batch, rows, 3), dtype), ((*batch, 0 if a.targets is None else rows), dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        tensors = contiguous(a.x, a.starts, a.columns, a.signs, a.shares, a.zero_costs)
        return *tensors, contiguous_rows(a.targets), a.target, a.constant

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_x, gains = self.new_gradient("x", a.x) if needs[0] else None, gradients[0].contiguous()
        if by_x is not None:
            transposed = a.transposed_starts, a.transposed_columns, a.transposed_signs
            run_product(results[1], *transposed, None, gains, PLAIN, by_x)
        return by_x, results[2].contiguous() * gains.unsqueeze(-1) if needs[1] else None

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        target = a.target if a.targets is None else a.targets
        return (formula(a.x, a.starts, a.columns, a.signs, a.shares, a.zero_costs, target) + a.constant,)


_difference_loss = _DifferenceLoss()


def _loss(x: Tensor, differences: Differences, targets: Tensor | None, target: float) -> Tensor:
    return batch_mean(
        _difference_loss(x, targets, *differences.arguments(x), target, differences.constant)[0]
    )


def edge_length_loss(vertices: Tensor, topology: Topology, *, target_length: float | Tensor = 0.0) -> Tensor:
    """The mean of (|vᵢ - vⱼ| - target_length)² over edges, then over meshes.

    A tensor of lengths broadcasts to (..., E), in the order of `topology.edges`.
    """
    vertices = widened("vertices", vertices, topology)
    if not isinstance(target_length, Tensor):
        return _loss(vertices, topology.edge_vectors, None, float(target_length))
    check_tensor("target_length", target_length)
    batch = broadcast_batches(vertices=vertices.shape[:-2], target_length=target_length.shape[:-1])
    if target_length.dim() == 0 and target_length.is_cpu:
        target_length = scalar_to(target_length, vertices.device)
    targets = as_dtype(target_length, vertices.dtype)
    targets = expand_to("target_length", targets, (*batch, topology.edges.shape[0]))
    return _loss(
        expand_to("vertices", vertices, (*batch, *vertices.shape[-2:])), topology.edge_vectors, targets, 0.0
    )


def normal_consistency_loss(vertices: Tensor, topology: Topology) -> Tensor:
    """The mean of 1 - cos(angle between normals) over the pairs of faces that share an edge, then over meshes.

    It does not depend on how the faces are wound.
    """
    normals = face_quantity(vertices, topology, "normal", "normal_consistency_loss")
    return _loss(normals, topology.hinges, None, 0.0)
