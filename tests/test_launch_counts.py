"""A small call on a GPU costs what its launches cost, so their number is bounded."""

import contextlib

import pytest
import torch

import geomops

from .public_calls import STEPS
from .rehearsal import device as rehearsal
from .scene import Scene
from .support import floating, upstream


@contextlib.contextmanager
def launches_on_a_card():
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield names
        torch.cuda.synchronize()
    names += [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def many_gaussians(scene):
    return geomops.gaussian_field(scene.many_points, scene.many_means, scales=scene.many_scales)


# A call, and the most kernels and torch ops that it may run: in the forward, and with the backward.
LIMITS = {
    "gaussian_field-culled": (many_gaussians, 12, 20),
    "gaussian_field-small": (STEPS["gaussian_field"], 2, 5),
    "sample_surface": (lambda s: geomops.sample_surface(s.poses, s.topology, 100), 5, 8),
    "MeshSDF": (lambda s: s.sdf(s.points), 5, 7),
    "MeshSDF-many-points": (lambda s: s.sdf(s.many_points), 5, 7),
    "MeshSDF-closest": (lambda s: s.sdf.closest(s.points), 5, 7),
    "BodyModel": (STEPS["BodyModel"], 6, 14),
    "spiral_conv": (STEPS["spiral_conv"], 1, 4),
}


@pytest.mark.parametrize("name", LIMITS)
def test_launches_per_call(gpu, name, tmp_path):
    """The rehearsal device counts a call of the CUDA module once, however many kernels that starts on a card."""
    launches = rehearsal.launches if gpu.is_rehearsal else launches_on_a_card
    (call, most_forward, most_in_all), scene = LIMITS[name], Scene("cuda", tmp_path)
    weights = upstream([y for y in floating(call(scene)) if y.requires_grad])
    with launches() as forward:
        outputs = [y for y in floating(call(scene)) if y.requires_grad]
    with launches() as backward:
        torch.autograd.grad(outputs, scene.leaves(), weights)
    assert 0 < len(forward) <= most_forward, forward
    assert len(forward) < len(forward + backward) <= most_in_all, (forward, backward)
