"""Builds a run, checks our result against each peer's, and then times them all."""

import functools
import importlib.metadata
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from . import measure
from .case import BOTH, OURS, Peer
from .checks import relative_error, worst
from .setting import Setting

ROUNDED_TOLERANCE = 5e-2  # bfloat16 also rounds parameters and results.
SLOW_SECONDS = 1  # A peer that takes longer is timed by the call that is checked, and not called again.


@dataclass
class Side:
    """Ours or a peer. One that did not run has a note, and no step."""

    name: str
    note: str = ""
    step: Callable | None = None  # inputs -> the result, then any gradients
    inputs: list | None = None
    peer: Peer | None = None
    error: float = math.nan
    seconds: float = 0.0  # Of the first call, if that can count as a timing.
    peak_bytes: float = math.nan


def transposed(x):
    """The same values, with the first axis the fastest in memory."""
    axes = tuple(range(x.dim()))[::-1]
    return x.permute(axes).contiguous().permute(axes)


def step_of(function, passes, parameters, upstreams):
    """`upstreams` holds the gradients that enter a backward. Ours runs first, so no peer pays for drawing one."""
    if passes != BOTH:
        return lambda inputs: [function(*inputs)]

    def step(inputs):
        result = function(*inputs)
        kind = result.shape, result.dtype
        if kind not in upstreams:
            drawn = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
            upstreams[kind] = drawn.bfloat16().to(result)
        leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
        return [result.detach(), *torch.autograd.grad(result, leaves, upstreams[kind])]

    return step


def tensors_in(result):
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


