"""Solves with a mesh's Laplacian, factored once."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import (
    as_indices,
    as_tensor,
    at_least_float32,
    check_finite_vertices,
    check_option,
    check_shape,
    check_type,
)
from ..prepared.base import Constants, Prepared, builder
from ..prepared.factorization import Factorization, SingularError
from ..prepared.sparse_matrix import SparseMatrix
from ..prepared.topology import Topology, check_on_topology
from .face_geometry import vertex_areas
from .factored_solve import factored_solve
from .laplacian import apply_factors, make_factors
from .sparse_product import sparse_product


def _as_strength(strength: Any) -> float:
    if isinstance(strength, Tensor) and strength.requires_grad:
        raise ValueError("strength requires a gradient, but a solver's matrix is constant; detach it")
    if not hasattr(strength, "__float__"):
        raise TypeError(f"strength must be a number, got {type(strength).__name__}")
    if not 0 <= float(strength) < math.inf:
        raise ValueError(f"strength must be finite and not negative, got {strength}")
    return float(strength)


def _as_constant_vertices(vertices: Tensor, topology: Topology) -> Tensor:
    check_on_topology("vertices", vertices, topology, 3)
    check_shape("vertices", vertices, "V", 3)
    if vertices.requires_grad:
        raise ValueError("vertices require a gradient, but a solver's matrix is constant; detach them")
    check_finite_vertices(vertices)
    return vertices.cpu().to(torch.float64, copy=True)


def _as_fixed(fixed: Any, count: int) -> Tensor | None:
    if fixed is None or (indices := as_tensor(fixed)).numel() == 0:
        return None
    return as_indices("fixed", indices, count, "count")[0].cpu()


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
    """

    topology: Topology
    strength: float
    weights: str
    vertices: Tensor | None
    fixed: Tensor | None

    factors: (
        Factorization  # Of the system without the couplings to fixed vertices, which leaves it symmetric.
    )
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
        if not isinstance(topology, Topology):
            has_rows = isinstance(vertices, Tensor) and vertices.dim() > 1
            topology = Topology(topology, vertices.shape[-2] if vertices is not None and has_rows else None)
        self._rebuild(topology=topology, strength=strength, weights=weights, vertices=vertices, fixed=fixed)

    def _sources(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("topology", "strength", "weights", "vertices", "fixed")
        }

    @builder
    def _rebuild(
        self, topology: Topology, strength: float, weights: str, vertices: Tensor | None, fixed: Any
    ) -> None:
        check_type("topology", topology, Topology)
        check_option("weights", weights, ("uniform", "cotangent"))
        if weights == "cotangent" and vertices is None:
            raise ValueError("weights='cotangent' needs vertices")
        self._set(
            topology=topology.to("cpu"),
            strength=_as_strength(strength),
            weights=weights,
            vertices=None if vertices is None else _as_constant_vertices(vertices, topology),
            fixed=_as_fixed(fixed, topology.num_vertices),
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
        topology, count = self.topology, self.topology.num_vertices
        rows, columns = topology.entry_vertices.columns, topology.neighbors.columns
        mass, weights = torch.ones(count, dtype=torch.float64), None
        if self.weights == "cotangent" and self.vertices is not None:
            weights, _ = make_factors(topology, "cotangent", None, self.vertices, mass)
            areas = vertex_areas(self.vertices, topology)
            mass = torch.where(areas > 0, areas / areas[areas > 0].mean(), 1)
        pulls = self.strength * (mass.new_ones(len(rows)) if weights is None else weights)
        free = torch.ones(count, dtype=torch.bool)
        if self.fixed is not None:
            free[self.fixed] = False
        from_free, to_free = free.index_select(0, rows), free.index_select(0, columns)
        upper = (from_free & to_free & (rows < columns)).nonzero().squeeze(1)
        diagonal = mass.index_add(0, rows.long(), pulls).where(free, 1)
        edges = torch.stack([rows, columns], dim=1).index_select(0, upper)
        factors, right_side = Factorization(diagonal, edges, -pulls.index_select(0, upper)), None
        if weights is not None or self.fixed is not None:
            border, own = from_free & ~to_free, torch.arange(count)
            places = torch.stack([torch.cat([own, rows[border]]), torch.cat([own, columns[border]])])
            entries = torch.cat([mass.where(free, 1), pulls[border]])
            right_side = SparseMatrix(
                torch.sparse_coo_tensor(places, entries, (count, count), check_invariants=False)
            )
        self._set(
            factors=factors,
            right_side=right_side,
            entry_weights=None if weights is None else Constants(weights),
            inverse_scale=Constants((self.strength / mass).where(free, 0)),
        )

    def _checked(self, name: str, x: Tensor) -> Tensor:
        check_on_topology(name, x, self.topology)
        if x.device != self.factors.order.device:
            raise ValueError(
                f"{name} is on {x.device}, but the solver is on {self.device}. Move one with .to(device)."
            )
        return at_least_float32(x)

    def __call__(self, b: Tensor) -> Tensor:
        """x for b of shape (..., V, C), in at least float32."""
        b = self._checked("b", b)
        return factored_solve(
            b if self.right_side is None else sparse_product(b, self.right_side), self.factors
        )

    def inverse(self, x: Tensor) -> Tensor:
        """The b whose solution is x, of shape (..., V, C): x + strength·M⁻¹L x, and x where fixed."""
        x = self._checked("x", x)
        weights = None if self.entry_weights is None else self.entry_weights.like(x)
        return x + apply_factors(x, self.topology, (weights, self.inverse_scale.like(x)))

    def __repr__(self) -> str:
        return f"LaplacianSolver({self.topology.num_vertices} vertices, {self.strength}, weights={self.weights!r})"
