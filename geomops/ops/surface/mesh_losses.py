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
from geomops.common.numerics import batch_mean
from geomops.ops.sparse.sparse_product import PRODUCT, check_pattern, product_inputs
from geomops.prepared.differences import Differences
from geomops.prepared.topology import Topology, as_topology, as_vertices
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
    row_weights: Tensor | None  # Each row's weight in the sum; equal by default.
    zero_costs: Tensor | None  # What each vector of x adds if it is zero.
    target: float
    constant: float


class _DifferenceLoss(Op[_Arguments]):
    """Σ row_weight · (|a signed sum of the vectors x| - target)², over the rows of a sparse matrix."""

    name = "difference_loss"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="sparse.sparse_product")
    intermediates = ("sum_gradients", "target_gradients")  # The derivatives of the loss by each.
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
        check_exact("row_weights", a.row_weights, dtype, rows)
        check_exact("zero_costs", a.zero_costs, dtype, a.x.shape[-2])
        return (batch, dtype), ((*batch, rows, 3), dtype), ((*batch, 0 if a.targets is None else rows), dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        tensors = contiguous(a.x, a.starts, a.columns, a.signs, a.row_weights, a.zero_costs)
        return *tensors, contiguous_rows(a.targets), a.target, a.constant

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, by_sums, by_targets), (upstream,), (needs_x, needs_targets) = (
            results,
            contiguous(*gradients),
            needs,
        )
        by_x = self.new_gradient("x", a.x) if needs_x else None
        if needs_x:
            transposed = a.transposed_starts, a.transposed_columns, None, a.transposed_signs
            PRODUCT(product_inputs(by_sums, *transposed, item_scale=upstream), (by_x,))
        return by_x, by_targets.contiguous() * upstream.unsqueeze(-1) if needs_targets else None

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        target = a.target if a.targets is None else a.targets
        return (formula(a.x, a.starts, a.columns, a.signs, a.row_weights, a.zero_costs, target) + a.constant,)


_difference_loss = _DifferenceLoss()


def _loss(x: Tensor, differences: Differences, targets: Tensor | None, target: float) -> Tensor:
    losses, _, _ = _difference_loss(x, targets, *differences.arguments(x), target, differences.constant)
    return batch_mean(losses)


def edge_length_loss(
    vertices: Tensor, topology: Topology | Tensor, *, target_length: float | Tensor = 0.0
) -> Tensor:
    """The mean of (|vᵢ - vⱼ| - target_length)² over edges, then over meshes.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices and E edges, or bare (F, 3) faces.
        target_length: a number, or a tensor that broadcasts to (..., E) in the order of `topology.edges`.

    Returns:
        A scalar, in at least float32.

    Example:
        >>> triangle = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, 4, 0]])
        >>> geomops.edge_length_loss(triangle, geomops.Topology([[0, 1, 2]]), target_length=4)
        tensor(0.6667)
    """
    topology = as_topology(topology, vertices)
    vertices = as_vertices("vertices", vertices, topology)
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


def normal_consistency_loss(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """The mean of 1 - cos(angle between normals) over the pairs of faces that share an edge, then over meshes.

    It does not depend on how the faces are wound. A degenerate face is at a right angle to its neighbours.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices, built from faces, or bare (F, 3) faces.

    Returns:
        A scalar, in at least float32.

    Example:
        >>> corner = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
        >>> geomops.normal_consistency_loss(corner, geomops.Topology([[0, 1, 2], [1, 0, 3]]))
        tensor(1.)
    """
    topology = as_topology(topology, vertices)
    normals = face_quantity(vertices, topology, "normal", "normal_consistency_loss")
    return _loss(normals, topology.hinges, None, 0.0)
