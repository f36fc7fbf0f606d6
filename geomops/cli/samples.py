"""Draw signed distance samples of a mesh, or of each mesh in a folder, to train a network on."""

import argparse
import contextlib
import datetime
import hashlib
import json
import os
import signal
import sys
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.memory import check_memory
from geomops._runtime.optional import optional_module
from geomops.fields.mesh_sdf import MeshSDF
from geomops.io.meshes import load_mesh
from geomops.io.writing import write_whole
from geomops.ops.surface.sample_surface import sample_surface
from geomops.prepared.topology import Topology

from .folders import find_files
from .sdf import add_sign_argument

SAMPLES_FILE_VERSION = 1
_EXTENSIONS = {".obj", ".ply", ".stl", ".off", ".glb"}
_MARGIN = 1.03  # The mesh's farthest vertex lies this many times nearer than the unit sphere.
_UNIFORM_SHARE = 0.05
_NOISE_VARIANCES = (0.0025, 0.00025)
_PEAK_BYTES_PER_SAMPLE = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="an OBJ, PLY, STL, OFF or GLB file, or a folder of them"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="an .npz file, or a folder"
    )
    parser.add_argument("--count", type=int, default=500_000, metavar="N", help="per mesh (default 500,000)")
    parser.add_argument("--seed", type=int, default=0, help="(default 0)")
    add_sign_argument(parser)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")


def _draw_points(vertices: Tensor, faces: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Points near the surface and in the cube around it. Each draws its own kind, so any slice is a fair sample."""
    points = sample_surface(vertices, Topology(faces, len(vertices)), count, generator=generator).points
    kind = torch.rand(count, generator=generator)
    wide, narrow = (variance**0.5 for variance in _NOISE_VARIANCES)
    spread = torch.where(kind < (1 + _UNIFORM_SHARE) / 2, wide, narrow)
    points.addcmul_(torch.randn(count, 3, generator=generator), spread.unsqueeze(1))
    uniform = (kind < _UNIFORM_SHARE).nonzero()[:, 0]
    return points.index_copy_(
        0, uniform, points.new_empty(len(uniform), 3).uniform_(-1, 1, generator=generator)
    )


def _recipe(mesh: Path, options: argparse.Namespace) -> bytes:
    """All that the samples depend on. It seeds them, and as the archive's comment it marks them as finished."""
    digest = hashlib.sha256(os.fsencode(mesh.name))
    with mesh.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    settings = {"count": options.count, "seed": options.seed, "sign": options.sign}
    return json.dumps({"mesh": digest.hexdigest(), **settings}).encode()


def _is_finished(output: Path, recipe: bytes) -> bool:
    try:
        with zipfile.ZipFile(output) as archive:
            return archive.comment == recipe
    except (OSError, zipfile.BadZipFile):
        return False


def _write_samples(mesh: Path, output: Path, options: argparse.Namespace, device: torch.device) -> bool:
    """Returns False if the output was finished already."""
    if not mesh.is_file():
        raise ValueError("it is not a regular file")
    recipe = _recipe(mesh, options)
    if _is_finished(output, recipe):
        return False
    vertices, faces = load_mesh(mesh, dtype=torch.float64)
    is_used = faces.flatten().bincount(minlength=len(vertices)) > 0
    vertices, faces = vertices[is_used], (is_used.cumsum(0) - 1).take(faces)
    center = (vertices.amin(0) + vertices.amax(0)) / 2
    scale = _MARGIN * (vertices - center).norm(dim=1).max()
    if not 0 < scale < torch.inf:
        raise ValueError(f"its size must be finite and positive, got {scale:g}")
    vertices = ((vertices - center) / scale).float()
    # Points are drawn on the CPU, so that every device labels the same ones.
    generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(recipe).digest()[:8], "little"))
    points = _draw_points(vertices, faces, options.count, generator)
    values = MeshSDF(vertices.to(device), faces, sign=options.sign)(points.to(device)).cpu()
    output.parent.mkdir(parents=True, exist_ok=True)
    with write_whole(output) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = recipe
        arrays = {"center": center, "scale": scale, "points": points, "values": values}
        for name, array in {"format_version": torch.tensor(SAMPLES_FILE_VERSION), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.numpy())
    return True


def _output_of(mesh: Path, options: argparse.Namespace) -> Path:
    if mesh != options.path:
        return options.output / f"{mesh.relative_to(options.path)}.npz"
    return options.output / f"{mesh.name}.npz" if options.output.is_dir() else options.output


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Schedulers stop a job with SIGTERM, which would otherwise leave the temporary file behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


@contextlib.contextmanager
def _ending_together(ranks: int) -> Iterator[None]:
    """Torchrun stops every rank once one fails, so a rank that met a bad mesh must wait for the others."""
    if ranks == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(days=30))
    yield
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _check(options: argparse.Namespace) -> None:
    if options.count < 1:
        raise ValueError(f"--count must be at least 1, got {options.count}")
    check_memory(f"--count {options.count}", options.count * _PEAK_BYTES_PER_SAMPLE, torch.device("cpu"))
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    if not options.path.exists():
        raise ValueError(f"{options.path} does not exist")
    if options.path.is_dir():
        options.output.mkdir(parents=True, exist_ok=True)
    elif options.path.resolve() == options.output.resolve():
        raise ValueError("PATH and --output must be different files")


def run(options: argparse.Namespace) -> None:
    _check(options)
    tqdm = optional_module("tqdm", "the samples command").tqdm
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not 0 <= rank < ranks:
        raise ValueError(f"RANK must lie from 0 to below WORLD_SIZE, got {rank} and {ranks}")
    device = torch.device(options.device)
    if device.type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    meshes = list(find_files(options.path, _EXTENSIONS)) if options.path.is_dir() else [options.path]
    if not meshes:
        raise ValueError(f"{options.path} holds no OBJ, PLY, STL, OFF or GLB file")
    own, written, failed = meshes[rank::ranks], 0, 0
    label = f"rank {rank}" if ranks > 1 else "samples"
    with _interrupted_by_sigterm(), _ending_together(ranks):
        for mesh in tqdm(own, desc=label, unit="mesh", position=local_rank):
            try:
                if isinstance(mesh, OSError):
                    raise mesh
                written += _write_samples(mesh, _output_of(mesh, options), options, device)
            except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
                failed += 1
                cause = str(error) if str(mesh) in str(error) else f"cannot sample {mesh}: {error}"
                tqdm.write(f"geomops: {cause}", file=sys.stderr)
        kept = len(own) - written - failed
        print(f"{label}: {written} written, {kept} finished earlier, {failed} failed", flush=True)
    if failed:
        raise ValueError(f"{failed} of {len(own)} meshes failed")
