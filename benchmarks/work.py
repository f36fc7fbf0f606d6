"""How an op presents itself to the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

OURS = "geomops"
FORWARD, BOTH = "forward", "forward+backward"


@dataclass
class Problem:
    inputs: list
    # Implementation name -> a function that prepares it, untimed, and returns what is called on the inputs.
    prepare: dict
    # The least work of a forward, and of a backward: (bytes moved, matmul FLOPs).
    floor: tuple = ((0, 0), (0, 0))
    # (a peer's result, ours) -> an error. The default is the relative norm of the difference.
    error: Callable | None = None
    tolerance: float = 1e-4


@dataclass
class Work:
    op: str
    name: str
    peers: tuple
    # The pass -> the speed-up over the best peer that the project aims for on CPU.
    targets: dict
    setup: Callable[[], Problem]
    input: str = "generated"
    forward_only: tuple = ()  # Peers that have no backward.
    cpu_only: tuple = field(default=())
    small: bool = False  # On CUDA, also timed under a CUDA graph.

    def implementations(self, passes, device):
        unable = (
            *(self.forward_only if passes == BOTH else ()),
            *(self.cpu_only if device == "cuda" else ()),
        )
        return [OURS, *(peer for peer in self.peers if peer not in unable)]


def nbytes(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)
