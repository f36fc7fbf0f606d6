"""Mesh smoothing by repeated Laplacian steps."""

from torch import Tensor

from geomops._runtime.indices import as_count
from geomops.prepared.topology import Topology, as_topology, as_vertices

from .laplacian import apply_factors, make_factors


def _smooth(
    vertices: Tensor, topology: Topology, iterations: int, steps: tuple[float, ...], weights: str
) -> Tensor:
    vertices = as_vertices("vertices", vertices, topology).contiguous()
    # Negative weights, or weights that change between a step and its inflation, would amplify noise.
    values, scale = make_factors(topology, weights, "degree", vertices, vertices, clamp=True)
    assert scale is not None
    scales = [scale * -step for step in steps]
    for _ in range(as_count("iterations", iterations)):
        for scale in scales:
            vertices = apply_factors(vertices, topology, (values, scale), adds_input=True)
    return vertices


def laplacian_smooth(
    vertices: Tensor,
    topology: Topology | Tensor,
    *,
    iterations: int = 1,
    step: float = 0.5,
    weights: str = "uniform",
) -> Tensor:
    """Repeat v ← v - step·Lv, with the degree-normalised Laplacian L. The mesh shrinks.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices, or bare (F, 3) faces.
        iterations: how many steps to take.
        step: how far a vertex moves towards the mean of its neighbours; 1 takes it all the way.
        weights: "uniform", or "cotangent" for the cotangents of the input, with zero in place of a negative
            weight. Those move vertices less along the surface.

    Returns:
        (..., V, 3), in at least float32.

    Example:
        >>> pair = torch.tensor([[0.0, 0, 0], [4, 0, 0]])
        >>> geomops.laplacian_smooth(pair, geomops.Topology.from_edges([[0, 1]]), step=0.25)[:, 0]
        tensor([1., 3.])
    """
    topology = as_topology(topology, vertices)
    return _smooth(vertices, topology, iterations, (step,), weights)


def taubin_smooth(
    vertices: Tensor,
    topology: Topology | Tensor,
    *,
    iterations: int = 10,
    step: float = 0.5,
    inflate: float = 0.53,
    weights: str = "uniform",
) -> Tensor:
    """Repeat v ← v - step·Lv and then v ← v + inflate·Lv, which smooths without shrinking.

    Args:
        vertices, topology, weights: as in `laplacian_smooth`.
        iterations: how many pairs of steps to take.
        step: Taubin's λ.
        inflate: Taubin's -μ, which should be a little above `step`.

    Returns:
        (..., V, 3), in at least float32.

    Example:
        >>> sphere, faces = geomops.icosphere(3)
        >>> smooth = geomops.taubin_smooth(sphere + 0.01 * torch.randn_like(sphere), geomops.Topology(faces))
        >>> round(smooth.norm(dim=1).mean().item(), 1)
        1.0
    """
    topology = as_topology(topology, vertices)
    if inflate < 0:
        raise ValueError(f"inflate is -μ, so it must not be negative; got {inflate}")
    return _smooth(vertices, topology, iterations, (step, -inflate), weights)
