"""Learns occupancy from pixel-aligned features, and extracts meshes from views that it has not seen."""

import functools

import torch
from common import parse_options, unit_mesh
from torch import Tensor, nn
from tqdm import trange

import geomops
from geomops.plot import new_figure

LIGHTS = torch.tensor([[0.8, 0, 0.6], [-0.4, 0.7, 0.6], [-0.4, -0.7, 0.6]])  # Red, green and blue.


def ring(p: Tensor) -> Tensor:
    return torch.hypot(p[:, :2].norm(dim=1) - 0.65, p[:, 2]) - 0.25


def dumbbell(p: Tensor) -> Tensor:
    bar = torch.maximum(p[:, 1:].norm(dim=1) - 0.15, p[:, 0].abs() - 0.6)
    return torch.minimum((p.abs() - torch.tensor([0.58, 0, 0])).norm(dim=1) - 0.38, bar)


def table(p: Tensor) -> Tensor:
    x, y, z = p[:, 0].abs(), p[:, 1], p[:, 2].abs()
    top = torch.stack([x - 0.68, (y - 0.35).abs() - 0.12, z - 0.52]).amax(0)
    return torch.minimum(top, torch.maximum(torch.hypot(x - 0.5, z - 0.35) - 0.14, y.abs() - 0.45))


class Shape:
    """A mesh, with points near it and all over the box that are labelled as inside or outside."""

    def __init__(self, vertices: Tensor, faces: Tensor, count: int) -> None:
        self.vertices, self.faces, self.sdf = vertices, faces, geomops.MeshSDF(vertices, faces)
        topology = geomops.Topology(faces)
        self.normals = geomops.face_normals(vertices, topology)
        near = geomops.sample_surface(vertices, topology, 3 * count).points + 0.07 * torch.randn(3 * count, 3)
        self.points = torch.cat([2 * torch.rand(count, 3) - 1, near])
        self.inside = self.sdf(self.points) < 0

    def render(self, rotations: Tensor, size: int) -> Tensor:
        """(views, 3, size, size) images of the rotated shape, by parallel rays from +z. Rows go up along y."""
        y, x = geomops.Grid(-1, 1, (size, size)).points().view(-1, 2).unbind(1)
        origins = torch.stack([x, y, torch.full_like(x, 2)], dim=1)
        hits = self.sdf.cast_rays(origins @ rotations, -rotations[:, 2:])
        normals = self.normals[hits.face] @ rotations.mT
        facing = normals * normals[..., 2:].sign()  # A mesh from a file may be wound either way.
        colors = (0.2 + 0.79 * (facing @ LIGHTS.T).relu()) * (hits.face >= 0).unsqueeze(-1)
        return colors.view(-1, size, size, 3).permute(0, 3, 1, 2)


def random_views(count: int) -> Tensor:
    """Rotations about the vertical axis, seen from 10° to 35° above."""
    turn = torch.rand(count, 1) * torch.tensor([0, 2 * torch.pi, 0])
    tilt = torch.empty(count, 1).uniform_(0.17, 0.61) * torch.tensor([1, 0, 0])
    return geomops.axis_angle_to_matrix(tilt) @ geomops.axis_angle_to_matrix(turn)


class Reconstructor(nn.Module):
    """The encoder gives maps at four scales, and the head reads each where a point falls in the image."""

    def __init__(self, channels: tuple[int, ...] = (16, 24, 32, 32), width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(nn.Conv2d(given, made, 4, stride=2, padding=1), nn.GroupNorm(4, made), nn.ReLU())
            for given, made in zip((3, *channels), channels, strict=False)
        )
        layers = nn.Linear(sum(channels) + 3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.head = nn.Sequential(*layers, nn.Linear(width, 1))

    def encode(self, images: Tensor) -> list[Tensor]:
        maps = [images.contiguous(memory_format=torch.channels_last)]
        for layer in self.encoder:
            maps.append(layer(maps[-1]))
        return maps[1:]

    def forward(self, maps: list[Tensor], points: Tensor) -> Tensor:
        """The logits of occupancy at (views, P, 3) points in the camera's frame."""
        features = [geomops.sample_features(x, points[..., :2], coords="centers") for x in maps]
        return self.head(torch.cat([*features, 5 * points], dim=-1))[..., 0]


def train(sees: bool) -> Reconstructor:
    """A network that does not see gets one black image in place of every view."""
    model = Reconstructor()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="with the image" if sees else "without it"):
        shape, view = torch.arange(16) % len(shapes), torch.randint(views, (16,))
        chosen = shape[:, None], torch.randint(points.shape[1], (16, 192))
        maps = model.encode(images[shape, view] if sees else black)
        logits = model(maps, points[chosen] @ rotations[shape, view].mT)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, inside[chosen].float()).backward()
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


def reconstruct(model: Reconstructor, image: Tensor) -> tuple[Tensor, Tensor]:
    logits = functools.partial(model, [x[0] for x in model.encode(image)])
    return geomops.extract_surface(logits, box, inside="above", close=True, coarse=17, chunk_size=8192)


def iou(mesh: tuple[Tensor, Tensor], shape: Shape, rotation: Tensor) -> float:
    """The volume that the mesh and the rotated shape share, over that of their union."""
    queries = 2 * torch.rand(20_000, 3) - 1
    truth = shape.sdf(queries @ rotation) < 0
    found = geomops.mesh_sdf(queries, *mesh) < 0 if len(mesh[1]) else torch.zeros_like(truth)
    return float((truth & found).sum() / (truth | found).sum())


options = parse_options(__doc__)
size, views, steps, labels, tests = (32, 40, 150, 3000, 1) if options.quick else (48, 300, 2200, 50_000, 5)
box = geomops.Grid(-1, 1, (33 if options.quick else 65,) * 3)
meshes = [unit_mesh(options.mesh)[:2], *(geomops.extract_surface(f, box) for f in (ring, dumbbell, table))]
shapes = [Shape(*mesh, labels) for mesh in meshes]
rotations = torch.stack([random_views(views) for _ in shapes])
images = torch.stack([shape.render(own, size) for shape, own in zip(shapes, rotations, strict=True)])
points, inside = torch.stack([s.points for s in shapes]), torch.stack([s.inside for s in shapes])
black = torch.zeros(1, 3, size, size)
model = train(sees=True)
average = reconstruct(train(sees=False), black)

figure, scores = new_figure(4, len(shapes), size=2), []
for shape, row in zip(shapes, figure.subplots(len(shapes), 4), strict=True):
    for rotation in random_views(tests):
        image = shape.render(rotation[None], size)
        vertices, faces = reconstruct(model, image)
        scores.append([iou(mesh, shape, rotation) for mesh in ((vertices, faces), average)])
    row[0].imshow(image[0].permute(1, 2, 0).numpy(), origin="lower")
    row[0].set(title="a new view", xticks=[], yticks=[])
    aside = geomops.axis_angle_to_matrix(torch.tensor([0, 1.0, 0]))
    panels = {
        f"extracted: IoU {scores[-1][0]:.2f}": (vertices, faces),
        "from the side": (vertices @ aside.T, faces),
        "the truth from there": (shape.vertices @ (aside @ rotation).T, shape.faces),
    }
    for ax, (title, mesh) in zip(row[1:], panels.items(), strict=True):
        geomops.plot_mesh(*mesh, ax=ax).set(title=title, xlim=(-1, 1), ylim=(-1, 1))
seeing, blind = torch.tensor(scores).mean(0)
print(f"IoU from a new view: {seeing:.3f}\nIoU of the same network without the image: {blind:.3f}")
figure.savefig(options.output / "shape_from_image.png")
