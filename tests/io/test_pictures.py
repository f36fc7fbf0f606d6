"""What plot_field and plot_mesh put on their axes."""

import numpy as np
import pytest
import torch

import geomops
from geomops.plot import new_figure

matplotlib = pytest.importorskip("matplotlib")


@pytest.mark.parametrize(
    ("options", "title", "labels", "expected"),
    [
        ({}, "z = 2", "xy", lambda x, y: x + 10 * y + 200),
        ({"axis": 0, "index": 0}, "x = -1", "yz", lambda y, z: -1 + 10 * y + 100 * z),
        ({"axis": 1, "index": 3}, "y = 1", "xz", lambda x, z: x + 10 + 100 * z),
    ],
)
def test_a_slice_lies_where_its_labels_say(options, title, labels, expected):
    grid, nodes = geomops.Grid((-1, -2, 0), (1, 1, 4), (3, 4, 5)), {"x": (-1, 2), "y": (-2, 2), "z": (0, 5)}
    values = grid.points() @ torch.tensor([1.0, 10, 100])
    ax = geomops.plot_field(values, grid, ax=new_figure().subplots(), **options)
    assert (ax.get_title(), ax.get_xlabel() + ax.get_ylabel()) == (title, labels)
    across, up = (np.arange(*nodes[label]) for label in labels)
    assert np.array_equal(ax.collections[0].get_array(), expected(across, up[:, None]))
    assert ax.get_xlim() == (across[0] - 0.5, across[-1] + 0.5)


def test_the_inside_is_red_and_the_contour_is_at_zero():
    ax = geomops.plot_field(torch.arange(5.0)[:, None].expand(5, 3) - 1.25, ax=new_figure().subplots())
    image, contour = ax.collections
    (red, _, blue, _), (other_red, _, other_blue, _) = image.to_rgba(np.array([-0.5, 0.5]))
    assert red > blue and other_red < other_blue
    assert contour.get_paths()[0].vertices[:, 0] == pytest.approx(1.25)


def test_near_faces_are_painted_last_and_in_their_own_colour():
    corners = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    vertices, faces = torch.cat([corners + 5, corners]), geomops.Topology([[0, 1, 2], [3, 4, 5]])
    (drawn,) = geomops.plot_mesh(vertices, faces, vertices[:, 2], ax=new_figure().subplots()).collections
    assert [path.vertices[0].tolist() for path in drawn.get_paths()] == [[0, 0], [5, 5]]
    brightness = drawn.get_facecolor()[:, :3] / matplotlib.colormaps["viridis"]([0.0, 1.0])[:, :3]
    assert brightness == pytest.approx(0.45 + 0.55 * 0.866)
    with pytest.raises(ValueError, match="colors must have shape"):
        geomops.plot_mesh(vertices, faces, vertices)
