"""The rehearsal device notices a planted fault of each kind, and accepts the same code without it."""

import copy
import ctypes
import io
import math
import types

import pytest
import torch

import geomops
from geomops._runtime import native

from .rehearsal import DeviceFault
from .rehearsal.device import STREAM, CudaModule, launches
from .support import forbid_synchronisation

triton = pytest.importorskip("triton")
tl = triton.language


def on_card(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


MIXED = {
    "add": lambda x, host: x + host,
    "product": lambda x, host: x @ host,
    "out": lambda x, host: torch.neg(x, out=host),
    "stack": lambda x, host: torch.stack([x[0], host[0]]),
    "index": lambda x, host: host[x.long()],
    "generator": lambda x, host: x.uniform_(generator=torch.Generator(host.device)),
}


@pytest.mark.parametrize("use", MIXED)
def test_mixed_devices_raise(gpu, use):
    MIXED[use](on_card(0, 1), on_card(1, 2))
    with pytest.raises(RuntimeError, match="device"):
        MIXED[use](on_card(0, 1), torch.ones(2))


WAITS = {
    "item": (lambda x: x[0].item(), lambda x: x[0] + torch.tensor(1.0)),
    "to-host": (lambda x: x.cpu(), lambda x: x.double()),
    "from-host": (lambda x: x.new_tensor([1.0]), lambda x: x.new_ones(1)),
    "mask": (lambda x: x[x > 0], lambda x: x.masked_fill(x > 0, 0)),
    "list-index": (lambda x: x[[0]], lambda x: x[x.long()]),
    "put": (lambda x: x.__setitem__(x.long(), 1.0), lambda x: x.__setitem__(x > 0, 1.0)),
    "repeat": (
        lambda x: torch.repeat_interleave(x.long()),
        lambda x: torch.repeat_interleave(x.long(), output_size=1),
    ),
    "backward": (
        lambda x: x.requires_grad_().prod().backward(),
        lambda x: x.requires_grad_().sum().backward(),
    ),
}


@pytest.mark.parametrize("use", WAITS)
def test_a_hidden_synchronisation_raises(gpu, use):
    (waits, does_not_wait), first, second = WAITS[use], on_card(0, 1), on_card(0, 1)
    with forbid_synchronisation():
        does_not_wait(first)
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            waits(second)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_tensors_are_copied_and_saved(gpu):
    x, file = on_card(1, 2, 3)[1:], io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for copied in (
        copy.deepcopy(x),
        torch.load(file),
        x.to_sparse().to_dense(),
        x.diag().to_sparse_csr().values(),
    ):
        assert copied.is_cuda and copied.tolist() == [2, 3]


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def test_a_graph_repeats_the_work_on_the_card_alone(gpu):
    x, factors = on_card(0, 0, 1), [2]

    def step():
        return geomops.axis_angle_to_matrix(x * factors[0]).sort().values

    step()
    graph, result = captured(step)
    x.add_(1)
    expected, factors[0] = step(), 3
    graph.replay()
    assert torch.equal(result, expected)


def test_a_graph_refuses_the_host_and_freed_memory(rehearsed):
    held = [on_card(1, 2)]
    for use_of_host in held[0].tolist, lambda: torch.ones(2).to("cuda", non_blocking=True):
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            captured(use_of_host)
    graph, result = captured(lambda: held[0] + 1)
    assert result.isnan().all()
    graph.replay()
    assert result.tolist() == [2, 3]
    held.clear()
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_launches_are_listed(rehearsed):
    x = on_card(0, 0, 1)
    with launches() as names:
        geomops.axis_angle_to_matrix(x.view(1, 3)[0].neg())
    assert names == ["aten::neg", "convert_joints"]


def test_new_memory_is_poisoned(rehearsed):
    assert torch.empty(5, device="cuda").isnan().all()


@triton.jit
def _copy(source, target, count, SOURCE_STEP: tl.constexpr = 4, TARGET_STEP: tl.constexpr = 4):
    lane, program = tl.arange(0, 4), tl.program_id(0)
    live = program * 4 + lane < count
    values = tl.load(source + program * SOURCE_STEP + lane, live, other=0)
    tl.store(target + program * TARGET_STEP + lane, values, live)


def test_a_host_pointer_in_a_kernel_raises(rehearsed):
    with pytest.raises(DeviceFault, match="host pointer"):
        _copy[(1,)](on_card(1, 2), torch.empty(2), 2)
    with pytest.raises(DeviceFault, match="host pointer"):
        native.run_cuda("convert_joints", on_card(0, 0, 1), torch.empty(3, 3))


def test_an_access_out_of_bounds_raises(rehearsed):
    long, short = torch.arange(7.0, device="cuda"), torch.zeros(7, device="cuda")[:6]
    _copy[(2,)](long, short, 6)
    assert short.tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(DeviceFault, match="store is out of bounds"):
        _copy[(2,)](long, short, 7)
    with pytest.raises(DeviceFault, match="load is out of bounds"):
        _copy[(2,)](short, long, 7)


def test_a_cuda_kernel_that_writes_out_of_bounds_raises(rehearsed):
    def fill(threads, device, stream, target, count):
        ctypes.memset(target.data_ptr(), 0, count * target.itemsize)

    module, target = CudaModule(types.SimpleNamespace(fill=fill)), on_card(1, 2).neg()
    module.fill(1, 0, STREAM, target, 2)
    assert not target.any()
    with pytest.raises(DeviceFault, match="store is out of bounds"):
        module.fill(1, 0, STREAM, target, 3)


def test_a_race_between_programs_raises(rehearsed):
    x = torch.arange(12.0, device="cuda")
    _copy[(3,)](x, x, 12)
    with pytest.raises(DeviceFault, match="store meets another's store"):
        _copy[(2,)](x, x.clone(), 8, TARGET_STEP=3)
    with pytest.raises(DeviceFault, match="load meets another's store"):
        _copy[(2,)](x, x[4:], 8)
    with pytest.raises(DeviceFault, match="store meets another's load"):
        _copy[(2,)](x[4:], x, 8)


@triton.jit
def _reverse_twice(x, scratch, BARRIER: tl.constexpr, LANES_PER_ADDRESS: tl.constexpr = 1):
    lane = tl.arange(0, 4)
    tl.store(scratch + (3 - lane) // LANES_PER_ADDRESS, tl.load(x + lane))
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + 3 - lane, tl.load(scratch + lane))


def test_a_race_between_threads_raises(rehearsed):
    x, scratch = on_card(1, 2, 3, 4), on_card(0, 0, 0, 0)
    _reverse_twice[(1,)](x, scratch, BARRIER=True)
    assert x.tolist() == scratch.tolist()[::-1] == [1, 2, 3, 4]
    with pytest.raises(DeviceFault, match="debug_barrier"):
        _reverse_twice[(1,)](x, scratch, BARRIER=False)
    with pytest.raises(DeviceFault, match="different values to one address"):
        _reverse_twice[(1,)](x, scratch, BARRIER=True, LANES_PER_ADDRESS=2)


@triton.jit
def _last_program_sums(parts, finished, total, ORDER: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.program_id(0) + 1)
    if tl.atomic_add(finished, 1, sem=ORDER) == 3:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 4))))


