"""Finds the cells that a Lipschitz field's level set crosses, without sampling the rest.

The cells of a coarse lattice are halved along one axis at a time. Each holds, per corner, a signed margin: the
value less the level where that was sampled, and otherwise a lower bound on its size that a neighbour's implies.

The bound is tested on the whole lattice, on every later sample, and by whether the surface closes.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops.prepared.grid import Grid

_ALWAYS_SAMPLED = 2048  # With so few cells, sampling is cheap and tests the bound.
_LATTICE_CELLS = 2**12, 2**15  # Within these limits, the lattice takes about every eighth node on each axis.
_NODES_PER_SCAN = 2**20
_CORNERS = list(itertools.product((0, 1), repeat=3))


def _columns(x: Tensor, places: Tensor) -> Tensor:
    """x[:, places], which torch's indexing takes several times as long for."""
    return x.gather(1, places.expand(len(x), -1))


def _corner_bits(flags: Tensor) -> Tensor:
    """(8, cells) booleans as a byte per cell."""
    return torch.stack([flag.to(torch.uint8) << c for c, flag in enumerate(flags)]).sum(0, dtype=torch.uint8)


class NarrowBand:
    def __init__(
        self,
        sample: Callable[[Tensor], Tensor],
        grid: Grid,
        level: float,
        lipschitz: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`sample` gives the field at nodes, by their indices in the flattened grid. Its points have `dtype`."""
        self.sample, self.grid, self.level, self.lipschitz = sample, grid, level, lipschitz
        self.strides = (grid.shape[1] * grid.shape[2], grid.shape[2], 1)
        # Cells have power-of-two sizes, and are cut off at the grid's far border.
        self.sizes = [1 << (n - 2).bit_length() for n in grid.shape]
        fewest, most = _LATTICE_CELLS
        wanted = min(max(math.prod(grid.shape) // 8**3, fewest), most)
        while max(self.sizes) > 1 and 1.5 * math.prod(map(len, self._starts())) < wanted:
            self.sizes[self._longest_axis()] //= 2
        axes = [torch.arange(0, r.stop, r.step, dtype=torch.int32, device=device) for r in self._starts()]
        self.origins = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
        self.sampled: list[tuple[Tensor, Tensor]] = []
        self.margins = self._measure(self._nodes([(0, size) for size in self.sizes]))
        self.origins = self.origins.to(self.margins.device)
        self.exact = torch.ones_like(self.margins, dtype=torch.bool)
        # Positions are rounded before the field sees them, and its values after.
        reach = lipschitz * max(map(abs, grid.lower + grid.upper))
        precision = max(torch.finfo(x).eps for x in (dtype, self.sampled[0][1].dtype))
        self.rounding = 16 * precision * (reach + abs(level))
        self.relative_rounding = 8 * torch.finfo(self.sampled[0][1].dtype).eps
        # Reading these would wait for a GPU, so they are read at the end.
        self.contradicted, self.slopes_as_promised = self._test_lattice()

    def _starts(self) -> list[range]:
        return [range(0, n - 1, size) for n, size in zip(self.grid.shape, self.sizes, strict=True)]

    def _longest_axis(self) -> int:
        return max(range(3), key=lambda a: (self.sizes[a] > 1, self.sizes[a] * self.grid.spacing[a]))

    def _test_lattice(self) -> tuple[Tensor, Tensor]:
        """Whether any two corners of a cell break the bound, and whether most cells come near it."""
        corners = self.margins.flatten(0, 2)
        spans = [min(size, n - 1) for size, n in zip(self.sizes, self.grid.shape, strict=True)]
        changes = [
            self._change(*(span * step for span, step in zip(spans, c, strict=True))) for c in _CORNERS
        ]
        allowed = corners.new_tensor([[changes[a ^ b] for a in range(8)] for b in range(8)])
        excess = (corners - corners[:, None]).sub_(self.relative_rounding * corners.abs().amax(0))
        shortest = min(span * step for span, step in zip(spans, self.grid.spacing, strict=True))
        typical_rise = (corners.amax(0) - corners.amin(0)).median()
        return (excess > allowed[..., None]).any(), typical_rise > self.lipschitz * shortest / 2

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
        values = self.sample(distinct)
        self.sampled.append((distinct.to(values.device), values))
        return (at_least_float32(values) - self.level)[places.to(values.device)]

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
        self.contradicted |= (rise > change + self.relative_rounding * values.abs()).any()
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

    def _is_torn(self, cells: Tensor, cases: Tensor, undefined: Tensor, origins: Tensor) -> Tensor:
        """Whether the surface leaves one of these ascending cells for a neighbour that does not continue it."""
        torn = torch.zeros_like(self.contradicted)
        for axis, stride in enumerate(self.strides):
            shift = 4 >> axis
            side = sum(1 << c for c, corner in enumerate(_CORNERS) if corner[axis] == 0)
            crossings = []
            for step, border in (0, 0), (shift, self.grid.shape[axis] - 2):
                signs = (cases >> step) & side
                crossed = (signs != side) & ((undefined >> step) & side == 0) & (origins[axis] != border)
                crossings.append(signs * crossed)
            lower, upper = crossings
            following = torch.searchsorted(cells, cells + stride).clamp_max_(len(cells) - 1)
            torn |= (upper != lower[following] * (cells[following] == cells + stride)).any()
            torn |= upper.count_nonzero() != lower.count_nonzero()
        return torn

    def _has_both_signs(self) -> Tensor:
        """Looks at every node, in bounded memory."""
        total, device = math.prod(self.grid.shape), self.contradicted.device
        below = above = torch.zeros_like(self.contradicted)
        for begin in range(0, total, _NODES_PER_SCAN):
            nodes = torch.arange(begin, min(begin + _NODES_PER_SCAN, total), device=device)
            values = at_least_float32(self.sample(nodes))
            below, above = below | (values < self.level).any(), above | (values >= self.level).any()
        return below & above

    def crossed_cells(self) -> tuple[Tensor, Tensor]:
        """The first nodes of the crossed cells, ascending, and their marching-cubes cases."""
        while max(self.sizes) > 1 and self.origins.shape[1]:
            self._halve(self._longest_axis())
        if torch.cat([values for _, values in self.sampled]).isnan().any():
            # A bound does not tell whether a node's value is defined.
            self.margins = self._measure(self._nodes([(0, 1)] * 3))
        margins = self.margins.flatten(0, 2)
        cells, order = self._nodes([(0,)] * 3).view(-1).sort()
        cases, undefined = (_corner_bits(flags)[order] for flags in (margins < 0, margins.isnan()))
        self.contradicted |= self._is_torn(cells, cases, undefined, _columns(self.origins, order))
        del self.margins, self.exact, self.origins
        crossed = ((undefined == 0) & (cases != 0) & (cases != 255)).nonzero()[:, 0]
        if len(crossed) == 0 and not (self.contradicted | self.slopes_as_promised):
            # A saturated field shows its slope only at its surface, so nothing has tested the bound yet.
            self.contradicted = self._has_both_signs()
        return cells[crossed], cases[crossed]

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
        inside = at_least_float32(values) < self.level
        if self.contradicted | (inside[:, 0] == inside[:, 1]).any() | values.isnan().any():
            raise ValueError(
                f"the field changes faster than lipschitz={self.lipschitz} allows. Give a larger bound, or none: "
                "an open mesh's SDF jumps, and an interpolated grid can be steeper than 1"
            )
        return values
