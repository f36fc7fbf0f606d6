"""Fits a skinned template to a scan, with the Laplacian loss. The template is a mesh, or a cloud without faces."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Rig, parse_options, unit_mesh
from tqdm import trange

import geomops
from geomops.io.points import is_cloud_file
from geomops.plot import new_figure

own = argparse.ArgumentParser(add_help=False)
own.add_argument("--scan", type=Path, help="a cloud file, roughly aligned (default: a posed copy)")
options = parse_options(__doc__, parents=[own])
if options.mesh and is_cloud_file(options.mesh):
    points = geomops.load_points(options.mesh, dtype=torch.float64).points
    center = (points.amin(0) + points.amax(0)) / 2
    radius = (points - center).norm(dim=1).max()
    template, faces = ((points - center) / radius).float(), None
    # Edges to the nearest points stand in for those of a mesh.
    nearest = geomops.nearest_points(template, template, min(9, len(template))).index
    rows = torch.arange(len(template))[:, None].expand_as(nearest)
    topology = geomops.Topology.from_edges(torch.stack([rows, nearest], -1).view(-1, 2))
else:
    template, faces, center, radius = unit_mesh(options.mesh)
    topology, sdf = geomops.Topology(faces), geomops.MeshSDF(template, faces, signed=False)
rig = Rig(template)


def surface_points(vertices: torch.Tensor, count: int) -> torch.Tensor:
    if faces is None:
        return vertices[torch.randint(len(vertices), (count,))]
    return geomops.sample_surface(vertices, topology, count).points


def distance_to(vertices: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    if faces is None:
        return geomops.nearest_points(points, vertices).distance.mean()
    return sdf.update(vertices)(points).mean()


if options.scan:
    scan = ((geomops.load_points(options.scan, dtype=torch.float64).points - center) / radius).float()
else:
    # Noisy points on a posed and swollen copy.
    swollen = template * (1 + 0.06 * torch.sin(5 * template.roll(1, 1)))
    truth = rig.pose(swollen, 0.2 * torch.randn(5, 3)) + 0.05
    scan = surface_points(truth, 20_000) + 0.001 * torch.randn(20_000, 3)
scan_tree = geomops.PointTree(scan)

angles, shift, offsets = (torch.zeros(shape, requires_grad=True) for shape in ((5, 3), (3,), template.shape))
steps = 100 if options.quick else 1500
groups = [{"params": [angles, shift], "lr": 1e-2}, {"params": [offsets], "lr": 1e-3}]
optimizer = torch.optim.Adam(groups, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
before = distance_to(template, scan)
for step in trange(steps, desc="fitting"):
    # The pose settles first, and the free offsets then add what it cannot.
    shaped = template + (offsets if step > steps // 3 else 0)
    posed = rig.pose(shaped, angles) + shift
    if faces is None:
        distance = geomops.chamfer_distance(posed, scan_tree, squared=False) / 2
    else:
        distance = distance_to(posed, scan[torch.randint(len(scan), (4000,))])
    loss = distance + 2 * geomops.laplacian_loss(shaped, topology, target=template)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    fitted = rig.pose(template + offsets, angles) + shift
    after, errors = distance_to(fitted, scan), geomops.nearest_points(fitted, scan_tree).distance[:, 0]
    if faces is not None and not options.scan:
        errors = geomops.mesh_sdf(fitted, truth, faces, signed=False)
print(f"mean distance from the scan before: {100 * before:.3f}% of the radius")
print(f"mean distance from the scan after: {100 * after:.3f}% of the radius")

figure = new_figure(3)
start, goal, end = figure.subplots(1, 3)


def draw_cloud(ax: Any, points: torch.Tensor, colors: torch.Tensor, palette: str = "gray") -> None:
    order = points[:, 2].argsort()
    ax.scatter(
        *points[order, :2].T, s=max(0.5, 20_000 / len(points)), c=colors[order], cmap=palette, linewidths=0
    )
    ax.set(aspect="equal", xticks=[], yticks=[])


draw_cloud(goal, scan, -scan[:, 2])
if faces is None:
    np.savetxt(options.output / "fitted.xyz", fitted.double() * radius + center)
    draw_cloud(start, template, -template[:, 2])
    draw_cloud(end, fitted, errors, "viridis")
else:
    geomops.save_mesh(options.output / "fitted.obj", fitted.double() * radius + center, faces)
    geomops.plot_mesh(template, faces, ax=start)
    geomops.plot_mesh(fitted, faces, errors, ax=end)
start.set_title(f"template: {before:.2%} off")
goal.set_title("scan")
end.set_title(f"fitted: {after:.2%} off")
figure.savefig(options.output / "fit_template.png")
