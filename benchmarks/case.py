"""What a file in benchmarks/cases/<family>/ uses to describe its cases."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import torch

from .checks import relative_error

OURS = "geomops"
FORWARD, BOTH = "forward", "forward+backward"


@dataclass(frozen=True)
class Variant:
    """Another way to run one size."""

    dtype: torch.dtype = torch.float32
    strided: bool = False
    threads: int | None = None
    compiled: bool = False  # Whether ours runs under torch.compile.


VARIANTS = {
    "float64": Variant(dtype=torch.float64),
    "bfloat16": Variant(dtype=torch.bfloat16),
    "strided": Variant(strided=True),
    "1 thread": Variant(threads=1),
    "compiled": Variant(compiled=True),
}
UNCOMPILED = tuple(name for name in VARIANTS if name != "compiled")


@dataclass
class Case:
    """One job at several sizes. A size is a tuple: the arguments of `build` after the setting.

    Attributes:
        name: starts with the public name that the case covers, or with "job:" for a whole job.
        label: a format string for a size. By default its numbers are joined by "×".
        tiny: the smallest size, which the test suite also runs.
        sizes: the sizes of a default run. The page shows the first. If empty, `odd` takes its place.
        odd: a middling size that is divisible by little, at which `--all` runs each of `variants`.
        more: further sizes for `--all`.
        gpu: the sizes on CUDA, where a case without any does not run.
        passes: those of a default run. `--all` adds the forward to forward+backward.
        also: variants of the first size in a default run, such as "compiled".
        gpu_also: variants of every size on CUDA.
    """

    name: str
    label: str | None = None
    _: KW_ONLY
    tiny: tuple
    sizes: list = field(default_factory=list)
    odd: tuple | None = None
    more: list = field(default_factory=list)
    gpu: list = field(default_factory=list)
    passes: tuple = (BOTH,)
    variants: tuple = tuple(VARIANTS)
    also: tuple = ()
    gpu_also: tuple = ()
    build: Callable | None = None
    family: str = ""

    def size_name(self, size):
        return self.label.format(*map(words, size)) if self.label else words(size)


DECLARED = []


def case(*arguments, **options):
    """Declares a Case. It decorates a function from (setting, *size) to a Problem, and can be stacked."""

    def declare(build):
        DECLARED.append(Case(*arguments, **options, build=build))
        return build

    return declare


def words(value):
    if isinstance(value, tuple):
        return " × ".join(map(words, value))
    return f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Peer:
    """A peer that needs more than a function of the inputs.

    Attributes:
        prepare: imports and builds, untimed, and returns that function. An ImportError shows the peer as missing.
        backward: False leaves it out of forward+backward.
        host: it gets its inputs in host memory.
        devices: the devices of the runs that it joins.
        compiled: its first call compiles, so that call is never timed, and tiny sizes leave it out.
        costly: it takes long and does not win on CPU, where only `--all` and a compiled run of ours have it.
        absent: why it cannot run at all.
    """

    prepare: Callable | None = None
    backward: bool = True
    host: bool = False
    devices: tuple = ("cpu", "cuda")
    compiled: bool = False
    costly: bool = False
    absent: str = ""


def library(prepare, *arguments, **options):
    """A library outside PyTorch, with no backward. `prepare(*arguments)` returns the function to time."""
    defaults = {"backward": False, "host": True, "devices": ("cpu",)}
    return Peer(functools.partial(prepare, *arguments), **defaults | options)


def compiled(function, **options):
    return Peer(lambda: torch.compile(lambda *x: function(*x), dynamic=False), compiled=True, **options)


def plain(function, **options):
    """A formula in PyTorch as two peers, without and with torch.compile."""
    return {"eager": function, "compiled": compiled(function, **options)}


@dataclass
class Problem:
    """One size of a case, ready to run.

    Attributes:
        inputs: tensors. The harness sets their device, and the dtype and layout of the floating ones.
        ours: a function of the inputs.
        peers: a name -> a function of the inputs, or a Peer. No peer calls geomops, its references included.
        parameters: those of a module, which also get gradients.
        check: (a peer's result, ours) -> an error, which must not exceed `tolerance`.
        gradient_tolerance: for the relative error of each gradient. None where a peer draws other samples.
        expected: an untimed function of the inputs, whose result and gradients ours must equal.
        verify: an untimed function that asserts something of our result.
        floor: the least work of a forward, and of a backward, each as (bytes moved, matmul FLOPs).
        graph: on CUDA, also time it under a CUDA graph.
    """

    inputs: list
    ours: Callable
    peers: dict
    _: KW_ONLY
    parameters: list = field(default_factory=list)
    check: Callable = relative_error
    tolerance: float = 1e-4
    gradient_tolerance: float | None = 1e-3
    expected: Callable | None = None
    verify: Callable | None = None
    floor: tuple = ()
    graph: bool = False


def nbytes(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def traffic(inputs, result_bytes=0):
    """The floor of an op that reads its inputs and writes its result once, and so does its backward."""
    return (nbytes(*inputs) + result_bytes, 0), (2 * nbytes(*inputs) + result_bytes, 0)
