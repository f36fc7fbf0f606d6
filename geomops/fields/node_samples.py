"""A field's values at some nodes of a grid, which a search chooses step by step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def lattice_nodes(axes: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """(X, Y, Z) indices in the flattened grid, from the chosen indices along each axis."""
    x, y, z = axes
    return (x[:, None, None] * shape[1] + y[:, None]) * shape[2] + z


class NodeSamples:
    """Keeps what it has evaluated, so that no node is evaluated twice. Nodes are flat indices."""

    def __init__(self, evaluate: Callable[[Tensor], Tensor]) -> None:
        self.evaluate = evaluate
        self._nodes: list[Tensor] = []
        self._values: list[Tensor] = []

    def add(self, nodes: Tensor) -> Tensor:
        """The values at distinct nodes that have not been evaluated yet, on the device that the field chose."""
        values = self.evaluate(nodes.flatten())
        self._nodes.append(nodes.flatten().to(values.device))
        self._values.append(values)
        return values.view(nodes.shape)

    def all(self) -> tuple[Tensor, Tensor]:
        """Every node evaluated so far, and its value."""
        if len(self._nodes) > 1:
            self._nodes, self._values = [torch.cat(self._nodes)], [torch.cat(self._values)]
        return self._nodes[0], self._values[0]

    def at(self, nodes: Tensor) -> Tensor:
        """The values at any nodes, evaluating those that are new."""
        known, values = self.all()
        known, order = known.sort()
        wanted = nodes.flatten()
        places = torch.searchsorted(known, wanted).clamp_max_(len(known) - 1)
        found = values.index_select(0, order.index_select(0, places))
        missing = (known.index_select(0, places) != wanted).nonzero()[:, 0]
        if len(missing):
            distinct, repeats = wanted[missing].unique(return_inverse=True)
            found = found.index_copy(0, missing, self.add(distinct).to(found.dtype)[repeats])
        return found.view(nodes.shape)
