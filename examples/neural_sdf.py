"""Fits a neural SDF to a mesh with an eikonal term, and extracts it to a mesh file."""

import torch
from common import parse_options, unit_mesh
from torch import Tensor, nn
from tqdm import trange

import geomops
from geomops.plot import new_figure


class NeuralSDF(nn.Module):
    """A small network on a grid of features. Without the grid, it would smooth thin parts away."""

    def __init__(self, low: Tensor, high: Tensor, nodes: int, channels: int = 4, width: int = 48) -> None:
        super().__init__()
        self.low, self.size = low, high - low
        x, y, z = (self.size * (nodes / self.size.prod()) ** (1 / 3)).ceil().long().tolist()
        self.features = nn.Parameter(torch.zeros(channels, z, y, x))
        self.layers = nn.Sequential(
            nn.Linear(3 + channels, width),
            nn.Softplus(beta=100),
            nn.Linear(width, width),
            nn.Softplus(beta=100),
            nn.Linear(width, 1),
        )

    def forward(self, points: Tensor) -> Tensor:
        features = geomops.sample_features(self.features, (points - self.low) / self.size, coords="unit")
        correction = self.layers(torch.cat([points, features], dim=-1))[..., 0]
        return points.norm(dim=-1) - 0.5 + correction / 3  # It starts as a sphere.


options = parse_options(__doc__)
vertices, faces, center, radius = unit_mesh(options.mesh)
nodes, steps, spacing = (16**3, 150, 0.04) if options.quick else (80**3, 6000, 0.006)
low, high = vertices.amin(0) - 0.1, vertices.amax(0) + 0.1
sdf, topology, model = geomops.MeshSDF(vertices, faces), geomops.Topology(faces), NeuralSDF(low, high, nodes)
surface = geomops.sample_surface(vertices, topology, 200_000).points
spreads = torch.logspace(-2.5, -1.3, 1536).unsqueeze(1)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
for step in trange(steps, desc="fitting"):
    if step % 100 == 0:
        # Thin parts have little area, so samples go where the surface is still missed.
        candidates = surface[torch.randint(len(surface), (30_000,))]
        with torch.no_grad():
            missed = candidates[model(candidates).abs().multinomial(len(candidates), replacement=True)]
    near = missed[torch.randint(len(missed), (len(spreads),))] + spreads * torch.randn(len(spreads), 3)
    points = torch.cat([near, low + (high - low) * torch.rand(512, 3)]).requires_grad_()
    values = model(points)
    (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
    targets = sdf(points.detach())
    # A thin part has few points inside, and breaks up unless losing them costs more.
    weights = torch.where((targets < 0) & (values > 0), 5, 1)
    loss = (weights * (values - targets).abs()).mean() + 0.001 * (slopes.norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    grid = geomops.Grid(low, high, ((high - low) / spacing).long())
    values = geomops.sample_grid(model, grid, chunk_size=8192, progress=True)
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
