"""Fits a skinned template to a scan, with mesh distance and the Laplacian loss."""

import torch
from common import Rig, parse_options, unit_mesh
from tqdm import trange

import geomops
from geomops.plot import new_figure

options = parse_options(__doc__)
template, faces, center, radius = unit_mesh(options.mesh)
topology, rig = geomops.Topology(faces), Rig(template)

# The scan: noisy points on a posed and swollen copy.
swollen = template * (1 + 0.06 * torch.sin(5 * template.roll(1, 1)))
truth = rig.pose(swollen, 0.2 * torch.randn(5, 3)) + 0.05
scan = geomops.sample_surface(truth, topology, 20_000).points + 0.001 * torch.randn(20_000, 3)

angles, shift, offsets = (torch.zeros(shape, requires_grad=True) for shape in ((5, 3), (3,), template.shape))
steps = 100 if options.quick else 1500
groups = [{"params": [angles, shift], "lr": 1e-2}, {"params": [offsets], "lr": 1e-3}]
optimizer = torch.optim.Adam(groups, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
sdf = geomops.MeshSDF(template, faces, signed=False)
before = sdf(scan).mean()
for step in trange(steps, desc="fitting"):
    # The pose settles first, and the free offsets then add what it cannot.
    shaped = template + (offsets if step > steps // 3 else 0)
    distance = sdf.update(rig.pose(shaped, angles) + shift)(scan[torch.randint(len(scan), (4000,))]).mean()
    loss = distance + 2 * geomops.laplacian_loss(shaped, topology, target=template)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    fitted = rig.pose(template + offsets, angles) + shift
    after, errors = sdf.update(fitted)(scan).mean(), geomops.mesh_sdf(fitted, truth, faces, signed=False)
print(f"mean distance from the scan before: {100 * before:.3f}% of the radius")
print(f"mean distance from the scan after: {100 * after:.3f}% of the radius")
geomops.save_mesh(options.output / "fitted.obj", fitted.double() * radius + center, faces)
figure = new_figure(3)
start, goal, end = figure.subplots(1, 3)
geomops.plot_mesh(template, faces, ax=start).set_title(f"template: {before:.2%} off")
goal.scatter(*scan[:, :2].T, s=0.2, c=scan[:, 2], cmap="gray")
goal.set(title="scan", aspect="equal", xticks=[], yticks=[])
geomops.plot_mesh(fitted, faces, errors, ax=end).set_title(f"fitted: {after:.2%} off")
figure.savefig(options.output / "fit_template.png")
