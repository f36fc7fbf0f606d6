"""Solves with a mesh's Laplacian, factored once."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops.common.sparse import as_strength, needs_vertices, required_vertices
from geomops.prepared.base import Constants, Prepared, builder
from geomops.prepared.factorization import Factorization, SingularError
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.topology import Topology, as_topology, check_on_topology

from . import laplacian_systems as systems
from .factored_solve import factored_solve
from .laplacian import apply_factors, make_factors
from .sparse_product import sparse_product


class LaplacianSolver(Prepared):
    """Solves (M + strength·L) x = M b, with x = b at the fixed vertices. It needs the package qdldl.

    L is the matrix of `laplacian` with normalize=None. The system is factored once, on the CPU, and the
    solver is then on the device of `vertices` if they are given, or else of the topology.

    Args:
        topology: a `Topology`, or (F, 3) faces.
        strength: how far the solve smooths, in squared edge lengths. 0 changes nothing.
        weights: "uniform", where M is the identity, or "cotangent", where M holds the vertex areas over their
            mean. A vertex without area is left out of that mean, and has 1.
        vertices: (V, 3), the constant shape that gives cotangents and areas.
        fixed: the indices of the vertices that keep their values.

    Example:
        >>> solver = geomops.LaplacianSolver(geomops.Topology.from_edges([[0, 1]]), 0.5)
        >>> solver(torch.tensor([[0.0], [4.0]])).flatten()
        tensor([1., 3.])
    """

    topology: Topology
    strength: float
    weights: str
    vertices: Tensor | None
    fixed: Tensor | None

    # The couplings to fixed vertices move to the right-hand side, so that the factored system is symmetric.
    factors: Factorization
    right_side: SparseMatrix | None  # M and those couplings, unless that is the identity.
    entry_weights: Constants | None
    inverse_scale: Constants  # strength / M, and 0 where fixed.

    def __init__(
        self,
        topology: Topology | Tensor,
        strength: float,
        *,
        weights: str = "uniform",
        vertices: Tensor | None = None,
        fixed: Any = None,
    ) -> None:
        topology = as_topology(topology, vertices)
        self._rebuild(topology=topology, strength=strength, weights=weights, vertices=vertices, fixed=fixed)

    def _sources(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("topology", "strength", "weights", "vertices", "fixed")
        }

    @builder
    def _rebuild(
        self, topology: Topology, strength: float, weights: str, vertices: Tensor | None, fixed: Any
    ) -> None:
        if needs_vertices(weights, None):
            required_vertices(vertices, weights, None)
        self._set(
            topology=topology.to("cpu"),
            strength=as_strength(strength),
            weights=weights,
            vertices=None if vertices is None else systems.as_constant_vertices(vertices, topology),
            fixed=None if fixed is None else systems.as_vertex_indices("fixed", fixed, topology),
        )
        try:
            self._factor()
        except SingularError as error:
            cause = "" if weights == "uniform" else ", or the faces around it are too thin"
            raise ValueError(
                f"the system is singular in float64, as {error}: strength {strength} is too large{cause}"
            ) from None
        self._settle_on(topology.device if vertices is None else vertices.device)

    def _factor(self) -> None:
        topology = self.topology
        mass, weights = torch.ones(topology.num_vertices, dtype=torch.float64), None
        if self.weights == "cotangent" and self.vertices is not None:
            weights, _ = make_factors(topology, "cotangent", None, self.vertices, mass)
            mass = systems.relative_areas(self.vertices, topology)
        free = torch.ones(topology.num_vertices, dtype=torch.bool)
        if self.fixed is not None:
            free[self.fixed] = False
        system = systems.diagonal_matrix(mass) + self.strength * systems.laplacian_of(topology, weights)
        factors, border = systems.factor_where_free(system, free)
        right_side = None
        if weights is not None or self.fixed is not None:
            right_side = SparseMatrix(systems.diagonal_matrix(mass * free) + border)
        self._set(
            factors=factors,
            right_side=right_side,
            entry_weights=None if weights is None else Constants(weights),
            inverse_scale=Constants((self.strength / mass).where(free, 0)),
        )

    def _checked(self, name: str, x: Tensor) -> Tensor:
        check_on_topology(name, x, self.topology)
        systems.check_device(name, x, self.factors.order.device, "solver")
        return at_least_float32(x)

    def __call__(self, b: Tensor) -> Tensor:
        """Solve for x, given b of shape (..., V, C). The result is in at least float32."""
        b = self._checked("b", b)
        return factored_solve(
            b if self.right_side is None else sparse_product(b, self.right_side), self.factors
        )

    def inverse(self, x: Tensor) -> Tensor:
        """The b whose solution is x, of shape (..., V, C): x + strength·M⁻¹L x, and x where fixed."""
        x = self._checked("x", x)
        weights = None if self.entry_weights is None else self.entry_weights.like(x)
        return apply_factors(x, self.topology, (weights, self.inverse_scale.like(x)), adds_input=True)

    def __repr__(self) -> str:
        return f"LaplacianSolver({self.topology.num_vertices} vertices, {self.strength}, weights={self.weights!r})"
