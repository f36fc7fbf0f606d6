"""Draws the pull of the background and of a second peak on a soft-argmax, and the options that remove them."""

import torch
from common import parse_options

import geomops
from geomops.plot import new_figure

options = parse_options(__doc__, takes_mesh=False)
pixels = geomops.Grid(0, 63, (64, 64)).points().flip(-1)
truth, other = torch.tensor([10.0, 20]), torch.tensor([50.0, 48])
one, two = (0.5 * torch.exp(-(pixels - center).square().sum(-1) / 8) for center in (truth, other))
noisy = one + 0.05 * torch.randn(64, 64)
cures = {"plain": (False, None), "debias": (True, None), "debias, window=9": (True, 9)}
maps = {"a noisy background": noisy, "and a second peak": noisy + 0.8 * two}
figure = new_figure(2, size=3.4)
for panel, (title, logits) in zip(figure.subplots(1, 2), maps.items(), strict=True):
    panel.imshow(logits, cmap="gray")
    for (name, (debias, window)), marker in zip(cures.items(), ("rs", "yo", "c+"), strict=True):
        found = geomops.soft_argmax(logits, 2, beta=10, debias=debias, window=window)
        print(f"error in pixels with {title}, {name}: {(found - truth).norm():.2f}")
        panel.plot(*found, marker, markersize=11, markerfacecolor="none", markeredgewidth=2, label=name)
    panel.set(title=title, xticks=[], yticks=[])
figure.axes[0].legend(loc="lower right")
figure.savefig(options.output / "heatmap_bias.png", dpi=90)
