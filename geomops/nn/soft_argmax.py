"""Integral regression as a layer."""

import torch
from torch import Tensor

from geomops.ops.heatmap.soft_argmax import soft_argmax
from geomops.prepared.grid import Grid


class SoftArgmax(torch.nn.Module):
    """`geomops.soft_argmax` with fixed options: maps (..., H, W) to positions (..., 2), and so on.

    Args:
        ndim: how many of the last axes make one map: 1, 2 or 3.
        beta: the logits' factor: a number, or a tensor that broadcasts to the batch shape, such as one per
            joint. A tensor becomes a buffer, and a Parameter stays one.
        learn_beta: make beta a parameter that starts at that value.
        coords: "pixel", "corners", "centers", "unit" or a Grid, as in `soft_argmax`.
        debias: ignore the entries below halfway between the map's mean and maximum.
        window: an odd size. Only the box of that size around the first maximum counts.
        from_logits: False takes the maps as non-negative weights.

    >>> layer = geomops.nn.SoftArgmax(2, beta=torch.ones(17), learn_beta=True, coords="centers")
    >>> layer(torch.randn(8, 17, 64, 48)).shape
    torch.Size([8, 17, 2])
    """

    beta: float | Tensor

    def __init__(
        self,
        ndim: int,
        *,
        beta: float | Tensor = 1.0,
        learn_beta: bool = False,
        coords: str | Grid = "pixel",
        debias: bool = False,
        window: int | None = None,
        from_logits: bool = True,
    ) -> None:
        super().__init__()
        self.ndim, self.coords = ndim, coords
        self.debias, self.window, self.from_logits = debias, window, from_logits
        if isinstance(beta, torch.nn.Parameter):
            self.beta = beta
        elif learn_beta:
            self.beta = torch.nn.Parameter(
                torch.as_tensor(beta, dtype=torch.get_default_dtype()).detach().clone()
            )
        elif isinstance(beta, Tensor):
            self.register_buffer("beta", beta)
        else:
            self.beta = beta

    def forward(self, logits: Tensor) -> Tensor:
        """The (..., ndim) expected positions, ordered x, y, z."""
        return soft_argmax(
            logits,
            self.ndim,
            beta=self.beta,
            coords=self.coords,
            debias=self.debias,
            window=self.window,
            from_logits=self.from_logits,
        )

    def extra_repr(self) -> str:
        return f"ndim={self.ndim}, coords={self.coords!r}, debias={self.debias}, window={self.window}"
