"""Graph and cotangent Laplacians."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches, expand_to
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, as_dtype, at_least_float32
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.numerics import safe_inverse
from geomops.common.sparse import needs_vertices, required_vertices
from geomops.ops.surface.face_geometry import face_quantity, inverse_vertex_areas
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology, as_topology, check_on_topology
from geomops.reference.sparse.laplacian import formula

from .sparse_product import PRODUCT, check_pattern, multiply, product_inputs

_WEIGHT_GRADIENT = native.Kernel("laplacian_weight_gradient", triton="sparse.laplacian_weights", widened=True)


# Symmetric weights (..., entries) and a scale (..., V): (Lx)ᵢ = scaleᵢ Σⱼ weightsᵢⱼ (xᵢ - xⱼ). None is all ones.
Factors = tuple[Tensor | None, Tensor | None]


def check_matrix(x: Tensor, a: Any) -> None:
    """Checks the starts, columns, tiles, weights and scale among an op's arguments against x."""
    shape, dtype = x.shape, accumulation_dtype(x.dtype)
    check_pattern("", a.starts, a.columns, shape[-2])
    check_exact("tiles", a.tiles, torch.int32, "size")
    check_exact("weights", a.weights, dtype, *shape[:-2], a.columns.shape[0])
    check_exact("scale", a.scale, dtype, *shape[:-1])


def factor_gradients(
    x: Tensor, upstream: Tensor, item_scale: Tensor | None, a: Any, needs_weights: bool, needs_scale: bool
) -> Factors:
    """The derivatives of item_scale · <upstream, Lx> by the weights and the scale."""
    by_weights = a.weights.new_empty(a.weights.shape) if needs_weights else None
    by_scale = a.scale.new_empty(a.scale.shape) if needs_scale else None
    if needs_weights or needs_scale:
        factors = contiguous_rows(a.weights), contiguous_rows(a.scale), item_scale
        _WEIGHT_GRADIENT((*contiguous(x, upstream, a.starts, a.columns), *factors), (by_weights, by_scale))
    return by_weights, by_scale


class _Arguments(NamedTuple):
    x: Tensor
    starts: Tensor
    columns: Tensor
    tiles: Tensor | None
    weights: Tensor | None
    scale: Tensor | None
    transposed: bool
    adds_input: bool  # Whether the matrix is I + L.


