"""Trains spiral autoencoders on posed shapes, beside PCA and a linear autoencoder. Also runs under torchrun."""

import os

import torch
from common import Rig, parse_options, unit_mesh
from torch import Tensor, nn
from tqdm import trange

import geomops
from geomops.plot import new_figure

LATENT, BATCH, MOST_VERTICES = 6, 16, 700


class Autoencoder(nn.Module):
    """forward(x) gives the reconstruction, and the penalty of this form."""

    def __init__(self, form: str, levels: geomops.MeshHierarchy) -> None:
        super().__init__()
        self.form, size = form, levels.vertices[0].numel()
        if form == "linear":
            self.encoder, self.decoder = nn.Linear(size, LATENT), nn.Linear(LATENT, size)
        else:
            self.net = geomops.nn.MeshAutoencoder(
                3, [16, 16, 32], LATENT, levels.spirals(order="nearest"), levels.down, levels.up
            )
        if form == "variational":
            self.log_spread = nn.Linear(LATENT, LATENT)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        penalty = x.new_zeros(())
        if self.form == "linear":
            return self.decoder(self.encoder(x.flatten(1) / 10)).view(x.shape), penalty
        codes = self.net.encode(
            x + 0.3 * torch.randn_like(x) if self.form == "denoising" and self.training else x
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
        ((rebuilt - batch).square().mean() + penalty).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


options = parse_options(__doc__)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
vertices, faces, _, _ = unit_mesh(options.mesh)
if len(vertices) > MOST_VERTICES:  # Keeps the training within two minutes.
    coarse = geomops.mesh_hierarchy(vertices, faces, [max(len(vertices) / 640, 1.1)])
    vertices, faces = coarse.vertices[1], coarse.faces[1]
levels = geomops.mesh_hierarchy(vertices, faces, (3, 3, 3))
angles = torch.zeros(1200, 5, 3)
angles[:, [1, 3]] = 2 * torch.rand(1200, 2, 3) - 1  # Six degrees of freedom, far from linear.
poses = Rig(vertices).pose(vertices, angles)
mean, spread = poses.mean(0), poses.std(0).mean()
training, test = ((poses - mean) / spread).split(1000)

results = {"PCA": geomops.PCA.fit(training, LATENT)(test)}
for form in "linear", "bottleneck", "sparse", "denoising", "variational":
    results[form] = train(Autoencoder(form, levels), training, 12 if options.quick else 3000)(test)[
        0
    ].detach()
if rank == 0:
    figure = new_figure(3, 2, size=3)
    for (name, rebuilt), panel in zip(results.items(), figure.subplots(2, 3).flat, strict=True):
        errors = (rebuilt - test).norm(dim=-1) * spread
        print(f"mean error of {name}: {100 * errors.mean():.3f}% of the radius")
        geomops.plot_mesh(mean + spread * rebuilt[0], faces, errors[0], ax=panel).set_title(
            f"{name}: {errors.mean():.1%}"
        )
    figure.savefig(options.output / "autoencoder.png")
if ranks > 1:
    torch.distributed.destroy_process_group()
