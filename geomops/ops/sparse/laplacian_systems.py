"""What LaplacianSolver and LaplacianEditor share: their arguments, and their matrices as SciPy's, on the CPU."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_finite_vertices, check_shape
from geomops._runtime.indices import as_indices
from geomops._runtime.optional import optional_module
from geomops.ops.surface.face_geometry import vertex_areas
from geomops.prepared.factorization import Factorization
from geomops.prepared.topology import Topology, check_on_topology


def scipy_sparse() -> ModuleType:
    # qdldl installs SciPy too, so asking for it first gives one message for all that is missing.
    optional_module("qdldl", "a Laplacian solve")
    return optional_module("scipy.sparse", "a Laplacian solve")


def as_constant_vertices(vertices: Tensor, topology: Topology) -> Tensor:
    """A float64 copy on the CPU."""
    check_on_topology("vertices", vertices, topology, 3)
    check_shape("vertices", vertices, "V", 3)
    if vertices.requires_grad:
        raise ValueError("vertices require a gradient, but a factored matrix is constant; detach them")
    check_finite_vertices(vertices)
    return vertices.cpu().to(torch.float64, copy=True)


def as_vertex_indices(name: str, value: Any, topology: Topology) -> Tensor:
    """An int32 copy on the CPU."""
    given = as_tensor(value)
    # An empty list arrives as floats.
    indices, _ = as_indices(name, given if given.numel() else given.int(), topology.num_vertices, "count")
    return indices.cpu()


def check_device(name: str, x: Tensor, device: torch.device, owner: str) -> None:
    if x.device != device:
        raise ValueError(
            f"{name} is on {x.device}, but the {owner} is on {device}. Move one with .to(device)."
        )


def relative_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """The vertex areas over their mean, and 1 where there is no area."""
    areas = vertex_areas(vertices, topology)
    return torch.where(areas > 0, areas / areas[areas > 0].mean(), 1)


def diagonal_matrix(values: Tensor) -> Any:
    return scipy_sparse().dia_array((values.double().numpy(), 0), (len(values),) * 2).tocsr()


def laplacian_of(topology: Topology, weights: Tensor | None) -> Any:
    """The Laplacian without normalisation, from the weight of each of the topology's entries."""
    starts, columns = topology.neighbors.starts, topology.neighbors.columns
    entries = torch.ones(len(columns), dtype=torch.float64) if weights is None else weights
    arrays = tuple(x.numpy() for x in (entries, columns, starts))
    adjacency = scipy_sparse().csr_array(arrays, (topology.num_vertices,) * 2)
    return diagonal_matrix(torch.from_numpy(adjacency.sum(1))) - adjacency


def factor_where_free(system: Any, free: Tensor) -> tuple[Factorization, Any]:
    """Returns factors A and a matrix B, for which x = A⁻¹ (f + B b) has system · x = f where free, and else x = b.

    f must be zero where x is not free. Moving the couplings to those vertices into B keeps A symmetric.
    """
    keep, pin = diagonal_matrix(free), diagonal_matrix(~free)
    rows = keep @ system
    return Factorization(rows @ keep + pin), pin - rows @ pin
