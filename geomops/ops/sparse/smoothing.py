"""Mesh smoothing by repeated Laplacian steps."""

from torch import Tensor

from geomops._runtime.indices import as_count
from geomops.prepared.topology import Topology

from .laplacian import apply_factors, make_factors
from .laplacian_loss import widened


def _smooth(
    vertices: Tensor, topology: Topology, iterations: int, steps: tuple[float, ...], weights: str
) -> Tensor:
    vertices = widened("vertices", vertices, topology).contiguous()
    # Negative weights, or weights that change between a step and its inflation, would amplify noise.
    factors = make_factors(topology, weights, "degree", vertices, vertices, clamp=True)
    for _ in range(as_count("iterations", iterations)):
        for step in steps:
            vertices = vertices.sub(apply_factors(vertices, topology, factors), alpha=step)
    return vertices


def laplacian_smooth(
    vertices: Tensor, topology: Topology, *, iterations: int = 1, step: float = 0.5, weights: str = "uniform"
) -> Tensor:
    """Repeat v ← v - step·Lv on (..., V, 3) vertices, with the degree-normalised L. The mesh shrinks.

    With weights="cotangent", L has the weights of the input, and zero in place of a negative one.
    """
    return _smooth(vertices, topology, iterations, (step,), weights)


def taubin_smooth(
    vertices: Tensor,
    topology: Topology,
    *,
    iterations: int = 10,
    step: float = 0.5,
    inflate: float = 0.53,
    weights: str = "uniform",
) -> Tensor:
    """Follow each smoothing step with v ← v + inflate·Lv, which undoes the shrinking (Taubin's λ and -μ)."""
    if inflate < 0:
        raise ValueError(f"inflate is -μ, so it must not be negative; got {inflate}")
    return _smooth(vertices, topology, iterations, (step, -inflate), weights)
