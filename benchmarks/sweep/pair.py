"""How a function presents itself to the sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import geomops
from benchmarks.setting import Mesh, Setting

TINY, ODD, LARGE = range(3)
PAIRS = {}  # Row name -> a function from a Scale to a Pair, or to None where the row has no such case.


@dataclass
class Pair:
    ours: Callable
    plain: Callable
    inputs: list  # Floating tensors. The sweep sets their dtype and layout.
    parameters: list = field(default_factory=list)  # Those of a module, which both sides use.
    peer: str = "plain PyTorch"
    differentiable: bool = True
    compiles: bool | str = True  # "ours" where the peer cannot be compiled.
    sizes_only: bool = False  # It has no input whose dtype or layout could vary.
    error: Callable | None = None  # (the peer's result, ours) -> an error, if not the relative norm.
    tolerance: float = 1e-3


@dataclass(frozen=True)
class Scale:
    setting: Setting
    size: int
    dtype: torch.dtype

    def pick(self, *by_size):
        return by_size[self.size]

    def mesh(self, odd=4321, large=50_000):
        """Twelve vertices when tiny."""
        if self.size == TINY:
            return Mesh("icosahedron", *geomops.icosphere(0))
        return self.setting.mesh_of(self.pick(None, odd, large))

    def batch_of(self, mesh, *counts):
        """Copies of the vertices, shaken so far that no face collapses in bfloat16."""
        noise = torch.randn(self.pick(*counts), *mesh.vertices.shape)
        return mesh.vertices + 0.3 * mesh.vertices.std() * noise


def row(name):
    """The name starts with the public name that the row covers."""

    def register(build):
        PAIRS[name] = build
        return build

    return register
