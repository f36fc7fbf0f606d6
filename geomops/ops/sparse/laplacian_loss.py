"""The Laplacian smoothing and detail-preserving loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.numerics import batch_mean
from geomops.common.sparse import needs_vertices
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology, as_topology, as_vertices
from geomops.reference.sparse.laplacian import formula, residual_sizes

from .laplacian import Factors, apply_factors, check_matrix, factor_gradients, fit_factors, make_factors
from .sparse_product import PRODUCT, product_inputs


class _Arguments(NamedTuple):
    vertices: Tensor
    offset: Tensor | None  # What L·vertices is compared with.
    starts: Tensor
    columns: Tensor
    tiles: Tensor | None
    weights: Tensor | None
    scale: Tensor | None
    row_weights: Tensor | None  # Each vertex's weight in the sum; 1/V by default.
    squared: bool


class _LaplacianLoss(Op[_Arguments]):
    name = "laplacian_loss"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="sparse.sparse_product")
    intermediates = ("residual_gradients",)  # The derivatives of the loss by L·vertices.
    differentiable = batched = ("vertices", "offset", "weights", "scale")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        shape, dtype = a.vertices.shape, accumulation_dtype(a.vertices.dtype)
        check_exact("vertices", a.vertices, dtype, ..., "V", 3)
        check_matrix(a.vertices, a)
        check_exact("offset", a.offset, dtype, *shape)
        check_exact("row_weights", a.row_weights, dtype, shape[-2])
        return (shape[:-2], dtype), (shape, dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        factors = map(contiguous_rows, (a.weights, a.scale, a.row_weights))
        return *contiguous(a.vertices, a.offset, a.starts, a.columns, a.tiles), *factors, a.squared

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, by_residuals), (upstream,) = results, contiguous(*gradients)
        needs_x, needs_offset, needs_weights, needs_scale = needs
        by_vertices = self.new_gradient("vertices", a.vertices) if needs_x else None
        if needs_x:
            matrix = a.starts, a.columns, a.tiles, a.weights
            inputs = product_inputs(
                by_residuals, *matrix, differences=True, input_scale=a.scale, item_scale=upstream
            )
            PRODUCT(inputs, (by_vertices,))
        by_offset = by_residuals.contiguous() * -upstream[..., None, None] if needs_offset else None
        by_factors = factor_gradients(a.vertices, by_residuals, upstream, a, needs_weights, needs_scale)
        return by_vertices, by_offset, *by_factors

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        product = formula(a.vertices, entry_rows(a.starts, a.columns.shape[0]), a.columns, a.weights, a.scale)
        sizes = residual_sizes(product if a.offset is None else product - a.offset, a.squared)
        return ((sizes / sizes.shape[-1] if a.row_weights is None else sizes * a.row_weights).sum(-1),)


_laplacian_loss = _LaplacianLoss()


def loss_of_factors(
    vertices: Tensor, topology: Topology, factors: Factors, offset: Tensor | None, squared: bool
) -> Tensor:
    vertices, weights, scale = fit_factors(vertices, factors, () if offset is None else offset.shape[:-2])
    offset = None if offset is None else offset.to(vertices.dtype).expand(vertices.shape)
    row_weights = None if topology.vertex_weights is None else topology.vertex_weights.like(vertices)
    pattern = topology.neighbors.starts, topology.neighbors.columns, topology.neighbors.tiles
    losses, _ = _laplacian_loss(vertices, offset, *pattern, weights, scale, row_weights, bool(squared))
    return batch_mean(losses)


def laplacian_loss(
    vertices: Tensor,
    topology: Topology | Tensor,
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
        topology: a `Topology` of V vertices, or bare (F, 3) faces.
        weights, normalize: as in `laplacian`.
        squared: use the squared norm.
        detach_weights: treat cotangents and areas as constants. By default smoothing does, as in PyTorch3D,
            and a loss with a target does not, since descent on constant weights would raise that loss.

    Returns:
        A scalar, in at least float32.

    Example:
        >>> vertices, faces = geomops.icosphere(2)
        >>> geomops.laplacian_loss(vertices + 7, geomops.Topology(faces), target=vertices) < 1e-5
        tensor(True)
    """
    topology = as_topology(topology, vertices)
    if detach_weights is None:
        detach_weights = target is None
    detaches = detach_weights and needs_vertices(weights, normalize)

    def factors_of(mesh: Tensor) -> Factors:
        return make_factors(topology, weights, normalize, mesh.detach() if detaches else mesh, mesh)

    vertices, offset = as_vertices("vertices", vertices, topology), None
    if target is not None:
        target = as_vertices("target", target, topology)
        offset = apply_factors(target, topology, factors_of(target))
    return loss_of_factors(vertices, topology, factors_of(vertices), offset, squared)
