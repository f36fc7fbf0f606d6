"""Meshes as modellers leave them, and a judge of their inside that looks only at what can be seen."""

import math

import torch

import geomops
from geomops.shapes import blob

from .meshes import cube, joined, sheet, unwelded


def box(low, high):
    vertices, faces = cube()
    return torch.tensor(low) + vertices * (torch.tensor(high) - torch.tensor(low)), faces


def tiled_cube(side=17, dtype=torch.float32):
    """[0, 1]³ from six sheets, which the repair welds. The last is its lid."""
    vertices, faces = sheet(side, side, dtype)
    vertices = vertices / (side - 1)
    walls = [
        ((vertices + torch.tensor([0, 0, height])).roll(turn, 1), faces if height else faces.flip(1))
        for turn in (1, 2, 0)
        for height in (0, 1)
    ]
    return joined(*walls)


def open_scan():
    """A blob whose lowest part is cut away."""
    vertices, faces = blob(3)
    return vertices, faces[vertices[faces[:, 0], 2] > -0.5]


def reversed_mesh(mesh):
    return mesh[0], mesh[1].flip(1)


def double_sided(mesh, count=None, copied=False):
    vertices, faces = mesh
    back = faces[:count].flip(1)
    return joined(mesh, (vertices, back)) if copied else (vertices, torch.cat([faces, back]))


def panels(low, high, overlap=0.01, side=2, back_to_back=False):
    """The six walls of a box as loose sheets. Three face in."""
    vertices, faces = sheet(side, side)
    spread = vertices / (side - 1) * torch.tensor([1 + 2 * overlap] * 2 + [0]) - torch.tensor(
        [overlap] * 2 + [0]
    )
    low, size = torch.tensor(low), torch.tensor(high) - torch.tensor(low)
    walls = []
    for turn in range(3):
        for height in 0, 1:
            wall = spread + torch.tensor([0, 0, height])
            walls.append((low + size * wall.roll(turn, 1), faces))
            if back_to_back:  # The mirror image has the other diagonals.
                mirrored = wall * torch.tensor([-1, 1, 1]) + torch.tensor([1, 0, 0])
                walls.append((low + size * mirrored.roll(turn, 1), faces))
    return walls


def wound_at_random(mesh, share=0.4):
    vertices, faces = mesh
    return vertices, torch.where(torch.rand(len(faces), 1) < share, faces.flip(1), faces)


def soup(mesh, jitter=1e-6):
    vertices, faces = wound_at_random(unwelded(*mesh))
    return vertices + jitter * torch.randn_like(vertices), faces


def seat(side=2):
    """An L-shaped sheet at height 1, and four closed legs under it."""
    vertices, faces = sheet(2 * side - 1, side)
    along, across, _ = (vertices / (side - 1)).unbind(1)
    shell = torch.stack([along.clamp_max(1), across, along.clamp_min(1)], 1), faces
    return shell, [box((x, y, 0), (x + 0.15, y + 0.15, 1)) for x in (0, 0.85) for y in (0, 0.85)]


def bored_block():
    """A block with a deep pocket, whose lining is a loose patch."""
    rim = torch.tensor([[0.0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]])
    ring = torch.cat([rim, rim * torch.tensor([0.6, 0.6, 1]) + torch.tensor([0.2, 0.2, 0])])
    top = torch.tensor([[k, (k + 1) % 4, (k + 1) % 4 + 4, k, (k + 1) % 4 + 4, k + 4] for k in range(4)]).view(
        -1, 3
    )
    lining = box((0.199, 0.199, 0.3), (0.801, 0.801, 1.001))
    return joined((cube()[0], cube()[1][:-2]), (ring, top), (lining[0], lining[1][:-2]))


