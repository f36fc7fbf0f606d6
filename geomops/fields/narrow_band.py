"""Finds the cells that a Lipschitz field's level set crosses, without sampling the rest.

Cells are halved along one axis at a time. Each holds, per corner, a signed margin: the value less the level
where that was sampled, and otherwise a lower bound on its size that a neighbour's margin implies.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..prepared.grid import Grid

_ALWAYS_SAMPLED = 2048  # With so few cells, sampling is cheap and tests the bound.
_CORNERS = list(itertools.product((0, 1), repeat=3))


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
        self.margins = self._measure(torch.cat([self._nodes(corner) for corner in _CORNERS])).view(2, 2, 2, 1)
        self.exact = torch.ones_like(self.margins, dtype=torch.bool)
        # Positions are rounded before the field sees them, and its values after.
        reach = lipschitz * max(map(abs, grid.lower + grid.upper))
        self.rounding = 16 * torch.finfo(self.sampled[0][1].dtype).eps * (reach + abs(level))

    def _nodes(self, corner: tuple[float, ...], cells: Tensor | slice = slice(None)) -> Tensor:
        origins = self.origins[:, cells]
        parts = zip(origins, corner, self.sizes, self.grid.shape, self.strides, strict=True)
        x, y, z = (
            (origin + int(side * size)).clamp_max(n - 1).long() * stride
            for origin, side, size, n, stride in parts
        )
        return x + y + z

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

    def _check(self, contradicted: Tensor) -> None:
        if contradicted.any():
            raise ValueError(
                f"the field changes faster than lipschitz={self.lipschitz} allows. Give a larger bound, or none: "
                "an open mesh's SDF jumps, and an interpolated grid can be steeper than 1"
            )

    def _middle(self, axis: int, corner: tuple[int, ...], wanted: float) -> tuple[Tensor, Tensor, Tensor]:
        """The margin halfway along one edge, the cells that need it sampled, and their node there."""
        change = self._change(*(size / 2 * (a == axis) for a, size in enumerate(self.sizes)))
        near, far = (
            self.margins[tuple(side if a == axis else c for a, c in enumerate(corner))] for side in (0, 1)
        )
        better = torch.where(near.abs() > far.abs(), near, far)
        bound = better.abs() - change
        cells = (~(bound > wanted) | (self.origins.shape[1] < _ALWAYS_SAMPLED)).nonzero()[:, 0]
        return (
            bound.copysign(better),
            cells,
            self._nodes(tuple(0.5 if a == axis else c for a, c in enumerate(corner)), cells),
        )

    def _halve(self, axis: int) -> None:
        halved = [size // 2 if a == axis else size for a, size in enumerate(self.sizes)]
        # No node of a new cell is further than this from its nearest corner.
        wanted = self._change(*(size // 2 for size in halved)) if max(halved) > 1 else 0
        edges = [self._middle(axis, corner, wanted) for corner in _CORNERS if corner[axis] == 0]
        measured = self._measure(torch.cat([nodes for _, _, nodes in edges])).split(
            [len(cells) for _, cells, _ in edges]
        )
        ends, ends_exact = (x.movedim(axis, 0).flatten(1, 2) for x in (self.margins, self.exact))
        middle, exact = torch.stack([margin for margin, _, _ in edges]), torch.zeros_like(ends_exact[0])
        change = self._change(*(size * (a == axis) for a, size in enumerate(halved)))
        for edge, ((_, cells, _), values) in enumerate(zip(edges, measured, strict=True)):
            middle[edge, cells], exact[edge, cells] = values, True
            known = ends[:, edge, cells]
            shortfall = (known - values) * known.sign()
            self._check(
                torch.where(ends_exact[:, edge, cells], (known - values).abs(), shortfall)
                > change + 1e-6 * values.abs()
            )
        del edges, measured
        children = []
        for side, (margins, flags) in enumerate(
            [((ends[0], middle), (ends_exact[0], exact)), ((middle, ends[1]), (exact, ends_exact[1]))]
        ):
            low, high = (
                torch.minimum(*(m.amin(0) for m in margins)),
                torch.maximum(*(m.amax(0) for m in margins)),
            )
            clear = (low >= wanted) | (high < -wanted)
            kept = (
                ~clear & (self.origins[axis] + side * halved[axis] < self.grid.shape[axis] - 1)
            ).nonzero()[:, 0]
            origins = self.origins[:, kept]
            origins[axis] += side * halved[axis]
            children.append(
                (origins, *(torch.stack([x[:, kept] for x in pair]) for pair in (margins, flags)))
            )
        del ends, middle, self.margins
        self.origins, margins_kept, exact_kept = (
            torch.cat(parts, dim=-1) for parts in zip(*children, strict=True)
        )
        self.margins, self.exact = (
            x.unflatten(1, (2, 2)).movedim(0, axis) for x in (margins_kept, exact_kept)
        )
        self.sizes = halved

    def crossed_cells(self) -> tuple[Tensor, Tensor]:
        """The first nodes of the crossed cells, ascending, and their marching-cubes cases."""
        while max(self.sizes) > 1 and self.origins.shape[1]:
            self._halve(
                max(range(3), key=lambda a: (self.sizes[a] > 1, self.sizes[a] * self.grid.spacing[a]))
            )
        margins = self.margins.flatten(0, 2)
        defined = ~margins.isnan().any(0)
        cases = torch.stack([(margin < 0).to(torch.uint8) << c for c, margin in enumerate(margins)]).sum(
            0, dtype=torch.uint8
        )
        cells, order = self._nodes((0, 0, 0))[defined].sort()
        del self.margins, self.exact, self.origins
        return cells, cases[defined][order]

    def values_at(self, ends: Tensor) -> Tensor:
        """The field at the (V, 2) ends of crossed edges, sampling those that so far have only a bound."""
        nodes, order = torch.cat([nodes for nodes, _ in self.sampled]).sort()
        places = torch.searchsorted(nodes, ends).clamp_max(len(nodes) - 1)
        values, missing = (
            torch.cat([values for _, values in self.sampled])[order[places]],
            nodes[places] != ends,
        )
        if missing.any():
            distinct, repeats = ends[missing].unique(return_inverse=True)
            values[missing] = self.sample(distinct)[repeats]
        self._check((values[:, 0] < self.level) == (values[:, 1] < self.level))
        return values