class Trial:
    """A run with its problem built. `without` leaves out a peer by name, all "compiled" ones, or the "others"."""

    def __init__(self, run, device="cpu", folder=None, everything=False, without=None):
        self.run, self.everything, self.without = run, everything, without
        self.setting = Setting(device, run.variant.dtype, folder)
        self.problem = self.build(self.setting)
        self.inputs = list(map(self.as_input, self.problem.inputs))
        self.is_rounded = run.variant.dtype == torch.bfloat16
        self.sides, self.upstreams = [], {}

    def build(self, setting):
        torch.manual_seed(0)
        problem = self.run.case.build(setting, *self.run.size)
        for parameter in problem.parameters:
            parameter.requires_grad_(self.run.passes == BOTH)
        return problem

    def as_input(self, x):
        x = self.setting.put(x.detach())
        if not x.is_floating_point():
            return x
        return (transposed(x) if self.run.variant.strided else x).requires_grad_(self.run.passes == BOTH)

    def peers(self, problem):
        """The peers that apply to this run, each with the reason why it is missing, if it is."""
        for name, peer in problem.peers.items():
            peer = peer if isinstance(peer, Peer) else Peer(lambda peer=peer: peer)
            cannot = self.setting.device not in peer.devices or (
                self.run.passes == BOTH and not peer.backward
            )
            if cannot or (peer.compiled and self.run.role == "tiny"):
                continue
            if self.without in (*name.split(", "), "compiled" if peer.compiled else "others"):
                peer = replace(peer, absent="left out")
            elif (
                peer.costly
                and self.setting.device == "cpu"
                and not (self.everything or self.run.variant.compiled)
            ):
                peer = replace(peer, absent="only with --all")
            yield name, peer

    def compiles(self):
        return self.run.variant.compiled or any(
            p.compiled and not p.absent for _, p in self.peers(self.problem)
        )

    def first_call(self, name, peer, problem, inputs):
        """The side, and its result and gradients."""
        if peer.absent:
            return Side(name, peer.absent), None
        try:
            step = step_of(peer.prepare(), self.run.passes, problem.parameters, self.upstreams)
        except ImportError:
            if name == OURS:
                raise
            return Side(name, "not installed"), None
        side, found = Side(name, "", step, [x.cpu() for x in inputs] if peer.host else inputs, peer), []

        def call():
            modules, start = len(sys.modules), time.perf_counter()
            found.extend(side.step(side.inputs))
            # A call that compiles, imports or only queues work on a card is no timing.
            if not peer.compiled and len(sys.modules) == modules and self.setting.device == "cpu":
                side.seconds = time.perf_counter() - start

        try:
            side.peak_bytes = measure.peak_extra_bytes(call, self.setting.device)
        except Exception as error:
            if not (peer.compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException)):
                raise
            warnings.warn(f"{name} does not compile: {error}", stacklevel=1)
            return Side(name, "does not compile"), None
        return side, found

    def results(self):
        """Calls each side once. Yields ours, and then each (side, result) that ours must agree with."""
        problem, ours = self.problem, self.problem.ours
        if self.compiles():
            torch.compiler.reset()
        if self.run.variant.compiled:
            ours = torch.compile(lambda *x: problem.ours(*x), fullgraph=True, dynamic=False)
        judge, wide = problem, self.inputs
        if self.is_rounded:
            # Plain formulas lose their digits in bfloat16, so the check runs them in float32 on the same numbers.
            judge = self.build(replace(self.setting, dtype=torch.float32))
            wide = [
                x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
                for x in wide
            ]
        self.sides, judges = [], dict(self.peers(judge))
        for name, peer in (OURS, Peer(lambda: ours)), *self.peers(problem):
            side, found = self.first_call(name, peer, problem, self.inputs)
            self.sides.append(side)
            if found and name != OURS and self.is_rounded:
                found = None if peer.compiled else self.first_call(name, judges[name], judge, wide)[1]
            if found:
                yield side, found
        if problem.expected:
            yield self.first_call("expected", Peer(lambda: problem.expected), problem, wide)

    def disagreement(self, side, theirs, ours):
        problem, least = self.problem, ROUNDED_TOLERANCE * self.is_rounded
        check, tolerance, for_gradients = (
            (relative_error, 1e-4, 1e-3)
            if side.name == "expected"
            else (problem.check, problem.tolerance, problem.gradient_tolerance)
        )
        side.error = check(theirs[0], ours[0])
        if not side.error <= max(tolerance, least):
            return f"the result is {side.error:.3g} off {side.name}'s"
        if len(ours) > 1 and for_gradients is not None:
            error = worst(*map(relative_error, theirs[1:], ours[1:]))
            if not error <= max(for_gradients, least):
                return f"a gradient is {error:.3g} off {side.name}'s"
        return None

    def compare(self, ours, others):
        """Raises an AssertionError unless our result and gradients pass every check."""
        assert not any(x.isnan().any() for x in tensors_in(ours)), "geomops gave a NaN"
        if self.problem.verify and not self.is_rounded:
            self.problem.verify(ours[0])
        is_confirmed = self.without == "others"  # Such a run only fills the cache.
        for side, theirs in others:
            fault = self.disagreement(side, theirs, ours)
            if fault and side.peer.compiled and is_confirmed:
                # Inductor miscompiles a few formulas. Another peer agrees with ours, so this one is wrong.
                warnings.warn(f"{self.run.id}: {fault}", stacklevel=1)
                side.step, side.note = None, "its result is wrong"
            else:
                assert not fault, fault
                is_confirmed = True

    def check(self):
        results = self.results()
        self.compare(next(results)[1], results)

    def limits(self):
        floor, device, threads = self.problem.floor, self.setting.device, torch.get_num_threads()
        passes = floor[: 2 if self.run.passes == BOTH else 1]
        moved, flops = (sum(each[part] for each in passes) for part in (0, 1))
        bandwidth = measure.copy_bandwidth(device, threads)
        dtype = self.setting.dtype if flops else torch.float32
        rate = measure.matmul_rate(device, dtype, threads)
        # Bytes are counted from the inputs as the case made them, in float32.
        moved *= self.setting.dtype.itemsize / 4
        return {
            "floor_ms": max(moved / bandwidth, flops / rate) * 1e3 or math.nan,
            "copy_gb_per_s": bandwidth / 1e9,
            "matmul_gflop_per_s": rate / 1e9,
        }

    def timed(self, launch, budget):
        """A side's name -> its seconds per call in each round."""
        device, calls, times = self.setting.device, {}, {}
        for side in self.sides:
            if side.step is None or (launch == "graph" and side.peer.host):
                continue
            if side.name != OURS and side.seconds > SLOW_SECONDS:
                times[side.name] = [side.seconds]
                continue
            feed = measure.rotated(side.inputs, "cpu" if side.peer.host else device)
            call = functools.partial(lambda step, feed: step(next(feed)) and None, side.step, feed)
            if launch == "eager" and side.seconds <= budget:  # A short first call also allocates caches.
                side.peak_bytes = measure.peak_extra_bytes(call, device)
            calls[side.name] = measure.as_cuda_graph(call) if launch == "graph" else call
        return times | measure.take_turns(calls, device, budget)

    def rows(self, budget):
        """Times the sides that `check` has called. A budget of zero only rehearses."""
        launches = ["eager", "graph"] if self.problem.graph and self.setting.device == "cuda" else ["eager"]
        common = dict(zip(("case", "size", "variant", "pass"), self.run.key, strict=True))
        common |= {"family": self.run.case.family, "role": self.run.role, "threads": torch.get_num_threads()}
        common |= {"meshes": " ".join(sorted(self.setting.used)), **(self.limits() if budget else {})}
        for launch in launches:
            times = self.timed(launch, budget)
            for side in self.sides:
                row = common | {"launch": launch, "implementation": side.name, "note": side.note}
                if found := times.get(side.name):
                    low, median, high = statistics.quantiles(found * 2, method="inclusive")
                    row |= {"median_ms": median * 1e3, "q1_ms": low * 1e3, "q3_ms": high * 1e3}
                    row |= {"rounds": len(found), "error": side.error, "peak_mb": side.peak_bytes / 1e6}
                    row["version"] = version_of(side.name)
                if found or side.note:
                    yield row


@functools.cache
def version_of(implementation):
    """A peer's name starts with that of its package, if it has one."""
    try:
        return importlib.metadata.version(implementation.replace(",", " ").split()[0])
    except importlib.metadata.PackageNotFoundError:
        return ""
