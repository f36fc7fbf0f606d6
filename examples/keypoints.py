"""Trains a small CNN by integral regression, and shows the centre bias and its cure."""

import torch
from common import parse_options
from torch import Tensor, nn
from tqdm import trange

import geomops
from geomops.plot import new_figure

SIZE = 48
PIXELS = geomops.Grid(0, SIZE - 1, (SIZE, SIZE)).points().flip(-1)  # (x, y) at [row, column]


def rings(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images of a ring beside a distracting spot, and the ring's centre."""
    centers = 4 + (SIZE - 9) * torch.rand(2, count, 2)
    ring, spot = (PIXELS - centers[:, :, None, None]).norm(dim=-1)
    images = (
        torch.exp(-(ring - 3).square()) + torch.exp(-spot.square() / 6) + 0.4 * torch.randn(count, SIZE, SIZE)
    )
    return images.unsqueeze(1), centers[0]


def train(steps: int, debias: bool) -> nn.Module:
    # The last layer bounds the logits, as a sigmoid head or an unsure network does, so the background keeps weight.
    layers = nn.Conv2d(1, 12, 5, padding=2), nn.ReLU(), nn.Conv2d(12, 1, 5, padding=4, dilation=2), nn.Tanh()
    model = nn.Sequential(*layers, geomops.nn.SoftArgmax(2, beta=3, debias=debias))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in trange(steps, desc=f"debias={debias}"):
        images, centers = rings(32)
        logits = model[:-1](images)[:, 0]
        shape = geomops.heatmap_divergence(logits, centers, 1.5, coords="pixel", beta=3)
        loss = (model[-1](logits) - centers).norm(dim=1).mean() / SIZE + shape.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


options = parse_options(__doc__, takes_mesh=False)
images, centers = rings(300)
figure = new_figure(2)
for debias, panel in zip((False, True), figure.subplots(1, 2), strict=True):
    found = train(150 if options.quick else 2000, debias)(images)[:, 0].detach()
    error = (found - centers).norm(dim=1).median()
    print(f"median error with debias={debias}: {error:.2f} pixels")
    panel.quiver(*centers.T, *(found - centers).T, angles="xy", scale_units="xy", scale=1, width=0.004)
    panel.set(
        title=f"debias={debias}: error {error:.2f} pixels", aspect="equal", xlim=(0, SIZE), ylim=(SIZE, 0)
    )
figure.savefig(options.output / "keypoints.png")