def cabinet():
    """Five closed boards around a hidden space, and a single sheet as its back."""
    boards = [box((0, 0, z), (1, 1, z + 0.06)) for z in (0, 0.94)]
    boards += [box((x, 0.001, 0.01), (x + 0.06, 0.999, 0.99)) for x in (0.001, 0.939)]
    boards += [box((0.01, 0.002, 0.02), (0.99, 0.06, 0.98))]
    return joined(*boards, panels((0.0, 0, 0), (1, 0.99, 1), overlap=0)[5])


def furniture(style):
    """Overlapping boxes, each in a manner of its own or all in one."""
    parts = []
    for i in range(9):
        low = torch.rand(3) * 0.7
        corners = low.tolist(), (low + 0.08 + 0.5 * torch.rand(3) ** 2).tolist()
        manner = i % 5 if style is None else style
        if manner < 2:
            parts.append(double_sided(box(*corners), copied=bool(manner)))
        else:
            parts += panels(*corners, overlap=0.01 * (i % 2), side=2 + i % 3, back_to_back=manner == 3)
            parts[-1] = soup(parts[-1]) if manner == 4 else parts[-1]
    vertices, faces = joined(*parts)
    return vertices @ torch.linalg.qr(torch.randn(3, 3))[0], faces


def overlapping_blobs():
    vertices, faces = blob(3)
    return joined(*[(vertices * 0.7 + 0.5 * torch.randn(3), faces) for _ in range(3)])


def turned(profile, sides=16):
    """The surface of revolution of (radius, height) pairs. It is open at an end whose radius is not 0."""
    vertices, faces = sheet(sides + 1, len(profile))
    angle = vertices[:, 0] % sides * (2 * math.pi / sides)
    radius, height = torch.tensor(profile, dtype=torch.float32)[vertices[:, 1].long()].T
    return torch.stack([radius * angle.cos(), radius * angle.sin(), height], 1), faces


def wall(low, high, rows=8):
    """A profile that runs straight from one (radius, height) to another."""
    return torch.tensor(low).lerp(torch.tensor(high), torch.linspace(0, 1, rows).unsqueeze(1)).tolist()


def moved(mesh, *offset):
    return mesh[0] + torch.tensor(offset), mesh[1]


def lamp():
    """A shade that is open at both ends, an uncapped stem, and a foot whose discs do not match its wall."""
    foot = (
        turned([(0.4, 0), (0.4, 0.15)]),
        turned([(0, 0), (0.41, 0)], 23),
        turned([(0, 0.15), (0.41, 0.15)], 19),
    )
    bulb = moved((0.12 * geomops.icosphere(1)[0], geomops.icosphere(1)[1]), 0, 0, 1.1)
    return joined(turned(wall((0.4, 0.7), (0.25, 1.8))), turned([(0.05, 0.1), (0.05, 1.1)], 8), bulb, *foot)


def mug_on_a_tray():
    """The mug's wall has no thickness."""
    mug = turned([(0, 0.2), *wall((0.35, 0.2), (0.4, 1.1))])
    return joined(mug, box((-0.7, -0.7, 0), (0.7, 0.7, 0.2)))


def table():
    """Its legs are tubes with no caps, and its top has no underside where they meet it."""
    legs = [moved(turned([(0.05, 0), (0.07, 0.72)], 8), x, y, 0) for x in (0.1, 1.1) for y in (0.1, 0.7)]
    return joined(*panels((0.0, 0, 0.7), (1.2, 0.8, 0.8), overlap=0, side=3), *legs)


def shelves():
    """A carcass of single sheets with no front, closed boards, and a row of books that touch."""
    carcass = panels((0.0, 0, 0), (1, 0.35, 1.5), overlap=0, side=4)[:-1]
    boards = [box((0, 0, z), (1, 0.33, z + 0.05)) for z in (0.5, 1.0)]
    books = [box((i / 8, 0.02, 0.55), ((i + 1) / 8, 0.25, 0.8 + i / 50)) for i in range(5)]
    return joined(*carcass, *boards, *books)