class _Laplacian(Op[_Arguments]):
    name = "laplacian"
    Arguments = _Arguments
    kernel = PRODUCT
    differentiable = batched = ("x", "weights", "scale")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_floating("x", a.x)
        if a.x.dim() < 2:
            check_shape("x", a.x, ..., "V", "C")
        check_matrix(a.x, a)
        return ((a.x.shape, a.x.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        before, after = (a.scale, None) if a.transposed else (None, a.scale)
        return product_inputs(
            a.x,
            a.starts,
            a.columns,
            a.tiles,
            a.weights,
            differences=True,
            adds_input=a.adds_input,
            input_scale=before,
            output_scale=after,
        )

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        (by_x,) = self(
            gradient, a.starts, a.columns, a.tiles, a.weights, a.scale, not a.transposed, a.adds_input
        )
        return by_x

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (upstream,), (needs_x, needs_weights, needs_scale) = gradients, needs
        by_x = self.new_gradient("x", a.x) if needs_x else None
        if needs_x:
            self.forward(a._replace(x=upstream, transposed=not a.transposed), (by_x,))
        inner, outer = (upstream, a.x) if a.transposed else (a.x, upstream)
        return by_x, *factor_gradients(inner, outer, None, a, needs_weights, needs_scale)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        rows = entry_rows(a.starts, a.columns.shape[0])
        if a.transposed:
            scaled = at_least_float32(a.x) if a.scale is None else a.x * a.scale.unsqueeze(-1)
            terms = (
                scaled[..., rows, :] if a.weights is None else scaled[..., rows, :] * a.weights.unsqueeze(-1)
            )
            total = torch.zeros_like(scaled).index_add(-2, rows, terms).index_add(-2, a.columns, -terms)
        else:
            total = formula(a.x, rows, a.columns, a.weights, a.scale)
        return ((total + a.x if a.adds_input else total).to(a.x.dtype),)


_laplacian = _Laplacian()


def make_factors(
    topology: Topology,
    weights: str,
    normalize: str | None,
    vertices: Tensor | None,
    like: Tensor,
    *,
    clamp: bool = False,
) -> Factors:
    """The weights and the scale of one kind of Laplacian. `clamp` puts zero in place of a negative weight."""
    if not needs_vertices(weights, normalize):
        return None, topology.inverse_degrees.like(like) if normalize else None
    vertices = required_vertices(vertices, weights, normalize)
    values = None
    if weights == "cotangent":
        halves = face_quantity(vertices, topology, "half_cotangents", "weights='cotangent'")
        values = multiply(topology.entry_sides, topology.side_entries, halves.flatten(-2).unsqueeze(-1))
        values = values.clamp_min(0) if clamp else values
    if normalize == "area":
        scale = inverse_vertex_areas(vertices, topology)
    elif normalize == "degree" and values is not None:
        scale = safe_inverse(multiply(topology.vertex_entries, topology.entry_vertices, values).squeeze(-1))
    else:
        scale = None
    return None if values is None else values.squeeze(-1), scale


def fit_factors(
    x: Tensor, factors: Factors, batch: Sequence[int] = ()
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """x, the weights and the scale, on one batch shape and with the factors in x's precision."""
    for factor in factors:
        if factor is not None and factor.dim() > 1:
            batch = broadcast_batches(vertices=factor.shape[:-1], target=batch)
    if batch:
        x = expand_to("x", x, (*broadcast_batches(x=x.shape[:-2], vertices=batch), *x.shape[-2:]))
    weights, scale = factors
    return x, weights if weights is None else _fit(weights, x), scale if scale is None else _fit(scale, x)


def _fit(factor: Tensor, x: Tensor) -> Tensor:
    factor = factor if factor.dtype == x.dtype else as_dtype(factor, accumulation_dtype(x.dtype))
    return factor if x.dim() == 2 else factor.expand(*x.shape[:-2], -1)


def apply_factors(x: Tensor, topology: Topology, factors: Factors, *, adds_input: bool = False) -> Tensor:
    """Lx, or x + Lx."""
    x, weights, scale = fit_factors(x, factors)
    rows = topology.neighbors
    (product,) = _laplacian(x, rows.starts, rows.columns, rows.tiles, weights, scale, False, adds_input)
    return product


def laplacian(
    x: Tensor,
    topology: Topology | Tensor,
    *,
    weights: str = "uniform",
    normalize: str | None = "degree",
    vertices: Tensor | None = None,
) -> Tensor:
    """(Lx)ᵢ = (1/nᵢ) Σⱼ wᵢⱼ (xᵢ - xⱼ) over the distinct neighbours j of i; zero where there are none.

    Args:
        x: (..., V, C).
        topology: a `Topology` of V vertices, or bare (F, 3) faces.
        weights: "uniform" (w = 1) or "cotangent" (w = (cot α + cot β) / 2).
        normalize: "degree" (n = Σⱼ wᵢⱼ), "area" (n = a third of the adjacent area) or None (n = 1).
        vertices: (..., V, 3), the shape that gives cotangents and areas. Its batch broadcasts with x's.

    Returns:
        (..., V, C), in the dtype of x.

    Example:
        >>> path = geomops.Topology.from_edges([[0, 1], [1, 2]])
        >>> geomops.laplacian(torch.tensor([[0.0], [1.0], [5.0]]), path).flatten()
        tensor([-1.0000, -1.5000,  4.0000])
    """
    topology = as_topology(topology, x)
    check_on_topology("x", x, topology)
    return apply_factors(x, topology, make_factors(topology, weights, normalize, vertices, x))
