"""Time the four core ops with gradients, check them against the reference, and save a picture."""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

import geomops
from geomops.io.writing import write_whole
from geomops.plot import new_figure, plot_field, plot_mesh
from geomops.shapes import blob

from .info import cpu_backend

Call = Callable[..., Tensor]
_BRUTE_FORCE_PAIRS = 1_000_000
_TOLERANCE = 1e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "mesh", type=Path, nargs="?", metavar="MESH", help="a mesh file (default: a generated shape)"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("demo.png"), help="the picture (default demo.png)"
    )


def _step(call: Call, api: ModuleType, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and the gradients of one forward and backward."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = call(api, *leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, output.detach())]


def _seconds(call: Call, inputs: Sequence[Tensor]) -> float:
    best, deadline = math.inf, time.perf_counter() + 0.2
    while (start := time.perf_counter()) < deadline or best == math.inf:
        _step(call, geomops, inputs)[0].flatten()[0].item()  # Reading a value waits for the GPU.
        best = min(best, time.perf_counter() - start)
    return best


def _report(name: str, size: str, call: Call, batch: Tensor, *shared: Tensor, checked: int = 2) -> float:
    """Times the whole batch. The reference is slow, so it checks only the first items."""
    sample = batch[:checked], *shared
    exact = _step(call, geomops.reference, [x.double() for x in sample])
    pairs = zip(_step(call, geomops, sample), exact, strict=True)
    error = float(torch.stack([(mine - theirs).norm() / theirs.norm() for mine, theirs in pairs]).max())
    print(f"{name:13}{size:32}{_seconds(call, (batch, *shared)) * 1e3:9.2f}{error:10.1e}", flush=True)
    return error


def _reference_distance(sdf: geomops.MeshSDF, points: Tensor, vertices: Tensor, faces: Tensor) -> Tensor:
    """Faces that tie for the closest give different gradients, all right, so this follows the kernel's choice."""
    exact = geomops.reference.mesh_sdf(points.detach(), vertices.detach(), faces)
    corners = vertices[faces[sdf.closest(points.detach().float()).face]]
    triangle = torch.arange(3, device=faces.device).view(1, 3)
    chosen = geomops.reference.mesh_sdf(points.unsqueeze(1), corners, triangle, signed=False).squeeze(1)
    return exact + exact.sign() * (chosen - chosen.detach())


def _draw(
    path: Path, vertices: Tensor, faces: Tensor, topology: geomops.Topology, spirals: geomops.Spirals
) -> None:
    figure = new_figure(2, 2)
    heat, rough, spread, field = figure.subplots(2, 2).flat
    pixels = geomops.Grid(0, 47, (48, 48)).points().flip(-1)
    logits = 9 * torch.exp(-(pixels - torch.tensor([30.4, 17.7])).square().sum(-1) / 30) + 0.5 * torch.randn(
        48, 48
    )
    x, y = geomops.soft_argmax(logits, 2, debias=True).tolist()
    heat.imshow(logits, cmap="magma")
    heat.plot(x, y, "c+", markersize=14)
    heat.set_title(f"soft_argmax: ({x:.1f}, {y:.1f})")
    plot_mesh(vertices, faces, geomops.laplacian(vertices, topology).norm(dim=1), ax=rough).set_title(
        "laplacian: |Lv|"
    )
    impulses = (torch.rand(len(vertices), 1) < 0.02).to(vertices)
    for _ in range(3):
        impulses = geomops.spiral_conv(impulses, spirals, vertices.new_full((1, 9), 1 / 9))
    plot_mesh(vertices, faces, impulses[:, 0], ax=spread).set_title("spiral_conv: blurred impulses")
    grid = geomops.Grid.around(vertices, 128)
    plot_field(geomops.sample_grid(geomops.MeshSDF(vertices, faces), grid), grid, ax=field).set_title(
        "mesh_sdf: a slice"
    )
    with write_whole(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")


def run(options: argparse.Namespace) -> None:
    if options.mesh and options.mesh.resolve() == options.output.resolve():
        raise ValueError("MESH and --output must be different files")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vertices, faces = geomops.load_mesh(options.mesh, dtype=torch.float64) if options.mesh else blob()
    vertices, faces = (vertices - vertices.mean(0)).float().to(device), faces.to(device)
    count, kernels = len(vertices), "GPU" if device == "cuda" else cpu_backend()
    topology = geomops.Topology(faces, count)
    spirals = geomops.Spirals(geomops.spiral_indices(vertices, faces, 9, order="nearest"))
    batch, queries = max(min(32, 100_000 // count), 1), max(_BRUTE_FORCE_PAIRS // len(faces), 4)
    sdf = geomops.MeshSDF(vertices, faces)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    def distance(api: ModuleType, points: Tensor, positions: Tensor) -> Tensor:
        if api is geomops:
            return sdf.update(positions)(points)
        return _reference_distance(sdf, points, positions, faces)

    print(
        f"{count:,} vertices and {len(faces):,} faces, on the {kernels} kernels with {torch.get_num_threads()} threads."
    )
    print("Forward+backward in float32. The error is relative to the reference in float64.\n")
    print(f"{'op':13}{'size':32}{'ms':>9}{'error':>10}")
    errors = [
        _report(
            "soft_argmax",
            "32 x 17 maps of 64 x 48",
            lambda api, x: api.soft_argmax(x, 2),
            3 * normal(32, 17, 64, 48),
        ),
        _report(
            "laplacian", f"{batch} meshes", lambda api, x: api.laplacian(x, topology), normal(batch, count, 3)
        ),
        _report(
            "spiral_conv",
            f"{batch} meshes, 32 to 32 channels",
            lambda api, x, weight: api.spiral_conv(x, spirals, weight, activation="elu"),
            normal(batch, count, 32),
            normal(32, 9 * 32) / 17,
        ),
        _report(
            "mesh_sdf",
            "100,000 points",
            distance,
            normal(100_000, 3) * vertices.std(),
            vertices,
            checked=queries,
        ),
    ]
    _draw(options.output, vertices, faces, topology, spirals)
    print(f"\nSaved {options.output}. docs/benchmarks.md times each op beside its fastest peer.")
    if not all(error < _TOLERANCE for error in errors):
        raise ValueError(f"an op differs from the reference by more than {_TOLERANCE}")
