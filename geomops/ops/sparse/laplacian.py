"""Graph and cotangent Laplacians."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches, expand_to
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape
from geomops._runtime.dtypes import accumulation_dtype, as_dtype, at_least_float32
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.numerics import safe_inverse
from geomops.ops.surface.face_geometry import face_quantity, inverse_vertex_areas
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology, check_on_topology
from geomops.reference.sparse.laplacian import formula

from .sparse_product import LAPLACIAN, PRODUCT, TRANSPOSED, check_pattern, multiply, product_inputs

_WEIGHT_GRADIENT = native.Kernel("laplacian_weight_gradient", triton="sparse.laplacian_weights", widened=True)


# Symmetric weights (..., entries) and a scale (..., V): (Lx)ᵢ = scaleᵢ Σⱼ weightsᵢⱼ (xᵢ - xⱼ). None is all ones.
Factors = tuple[Tensor | None, Tensor | None]


def check_matrix(x: Tensor, a: Any) -> None:
    """For an op whose arguments hold starts, columns, weights and scale."""
    shape, dtype = x.shape, accumulation_dtype(x.dtype)
    check_pattern("", a.starts, a.columns, shape[-2])
    check_exact("weights", a.weights, dtype, *shape[:-2], a.columns.shape[0])
    check_exact("scale", a.scale, dtype, *shape[:-1])


def factor_gradients(
    x: Tensor, upstream: Tensor, gains: Tensor | None, a: Any, needs: Sequence[bool]
) -> Tensors:
    """The derivatives of <upstream, Lx> by the weights and the scale."""
    found = [
        t.new_empty(t.shape) if need else None for t, need in zip((a.weights, a.scale), needs, strict=True)
    ]
    if any(needs):
        factors = contiguous_rows(a.weights), contiguous_rows(a.scale), gains
        inputs = *contiguous(x, upstream, a.starts, a.columns), *factors
        _WEIGHT_GRADIENT(inputs, found)
    return found


class _Arguments(NamedTuple):
    x: Tensor
    starts: Tensor
    columns: Tensor
    weights: Tensor | None
    scale: Tensor | None
    transposed: bool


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
        form = TRANSPOSED if a.transposed else LAPLACIAN
        return product_inputs(a.x, a.starts, a.columns, a.weights, a.scale, None, form)

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        return self(gradient, a.starts, a.columns, a.weights, a.scale, not a.transposed)[0]

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_x = (
            self.run_unrecorded(a._replace(x=gradients[0], transposed=not a.transposed))[0]
            if needs[0]
            else None
        )
        inner, outer = (gradients[0], a.x) if a.transposed else (a.x, gradients[0])
        return by_x, *factor_gradients(inner, outer, None, a, needs[1:])

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        rows = entry_rows(a.starts, a.columns.shape[0])
        if not a.transposed:
            return (formula(a.x, rows, a.columns, a.weights, a.scale).to(a.x.dtype),)
        scaled = at_least_float32(a.x) if a.scale is None else a.x * a.scale.unsqueeze(-1)
        terms = scaled[..., rows, :] if a.weights is None else scaled[..., rows, :] * a.weights.unsqueeze(-1)
        return (
            torch.zeros_like(scaled)
            .index_add(-2, rows, terms)
            .index_add(-2, a.columns, -terms)
            .to(a.x.dtype),
        )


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
    if weights == "uniform" and normalize in ("degree", None):
        return None, topology.inverse_degrees.like(like) if normalize else None
    check_option("weights", weights, ("uniform", "cotangent"))
    check_option("normalize", normalize, ("degree", "area", None))
    if vertices is None:
        raise ValueError(f"weights={weights!r} with normalize={normalize!r} needs vertices")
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


def apply_factors(x: Tensor, topology: Topology, factors: Factors) -> Tensor:
    x, weights, scale = fit_factors(x, factors)
    return _laplacian(x, topology.neighbors.starts, topology.neighbors.columns, weights, scale, False)[0]


def laplacian(
    x: Tensor,
    topology: Topology,
    *,
    weights: str = "uniform",
    normalize: str | None = "degree",
    vertices: Tensor | None = None,
) -> Tensor:
    """(Lx)ᵢ = (1/nᵢ) Σⱼ wᵢⱼ (xᵢ - xⱼ) over the distinct neighbours j of i; zero where there are none.

    Args:
        x: (..., V, C).
        weights: "uniform" (w = 1) or "cotangent" (w = (cot α + cot β) / 2).
        normalize: "degree" (n = Σⱼ wᵢⱼ), "area" (n = a third of the adjacent area) or None (n = 1).
        vertices: (..., V, 3), the shape that gives cotangents and areas. Its batch broadcasts with x's.

    Returns:
        (..., V, C), in the dtype of x.
    """
    check_on_topology("x", x, topology)
    return apply_factors(x, topology, make_factors(topology, weights, normalize, vertices, x))
