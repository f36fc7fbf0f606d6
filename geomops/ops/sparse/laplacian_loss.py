"""The Laplacian smoothing and detail-preserving loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology, check_on_topology
from geomops.reference.sparse.laplacian import formula, residual_sizes

from .laplacian import Factors, apply_factors, check_matrix, factor_gradients, fit_factors, make_factors
from .sparse_product import TRANSPOSED, run_product


class _Arguments(NamedTuple):
    vertices: Tensor
    offset: Tensor | None  # What L·vertices is compared with.
    starts: Tensor
    columns: Tensor
    weights: Tensor | None
    scale: Tensor | None
    shares: Tensor | None  # Each vertex's weight in the sum; 1/V by default.
    squared: bool


class _LaplacianLoss(Op[_Arguments]):
    name = "laplacian_loss"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="sparse.sparse_product")
    intermediates = ("directions",)
    differentiable = batched = ("vertices", "offset", "weights", "scale")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        shape, dtype = a.vertices.shape, accumulation_dtype(a.vertices.dtype)
        check_exact("vertices", a.vertices, dtype, ..., "V", 3)
        check_matrix(a.vertices, a)
        check_exact("offset", a.offset, dtype, *shape)
        check_exact("shares", a.shares, dtype, shape[-2])
        return (shape[:-2], dtype), (shape, dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        factors = map(contiguous_rows, (a.weights, a.scale, a.shares))
        return *contiguous(a.vertices, a.offset, a.starts, a.columns), *factors, a.squared

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        directions, gains = contiguous(results[1], gradients[0])
        by_vertices = self.new_gradient("vertices", a.vertices) if needs[0] else None
        if by_vertices is not None:
            run_product(directions, a.starts, a.columns, a.weights, a.scale, gains, TRANSPOSED, by_vertices)
        by_offset = directions * -gains[..., None, None] if needs[1] else None
        return by_vertices, by_offset, *factor_gradients(a.vertices, directions, gains, a, needs[2:])

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        product = formula(a.vertices, entry_rows(a.starts, a.columns.shape[0]), a.columns, a.weights, a.scale)
        sizes = residual_sizes(product if a.offset is None else product - a.offset, a.squared)
        return ((sizes / sizes.shape[-1] if a.shares is None else sizes * a.shares).sum(-1),)


_laplacian_loss = _LaplacianLoss()


def widened(name: str, vertices: Tensor, topology: Topology) -> Tensor:
    check_on_topology(name, vertices, topology, 3)
    return at_least_float32(vertices)


def batch_mean(losses: Tensor) -> Tensor:
    """Zero for an empty batch."""
    if losses.dim() == 0:
        return losses
    return losses.mean() if losses.numel() > 1 else losses.sum()


def loss_of_factors(
    vertices: Tensor, topology: Topology, factors: Factors, offset: Tensor | None, squared: bool
) -> Tensor:
    vertices, weights, scale = fit_factors(vertices, factors, () if offset is None else offset.shape[:-2])
    offset = None if offset is None else offset.to(vertices.dtype).expand(vertices.shape)
    shares = None if topology.vertex_shares is None else topology.vertex_shares.like(vertices)
    pattern = topology.neighbors.starts, topology.neighbors.columns
    return batch_mean(_laplacian_loss(vertices, offset, *pattern, weights, scale, shares, bool(squared))[0])


def laplacian_loss(
    vertices: Tensor,
    topology: Topology,
    *,
    target: Tensor | None = None,
    weights: str = "uniform",
    normalize: str | None = "degree",
    squared: bool = False,
    detach_weights: bool | None = None,
) -> Tensor:
    """The mean of |(L·vertices)ᵢ - (L·target)ᵢ| over vertices, then over meshes. Without a target, it smooths.

    Args:
        vertices, target: (..., V, 3). Each mesh gives the weights of its own L.
        weights, normalize: as in `laplacian`.
        squared: use the squared norm.
        detach_weights: treat cotangents and areas as constants. By default smoothing does, as in PyTorch3D,
            and a loss with a target does not, since descent on constant weights would raise that loss.
    """
    if detach_weights is None:
        detach_weights = target is None
    detaches = detach_weights and (weights != "uniform" or normalize == "area")

    def factors_of(mesh: Tensor) -> Factors:
        return make_factors(topology, weights, normalize, mesh.detach() if detaches else mesh, mesh)

    vertices, offset = widened("vertices", vertices, topology), None
    if target is not None:
        target = widened("target", target, topology)
        offset = apply_factors(target, topology, factors_of(target))
    return loss_of_factors(vertices, topology, factors_of(vertices), offset, squared)
