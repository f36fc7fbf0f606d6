"""Fits a sphere to a mesh by large steps, beside plain descent with a Laplacian loss."""

from collections.abc import Callable

import torch
from common import parse_options, unit_mesh
from torch import Tensor
from tqdm import trange

import geomops
from geomops.plot import new_figure

options = parse_options(__doc__)
target, target_faces, center, radius = unit_mesh(options.mesh)
to_target, target_topology = (
    geomops.MeshSDF(target, target_faces, signed=False),
    geomops.Topology(target_faces),
)
target_points = geomops.sample_surface(target, target_topology, 50_000).points
target_normals = geomops.face_normals(target, target_topology)
sphere, faces = geomops.icosphere(3 if options.quick else 5)
topology, to_fit = geomops.Topology(faces), geomops.MeshSDF(sphere, faces, signed=False)
steps = 200 if options.quick else 600


def compare(vertices: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Distances from the faces to the target and from its points back, and each face's cosine with the target."""
    nearest = to_target.closest(vertices[faces].mean(1))
    cosines = (geomops.face_normals(vertices, topology) * target_normals[nearest.face]).sum(1)
    return nearest.distance, to_fit.update(vertices)(points), cosines


class UniformAdam(torch.optim.Optimizer):
    """Adam with one step size for a whole tensor. A size for each number would undo the gradient's smoothing."""

    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for x in group["params"]:
                count, mean, square = self.state.get(x) or (0, torch.zeros_like(x), torch.zeros_like(x))
                self.state[x] = count + 1, mean.lerp_(x.grad, 0.1), square.lerp_(x.grad.square(), 0.001)
                size = (square.max() / (1 - 0.999 ** (count + 1))).sqrt()
                x -= group["lr"] * mean / (1 - 0.9 ** (count + 1)) / size


def fit(optimizer: torch.optim.Optimizer, current: Callable[[], Tensor], penalty: float = 0) -> Tensor:
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in trange(steps, desc="fitting"):
        vertices = current()
        outward, inward, cosines = compare(
            vertices, target_points[torch.randint(len(target_points), (1500,))]
        )
        # Distances alone cannot see a fold that lies flat on the target.
        loss = (outward.square().mean() + inward.square().mean()).sqrt() + 0.05 * (1 - cosines).mean()
        if penalty:
            loss = loss + penalty * geomops.laplacian_loss(vertices, topology, squared=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return current().detach()


# Both count in squared edge lengths, so they grow with the number of vertices.
strength, penalty = len(sphere) / 150, len(sphere) / 25
solver = geomops.LaplacianSolver(topology, strength)
raw, b = sphere.clone().requires_grad_(), solver.inverse(sphere).requires_grad_()
fits = {
    "plain descent": fit(torch.optim.Adam([raw], 0.02), lambda: raw, penalty),
    "large steps": fit(UniformAdam([b], 0.3), lambda: solver(b)),
}

figure = new_figure(3)
panels = figure.subplots(1, 3)
side_view = (target.amax(0) - target.amin(0)).argsort(descending=True)
geomops.plot_mesh(target[:, side_view], target_faces, ax=panels[0]).set_title("target")
for (name, vertices), panel in zip(fits.items(), panels[1:], strict=True):
    outward, inward, cosines = compare(vertices, target_points)
    off, flipped = (outward.mean() + inward.mean()) / 2, int((cosines < 0).sum())
    print(f"{name}, mean distance: {100 * off:.3f}% of the radius, flipped faces: {flipped} of {len(faces)}")
    geomops.plot_mesh(vertices[:, side_view], faces, ax=panel).set_title(
        f"{name}: {off:.2%} off, {flipped} flipped"
    )
geomops.save_mesh(options.output / "large_steps.obj", fits["large steps"].double() * radius + center, faces)
figure.savefig(options.output / "large_steps.png")