def car():
    """A body of loose panels with seats in it, and wheels that sink into it."""
    body, cabin = (
        panels((0.0, 0, 0.15), (2, 0.9, 0.6), 0.002, 5),
        panels((0.5, 0.05, 0.6), (1.5, 0.85, 0.95), 0.002),
    )
    wheel, faces = turned([(0, 0), (0.2, 0), (0.2, 0.15), (0, 0.15)], 12)
    wheels = [moved((wheel.roll(-1, 1), faces), x, y, 0.2) for x in (0.4, 1.6) for y in (-0.05, 0.8)]
    return joined(*body, *cabin[1:], box((0.7, 0.2, 0.3), (1, 0.7, 0.8)), *wheels)


def aeroplane():
    """Wings of no thickness run through a closed body, and carry engines that are open tubes."""
    body = turned([(0, 0), (0.15, 0.3), (0.18, 1), (0.1, 1.8), (0, 2)])
    wings = panels((-1.0, 0, 0.7), (1, 1, 1.1), overlap=0, side=4)[4]
    engines = [moved(turned(wall((0.08, 0.6), (0.06, 1.0))), x, 0.07, 0) for x in (-0.5, 0.5)]
    return joined(body, wings, *engines)


def dressed_figure():
    """A skirt hangs from a closed body."""
    body = turned([(0, 0), (0.15, 0), (0.25, 1), (0.2, 1.8), (0, 2)])
    return joined(body, turned(wall((0.55, 0.2), (0.2, 1.3), 12)))


MANNERS = {"": lambda mesh: mesh, "double-sided ": double_sided, "soup of ": soup}
OBJECTS = lamp, mug_on_a_tray, table, shelves, car, aeroplane, dressed_figure

HOUSEHOLD = {
    f"{manner}{make.__name__}": lambda make=make, spoil=spoil: spoil(make())
    for make in OBJECTS
    for manner, spoil in MANNERS.items()
} | {"double-sided scan": lambda: double_sided(open_scan()), "soup of a scan": lambda: soup(open_scan())}

MESSY = {
    "double-sided blobs": lambda: double_sided(overlapping_blobs()),
    "half double-sided blobs": lambda: double_sided(overlapping_blobs(), 2000, copied=True),
    "soup of blobs": lambda: soup(overlapping_blobs()),
    "double-sided soup": lambda: soup(double_sided(blob(3))),
    "seat": lambda: joined(seat(9)[0], *seat()[1]),
    "seat as a soup": lambda: soup(joined(seat(20)[0], *seat()[1])),
    "bored block": bored_block,
    "cabinet": cabinet,
    "double-sided cabinet": lambda: double_sided(cabinet()),
    "drawers within panels": lambda: joined(
        *panels((0.0, 0, 0), (1, 1, 1)),
        *panels((0.2, 0.2, 0.2), (0.8, 1.2, 0.5)),
        *panels((0.1, 0.1, 0.6), (0.9, 0.9, 0.9)),
    ),
    "mixed furniture": lambda: furniture(None),
    **{f"furniture {style}": lambda style=style: furniture(style) for style in range(5)},
}


def judged_points(vertices, faces, count=3000):
    """Points in the bounding box and near the surface: those that no ray leaves, and those that many do."""
    low, high = vertices.aminmax(dim=0)
    on_surface = geomops.sample_surface(vertices, geomops.Topology(faces, len(vertices)), count).points
    points = torch.cat(
        [
            low + (high - low) * torch.rand(count, 3),
            on_surface + 0.01 * (high - low).max() * torch.randn(count, 3),
        ]
    )
    height, angle = torch.linspace(-63 / 64, 63 / 64, 64), torch.arange(64) * math.pi * (3 - math.sqrt(5))
    radius = (1 - height**2).sqrt()
    directions = torch.stack([radius * angle.cos(), radius * angle.sin(), height], 1)
    hits = geomops.MeshSDF(vertices, faces, sign="normal").cast_rays(points.unsqueeze(1), directions)
    escapes = (hits.face < 0).sum(1)
    return points[escapes == 0], points[escapes > 16]
