"""Threads, workers, ranks, long runs and interrupts."""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import geomops
from geomops.shapes import blob

from .cases import CASES
from .support import assert_close, with_gradients


class Everything(geomops.nn.PreparedModule):
    """Each kind of prepared object, for a mesh that depends on `seed`."""

    def __init__(self, seed=0):
        super().__init__()
        vertices, faces = blob(2)
        order = torch.randperm(len(vertices), generator=torch.Generator().manual_seed(seed))
        self.rest, faces = vertices[order], order.argsort()[faces]
        self.topology, self.sdf = geomops.Topology(faces), geomops.MeshSDF(self.rest, faces)
        self.matrix = geomops.LaplacianMatrix(self.topology, weights="cotangent", vertices=self.rest)
        self.conv = geomops.nn.SpiralConv(3, 3, geomops.spiral_indices(self.rest, faces, 7, order="nearest"))
        self.pool = geomops.nn.MeshPool(self.matrix.to_sparse_csr())

    def forward(self, x):
        return self.sdf(self.pool(self.conv(x)) + self.matrix(x) + geomops.laplacian(x, self.topology))


class Samples(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.model((self.model.rest * (1 + index)).expand(200, -1, -1)).detach()


def test_python_threads_share_prepared_objects(threads):
    jobs = [(case.function(), case.make((40,))) for case in CASES if case.main]
    jobs.append((Everything().double().conv, [torch.randn(50, 162, 3, dtype=torch.float64)]))
    jobs.append((geomops.MeshSDF(*blob(3)), [torch.randn(20_000, 3)]))
    expected = [with_gradients(*job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: with_gradients(*job), [job for job in jobs for _ in range(8)]))
    assert_close(found, [result for result in expected for _ in range(8)], 1e-6)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start, threads):
    samples = Samples(Everything())
    expected = [samples[i] for i in range(4)]  # Starts the parent's thread pool before the fork.
    assert_close(
        list(DataLoader(samples, None, num_workers=2, multiprocessing_context=start, timeout=120)), expected
    )


def test_a_plain_fork_after_a_threaded_call():
    code = """if True:
        import os, signal, torch, geomops
        torch.set_num_threads(3)
        vertices, faces = geomops.icosphere(5)
        work = lambda: geomops.laplacian(vertices.repeat(20, 1, 1), geomops.Topology(faces)).abs().sum()
        expected = work()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if torch.allclose(work(), expected) else 1)
        print(os.wait()[1], torch.get_num_threads())
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.stdout == "0 3\n", done.stderr


def test_half_leaves_prepared_data_alone():
    model = Everything()
    halved, x = copy.deepcopy(model).half(), torch.randn(162, 3)
    assert_close(
        (halved.pool(x), halved.matrix(x), halved.sdf(x)), (model.pool(x), model.matrix(x), model.sdf(x)), 0
    )
    assert list(halved.state_dict()) == ["conv.layer.weight", "conv.layer.bias"]


def rank_results(rank, folder, samples):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = Everything(seed=rank)
    torch.nn.parallel.DistributedDataParallel(model)(model.rest).square().mean().backward()
    fits = [
        geomops.PCA.fit_batches(x.tensor_split([70])[rank].split(50), 4, distributed=True).components
        for x in samples
    ]
    torch.save([model.conv.layer.weight.grad, *fits], f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_with_their_own_meshes_match_one_process(tmp_path):
    samples = [torch.randn(200, size) / torch.arange(1, size + 1) for size in (30, 900)]
    samples += [x.double() + 1e7 * torch.randn(200, 1) for x in samples]  # Beside a huge first component.
    torch.multiprocessing.spawn(rank_results, (tmp_path, samples), nprocs=2)
    torch.manual_seed(0)
    models = Everything(seed=0), Everything(seed=1)
    models[1].conv.layer = models[0].conv.layer
    sum(model(model.rest).square().mean() / 2 for model in models).backward()
    expected = [models[0].conv.layer.weight.grad, *(geomops.PCA.fit(x, 4).components for x in samples)]
    for rank in 0, 1:
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_ten_thousand_steps():
    model, resident = Everything(), []
    gc.disable()  # A reference cycle would hold each step's tensors.
    try:
        for step in range(10_000):
            x = (model.rest * 1.1).requires_grad_()
            model.sdf.update(x)
            geomops.soft_argmax(model(x), 1, beta=1 + step / 1e4).backward()
            if step in (1000, 9999):
                resident.append(
                    int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
                )
    finally:
        gc.enable()
    assert resident[1] - resident[0] < 4e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_backward_of_a_grid_needs_little_more_memory_than_its_values():
    code = """
import torch, geomops
from benchmarks.measure import peak_extra_bytes
torch.set_num_threads(1)
nn = torch.nn
network = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
def step(side):
    geomops.sample_grid(network, geomops.Grid(-1, 1, (side,) * 3), recompute=True).sum().backward()
step(64)
print(peak_extra_bytes(lambda: step(180), "cpu"))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    assert float(done.stdout) < 3.5e8  # The activations of all nodes are 1.5e9 bytes.


def test_ctrl_c_stops_a_long_grid_job():
    slabs = []

    class Counting(geomops.MeshSDF):
        def on_lattice(self, *axes):
            slabs.append(threading.Timer(0, os.kill, (os.getpid(), signal.SIGINT)))
            if len(slabs) == 1:
                slabs[0].start()
            return super().on_lattice(*axes)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            geomops.sample_grid(Counting(*blob(3)), geomops.Grid(-1, 1, (512, 512, 512)))
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(slabs) <= 2