def test_only_a_release_and_an_acquire_order_programs(rehearsed):
    parts, finished, total = torch.zeros(6, dtype=torch.int32, device="cuda").split([4, 1, 1])
    with pytest.raises(DeviceFault, match="load meets another's store"):
        _last_program_sums[(4,)](parts, finished, total, ORDER="relaxed")
    _last_program_sums[(4,)](parts, finished.zero_(), total, ORDER="acq_rel")
    assert total == 10


@triton.jit
def _largest(x, largest, clamped):
    values = tl.load(x + tl.arange(0, 2))
    tl.store(largest, tl.max(values))
    tl.store(clamped + tl.arange(0, 2), tl.minimum(tl.maximum(values, 2.0), 3.0))


def test_max_ignores_nan(gpu):
    largest, clamped = on_card(0), on_card(0, 0)
    _largest[(1,)](on_card(math.nan, 1), largest, clamped)
    assert (largest.tolist(), clamped.tolist()) == ([1], [2, 2])


@triton.jit
def _total(x, total, count, OTHER: tl.constexpr):
    lane = tl.arange(0, 4)
    tl.store(total, tl.sum(tl.load(x + lane, lane < count, other=OTHER)))


def test_masked_lanes_hold_garbage_unless_given_a_value(rehearsed):
    total = on_card(0)
    _total[(1,)](on_card(1, 2), total, 2, OTHER=0.0)
    assert total == 3
    _total[(1,)](on_card(1, 2), total, 2, OTHER=None)
    assert total.isnan()


@triton.jit
def _store_numbers(target, single, double: tl.float64):
    tl.store(target, single)
    tl.store(target + 1, double)


def test_a_float_argument_is_single_unless_annotated(gpu):
    target = on_card(0, 0, dtype=torch.float64)
    _store_numbers[(1,)](target, 0.1, 0.1)
    assert target.tolist() == [torch.tensor(0.1).item(), 0.1]


@triton.jit
def _products(x, squares, product):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    values = tl.load(x + places)
    tl.store(squares + places, -values * values)
    tl.store(product + places, tl.dot(values, values))


def test_bfloat16_and_tf32_round_as_on_a_card(gpu):
    x = torch.randn(16, 16, device="cuda")
    for values, least, most in (x.bfloat16(), 0, 1e-6), (x, 1e-4, 2e-3):
        squares, product = torch.empty_like(values), torch.empty_like(x)
        _products[(1,)](values, squares, product)
        exact = values.double() @ values.double()
        assert torch.equal(squares, -values * values)
        assert least <= (product - exact).norm() / exact.norm() < most
