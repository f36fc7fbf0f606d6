import argparse
import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import geomops
from benchmarks.case import FORWARD, Problem, case, library
from benchmarks.cases.mesh_query.peers import open3d_scene, signed_distances
from benchmarks.checks import distance_error, worst
from geomops.cli import samples as command

NAMES = "spot", "body", "cycloidal", "koala"


def write_with_peers(load, mesh, output, count, random):
    vertices, faces = load(str(mesh))
    center = (vertices.min(0) + vertices.max(0)) / 2
    scale = 1.03 * np.linalg.norm(vertices - center, axis=1).max()
    vertices = ((vertices - center) / scale).astype(np.float32)
    a, b, c = vertices[faces.T]
    ab, ac = b - a, c - a
    areas = np.linalg.norm(np.cross(ab, ac), axis=1).astype(np.float64)
    # Points stay in the order of their faces until they are labelled, which suits Open3D's caches.
    counts = random.multinomial(count, areas / areas.sum())
    root, along, kind = random.random((3, count, 1), np.float32)
    root = np.sqrt(root)
    points = (
        a.repeat(counts, 0)
        + ab.repeat(counts, 0) * (root * (1 - along))
        + ac.repeat(counts, 0) * (root * along)
    )
    points += random.standard_normal((count, 3), np.float32) * np.sqrt(
        np.where(kind < 0.525, 0.0025, 0.00025), dtype=np.float32
    )
    uniform = np.flatnonzero(kind < 0.05)
    points[uniform] = 2 * random.random((len(uniform), 3), np.float32) - 1
    scene = open3d_scene(torch.from_numpy(vertices), faces.astype(np.uint32))
    values, order = signed_distances(scene, torch.from_numpy(points)), random.permutation(count)
    np.savez(output, center=center, scale=scale, points=points.take(order, 0), values=values.take(order))


@case(
    "job: a folder of meshes to SDF samples",
    "{1} samples each of {0}",
    tiny=(("blob 2",), 20_000),
    sizes=[(NAMES, 500_000)],
    passes=(FORWARD,),
)
def folder_to_samples(setting, names, count):
    scratch = tempfile.TemporaryDirectory()  # It lasts as long as the functions that refer to it.
    meshes = Path(scratch.name, "meshes")
    meshes.mkdir()
    for name in names:
        geomops.save_mesh(meshes / f"{name}.obj", *setting.mesh(name))

    def new_folder(name):
        shutil.rmtree(folder := Path(scratch.name, name), ignore_errors=True)
        folder.mkdir()
        return folder

    def ours(_):
        output = new_folder("ours")
        options = argparse.Namespace(
            path=meshes, output=output, count=count, seed=0, sign="solid", device="cpu"
        )
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command.run(options)
        return output

    def peers():
        import open3d  # noqa: F401
        from point_cloud_utils import load_mesh_vf

        def run(_):
            output, random = new_folder("peers"), np.random.default_rng(0)
            for mesh in sorted(meshes.iterdir()):
                write_with_peers(load_mesh_vf, mesh, output / f"{mesh.name}.npz", count, random)
            return output

        return run

    def read(folder, name):
        with np.load(folder / f"{name}.obj.npz") as file:
            return {key: torch.from_numpy(file[key]) for key in file}

    def spread_error(theirs, found):
        """The two draw different points, so their sizes can agree only in how they are spread.

        Open3D's signs are wrong where parts overlap.
        """
        levels = torch.logspace(-3, 0, 9)
        shares = [
            torch.stack(
                [(read(folder, name)["values"].abs().unsqueeze(1) < levels).float().mean(0) for name in names]
            )
            for folder in (theirs, found)
        ]
        return worst((shares[0] - shares[1]).abs().max())

    def verify(found):
        for name in names:
            file, (vertices, faces) = read(found, name), setting.mesh(name)
            unit = (vertices.double() - file["center"]) / file["scale"]
            exact = geomops.reference.mesh_sdf(file["points"][:16].double(), unit, faces)
            assert len(file["values"]) == count and distance_error(exact, file["values"][:16]) < 1e-4

    others = {"Open3D and point-cloud-utils": library(peers)}
    return Problem([torch.zeros(1)], ours, others, check=spread_error, tolerance=0.03, verify=verify)
