"""Trains spiral autoencoders beside PCA and a linear autoencoder, and saves one. Also runs under torchrun.

The data are poses of one mesh, or, in place of the mesh, a folder of registered meshes such as CoMA's or DFAUST's.
"""

import os
import sys
from pathlib import Path

import torch
from common import Rig, parse_options, unit_mesh
from torch import Tensor, nn
from tqdm import tqdm, trange

import geomops
from geomops.plot import new_figure

LATENT, BATCH, MOST_VERTICES = 6, 16, 700
FEWEST_SHAPES = 2 * LATENT


def posed_shapes(path: Path | None) -> tuple[Tensor, Tensor]:
    """(N, V, 3) poses of a mesh, with six degrees of freedom that are far from linear, and its faces."""
    vertices, faces, _, _ = unit_mesh(path)
    if len(vertices) > MOST_VERTICES:  # This keeps the training within two minutes.
        coarse = geomops.mesh_hierarchy(vertices, faces, [max(len(vertices) / 640, 1.1)])
        vertices, faces = coarse.vertices[1], coarse.faces[1]
    angles = torch.zeros(1200, 5, 3)
    angles[:, [1, 3]] = 2 * torch.rand(1200, 2, 3) - 1
    return Rig(vertices).pose(vertices, angles), faces


def registered_shapes(folder: Path) -> tuple[Tensor, Tensor]:
    """The vertices of the meshes at any depth that have the most common connectivity, shuffled, and their faces."""
    paths = [
        path for path in sorted(folder.rglob("[!.]*")) if path.suffix.lower() in (".obj", ".ply", ".off")
    ]
    groups: dict[tuple[int, bytes], dict[Path, Tensor]] = {}
    for path in tqdm(paths, desc="reading", disable=rank > 0):
        vertices, faces = geomops.load_mesh(path)
        groups.setdefault((len(vertices), faces.numpy().tobytes()), {})[path] = vertices
    shapes = max(groups.values(), key=len, default={})
    for path in paths:
        if path not in shapes and rank == 0:
            print(f"{path} is left out, since its connectivity differs from the others'", file=sys.stderr)
    if len(shapes) < FEWEST_SHAPES:
        sys.exit(
            f"{folder} has {len(shapes)} OBJ, PLY or OFF meshes of one connectivity, and {FEWEST_SHAPES} are needed"
        )
    _, faces = geomops.load_mesh(next(iter(shapes)))
    return torch.stack(list(shapes.values()))[torch.randperm(len(shapes))], faces


class Autoencoder(nn.Module):
    """forward(x) gives the reconstruction in the data's own units, and the penalty of this form."""

    def __init__(self, form: str) -> None:
        super().__init__()
        self.form, size = form, mean.numel()
        if form == "linear":
            self.encoder, self.decoder = nn.Linear(size, LATENT), nn.Linear(LATENT, size)
        else:
            parts = levels.spirals(order="nearest"), levels.down, levels.up
            self.net = geomops.nn.MeshAutoencoder(
                3, [16, 16, 32], LATENT, *parts, mean=mean, deviation=deviation, faces=faces
            )
        if form == "variational":
            self.log_spread = nn.Linear(LATENT, LATENT)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        penalty = x.new_zeros(())
        if self.form == "linear":
            codes = self.encoder((x - mean).flatten(1) / (10 * deviation))
            return mean + deviation * self.decoder(codes).view(x.shape), penalty
        codes = self.net.encode(
            x + 0.3 * deviation * torch.randn_like(x) if self.form == "denoising" and self.training else x
        )
        if self.form == "sparse":
            penalty = 1e-3 * codes.abs().mean()
        if self.form == "variational" and self.training:
            log_spread = self.log_spread(codes) / 10 - 3
            penalty = 1e-4 * (codes.square() + (2 * log_spread).exp() - 2 * log_spread - 1).mean() / 2
            codes = codes + log_spread.exp() * torch.randn_like(codes)
        return self.net.decode(codes), penalty


def train(model: Autoencoder, shapes: Tensor, steps: int) -> Autoencoder:
    shared = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in trange(steps, desc=model.form, disable=rank > 0):
        # Every rank draws the same batch, and takes its own part of it.
        batch = shapes[torch.randint(len(shapes), (BATCH,))][rank::ranks]
        rebuilt, penalty = shared(batch)
        optimizer.zero_grad()
        (((rebuilt - batch) / deviation).square().mean() + penalty).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


options = parse_options(__doc__)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
is_folder = options.mesh is not None and options.mesh.is_dir()
shapes, faces = (registered_shapes if is_folder else posed_shapes)(options.mesh)
test, training = shapes.tensor_split([len(shapes) // 6])
mean, deviation = training.mean(0), training.std(0).mean()
radius = (mean - (mean.amin(0) + mean.amax(0)) / 2).norm(dim=1).max()
levels = geomops.mesh_hierarchy(mean, faces, (3, 3, 3))

results = {"PCA": geomops.PCA.fit(training, LATENT)(test)}
for form in "linear", "bottleneck", "sparse", "denoising", "variational":
    model = train(Autoencoder(form), training, 12 if options.quick else 3000)
    with torch.no_grad():
        results[form] = torch.cat([model(batch)[0] for batch in test.split(4 * BATCH)])
    if form == "bottleneck" and rank == 0:
        model.net.save(options.output / "autoencoder.pt")
if rank == 0:
    figure = new_figure(3, 2, size=3)
    for (name, rebuilt), panel in zip(results.items(), figure.subplots(2, 3).flat, strict=True):
        errors = (rebuilt - test).norm(dim=-1) / radius
        print(f"mean error of {name}: {100 * errors.mean():.3f}% of the radius")
        geomops.plot_mesh(rebuilt[0], faces, errors[0], ax=panel).set_title(f"{name}: {errors.mean():.1%}")
    figure.savefig(options.output / "autoencoder.png")
if ranks > 1:
    torch.distributed.destroy_process_group()
