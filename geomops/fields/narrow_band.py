"""Finds the cells that a Lipschitz field's level set crosses, without sampling the rest.

Cells are halved along one axis at a time. Each holds, per corner, a signed margin: the value less the level
where that was sampled, and otherwise a lower bound on its size that a neighbour's margin implies.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..prepared.grid import Grid

_ALWAYS_SAMPLED = 2048  # With so few cells, sampling is cheap and tests the bound.


def _columns(x: Tensor, places: Tensor) -> Tensor:
    """x[:, places], which torch's indexing takes several times as long for."""
    return x.gather(1, places.expand(len(x), -1))


class NarrowBand:
    def __init__(
        self,
        sample: Callable[[Tensor], Tensor],
        grid: Grid,
        level: float,
        lipschitz: float,
        device: torch.device,
    ) -> None:
        """`sample` gives the field at nodes, by their indices in the flattened grid."""
        self.sample, self.grid, self.level, self.lipschitz = sample, grid, level, lipschitz
        self.strides = (grid.shape[1] * grid.shape[2], grid.shape[2], 1)
        # Cells have power-of-two sizes, and are cut off at the grid's far border.
        self.sizes = [1 << (n - 2).bit_length() for n in grid.shape]
        self.origins = torch.zeros((3, 1), dtype=torch.int32, device=device)
        self.sampled: list[tuple[Tensor, Tensor]] = []
        # Reading this would wait for a GPU, so it is read once, at the end.
        self.contradicted = torch.zeros((), dtype=torch.bool, device=device)
        self.margins = self._measure(self._nodes([(0, size) for size in self.sizes]))
        self.exact = torch.ones_like(self.margins, dtype=torch.bool)
        # Positions are rounded before the field sees them, and its values after.
        reach = lipschitz * max(map(abs, grid.lower + grid.upper))
        self.rounding = 16 * torch.finfo(self.sampled[0][1].dtype).eps * (reach + abs(level))

    def _nodes(self, steps: Sequence[Sequence[int]]) -> Tensor:
        """(x, y, z, cells): the nodes at each of these steps from the cells' origins, along each axis."""
        x, y, z = (
            torch.stack([origin + step for step in along]).clamp_max_(count - 1).long() * stride
            for origin, along, count, stride in zip(
                self.origins, steps, self.grid.shape, self.strides, strict=True
            )
        )
        return x[:, None, None] + y[:, None] + z

    def _measure(self, nodes: Tensor) -> Tensor:
        distinct, places = nodes.unique(return_inverse=True)
        self.sampled.append((distinct, self.sample(distinct)))
        values = self.sampled[-1][1]
        return (values.to(torch.promote_types(values.dtype, torch.float32)) - self.level)[places]

    def _change(self, *cells: float) -> float:
        """The most that the field can change over so many cells along each axis."""
        return (
            1.001
            * self.lipschitz
            * math.hypot(*(n * step for n, step in zip(cells, self.grid.spacing, strict=True)))
            + self.rounding
        )

    def _middles(self, axis: int, ends: Tensor, ends_exact: Tensor, wanted: float) -> tuple[Tensor, Tensor]:
        """The margins halfway along each cell's four edges on this axis, and which of them were sampled."""
        half = self.sizes[axis] // 2
        change = self._change(*(half * (a == axis) for a in range(3)))
        near, far = ends
        better = torch.where(near.abs() > far.abs(), near, far)
        bound = better.abs() - change
        exact = ~(bound > wanted) | (self.origins.shape[1] < _ALWAYS_SAMPLED)
        places = exact.view(-1).nonzero()[:, 0]
        steps = [(half,) if a == axis else (0, size) for a, size in enumerate(self.sizes)]
        values = self._measure(self._nodes(steps).view(-1).index_select(0, places))
        known, known_exact = (_columns(x.flatten(1), places) for x in (ends, ends_exact))
        rise = torch.where(known_exact, (known - values).abs(), (known - values) * known.sign())
        self.contradicted |= (rise > change + 1e-6 * values.abs()).any()
        return bound.copysign_(better).view(-1).index_copy_(0, places, values).view(exact.shape), exact

    def _halve(self, axis: int) -> None:
        """It waits for a GPU three times: for the edges to sample, their distinct nodes, and the cells kept."""
        halved = [size // 2 if a == axis else size for a, size in enumerate(self.sizes)]
        # No node of a new cell is further than this from its nearest corner.
        wanted = self._change(*(size // 2 for size in halved)) if max(halved) > 1 else 0
        count = self.origins.shape[1]
        ends, ends_exact = (
            x.movedim(axis, 0).contiguous().view(2, 4, count) for x in (self.margins, self.exact)
        )
        del self.margins, self.exact
        middle, exact = self._middles(axis, ends, ends_exact, wanted)
        # Three planes of corners follow each other. Child i lies between columns i and i + count.
        margins, exact = (
            torch.cat([ends[0], middle, ends[1]], 1),
            torch.cat([ends_exact[0], exact, ends_exact[1]], 1),
        )
        del ends, middle
        low, high = margins.amin(0), margins.amax(0)
        clear = (torch.minimum(low[:-count], low[count:]) >= wanted) | (
            torch.maximum(high[:-count], high[count:]) < -wanted
        )
        origins = self.origins.repeat(1, 2)
        origins[axis, count:].add_(halved[axis])
        kept = (~clear & (origins[axis] < self.grid.shape[axis] - 1)).nonzero()[:, 0]
        sides = torch.cat([kept, kept + count])
        self.margins, self.exact = (
            _columns(x, sides).view(2, 2, 2, len(kept)).movedim(2, axis) for x in (margins, exact)
        )
        self.origins, self.sizes = _columns(origins, kept), halved

    def crossed_cells(self) -> tuple[Tensor, Tensor]:
        """The first nodes of the crossed cells, ascending, and their marching-cubes cases."""
        while max(self.sizes) > 1 and self.origins.shape[1]:
            self._halve(
                max(range(3), key=lambda a: (self.sizes[a] > 1, self.sizes[a] * self.grid.spacing[a]))
            )
        margins = self.margins.flatten(0, 2)
        defined = (~margins.isnan().any(0)).nonzero()[:, 0]
        cases = torch.stack([(margin < 0).to(torch.uint8) << c for c, margin in enumerate(margins)]).sum(
            0, dtype=torch.uint8
        )
        cells, order = self._nodes([(0,)] * 3).view(-1)[defined].sort()
        del self.margins, self.exact, self.origins
        return cells, cases[defined][order]

    def values_at(self, ends: Tensor) -> Tensor:
        """The field at the (V, 2) ends of crossed edges, sampling those that so far have only a bound.

        It raises if any sample has contradicted the bound.
        """
        nodes, order = torch.cat([nodes for nodes, _ in self.sampled]).sort()
        places = torch.searchsorted(nodes, ends).clamp_max(len(nodes) - 1)
        values, missing = (
            torch.cat([values for _, values in self.sampled])[order[places]],
            nodes[places] != ends,
        )
        if missing.any():
            distinct, repeats = ends[missing].unique(return_inverse=True)
            values[missing] = self.sample(distinct)[repeats]
        if self.contradicted | ((values[:, 0] < self.level) == (values[:, 1] < self.level)).any():
            raise ValueError(
                f"the field changes faster than lipschitz={self.lipschitz} allows. Give a larger bound, or none: "
                "an open mesh's SDF jumps, and an interpolated grid can be steeper than 1"
            )
        return values
