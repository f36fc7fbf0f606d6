"""How an op presents itself to the contract suite."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import geomops

from .support import Calls, with_gradients


@dataclass(frozen=True)
class Case:
    op: str  # Its name under torch.ops.geomops.
    variant: str
    # Batch shape -> the floating inputs, in float64 on CPU.
    inputs: Callable
    # (geomops or geomops.reference, what `prepare` gave, *inputs) -> outputs.
    call: Callable
    prepare: Callable = lambda: None
    # The kernels of a forward and backward, if they are not `op` and `op`_backward.
    kernels: tuple = ()
    # How many leading inputs carry the batch shape. The default is all.
    batched: int | None = None
    # The power of a change of length unit in each input, and in each output.
    units: tuple | None = None
    # Whether the output is one number for the whole batch.
    reduces: bool = False
    # Whether its GPU kernels are CUDA C++ rather than Triton.
    cuda_module: bool = False
    # Whether it has GPU kernels of its own, or leaves that work to torch.
    gpu_kernels: bool = True
    # Inductor takes seconds per graph, so it compiles one case of each op.
    main: bool = False

    @property
    def id(self):
        return f"{self.op}-{self.variant}"

    @property
    def is_prepared(self):
        """False for a case that is given bare indices, which each call may have to prepare on the host."""
        prepared = self.prepare()
        return not isinstance(prepared, torch.Tensor) or prepared.is_floating_point()

    def make(self, batch=(2,), dtype=torch.float64, device="cpu"):
        return [x.to(device, dtype) for x in self.inputs(batch)]

    def prepared(self, device="cpu"):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(2)
            prepared = self.prepare()
        return None if prepared is None else prepared.to(device)

    def function(self, device="cpu"):
        prepared = self.prepared(device)
        return lambda *inputs: self.call(geomops, prepared, *inputs)

    def reference(self):
        prepared = self.prepared()
        return lambda *inputs: self.call(geomops.reference, prepared, *inputs)


def for_cases(condition=lambda case: True, usual=lambda case: True):
    """Runs a test once for each case that meets the condition. Only `make test-all` runs those that are not usual."""
    from .cases import CASES  # That module imports this one.

    chosen = [
        pytest.param(case, id=case.id, marks=() if usual(case) else pytest.mark.exhaustive)
        for case in CASES
        if condition(case)
    ]
    return pytest.mark.parametrize("case", chosen)


def dispatched_calls(case, device):
    function, inputs = case.function(device), case.make(dtype=torch.float32, device=device)
    with Calls() as calls:
        with_gradients(function, inputs)
    assert getattr(torch.ops.geomops, case.op).default in calls.seen
    return calls.seen


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)
