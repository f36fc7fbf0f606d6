"""Integral regression as a layer."""

import torch
from torch import Tensor

from geomops.ops.heatmap.soft_argmax import soft_argmax
from geomops.prepared.grid import Grid


class SoftArgmax(torch.nn.Module):
    """`geomops.soft_argmax` with fixed options. With `learn_beta`, beta (a number or a tensor) is a parameter."""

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
        self.ndim, self.coords, self.debias, self.window, self.from_logits = (
            ndim,
            coords,
            debias,
            window,
            from_logits,
        )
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
