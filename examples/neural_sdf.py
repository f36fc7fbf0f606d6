"""Fits a neural SDF to a mesh with an eikonal term, and extracts it to a mesh file."""

import torch
from common import parse_options, unit_mesh
from torch import Tensor, nn
from tqdm import trange

import geomops
from geomops.plot import new_figure


class NeuralSDF(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.register_buffer("frequencies", 3 * torch.randn(3, 24))
        self.layers = nn.Sequential(
            nn.Linear(51, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1)
        )

    def forward(self, points: Tensor) -> Tensor:
        phases = points @ self.frequencies
        features = torch.cat([points, phases.sin(), phases.cos()], dim=-1)
        return points.norm(dim=-1) - 0.5 + self.layers(features)[..., 0] / 3  # It starts as a sphere.


options = parse_options(__doc__)
vertices, faces, center, radius = unit_mesh(options.mesh)
sdf, topology, model = geomops.MeshSDF(vertices, faces), geomops.Topology(faces), NeuralSDF()
surface = geomops.sample_surface(vertices, topology, 200_000).points
steps = 150 if options.quick else 8000
optimizer = torch.optim.Adam(model.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
for _ in trange(steps, desc="fitting"):
    near = surface[torch.randint(len(surface), (1536,))] + 0.03 * torch.randn(1536, 3)
    points = torch.cat([near, 2.2 * torch.rand(512, 3) - 1.1]).requires_grad_()
    values = model(points)
    (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
    loss = (values - sdf(points.detach())).abs().mean() + 0.01 * (slopes.norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    grid = geomops.Grid(-1.1, 1.1, (48 if options.quick else 160,) * 3)
    values = geomops.sample_grid(model, grid, progress=True)
    fitted, fitted_faces = geomops.marching_cubes(values, grid)
error = (sdf(fitted).abs().mean() + geomops.mesh_sdf(surface, fitted, fitted_faces, signed=False).mean()) / 2
print(f"mean distance between the surfaces: {100 * error:.3f}% of the radius")
geomops.save_mesh(options.output / "neural_sdf.obj", fitted.double() * radius + center, fitted_faces)
figure = new_figure(3)
given, found, field = figure.subplots(1, 3)
geomops.plot_mesh(vertices, faces, ax=given).set_title("given")
geomops.plot_mesh(fitted, fitted_faces, ax=found).set_title(f"extracted: {error:.2%} off")
geomops.plot_field(values, grid, ax=field)
figure.savefig(options.output / "neural_sdf.png")
