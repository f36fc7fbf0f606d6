"""Every public function and module gives on a GPU what it gives on the CPU."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import geomops

from .public_calls import BUILDS, EXPORTS, HOST_ONLY, STEPS
from .scene import Scene
from .support import assert_close, floating, forbid_synchronisation, upstream

ROWS = STEPS | BUILDS | EXPORTS


def results(row, scene, context=contextlib.nullcontext):
    """The tensors that a row gives, and the gradient of each input that it uses."""
    with context():
        outputs = tree_leaves(ROWS[row](scene))
    tracked = [y for y in floating(outputs) if y.requires_grad]
    weights = upstream(tracked)
    with context():
        gradients = (
            torch.autograd.grad(tracked, scene.leaves(), weights, allow_unused=True) if tracked else ()
        )
    return outputs, [x for x in gradients if x is not None]


def test_every_public_name_has_a_row():
    public = {name: getattr(module, name) for module in (geomops, geomops.nn) for name in module.__all__}
    # Result types come with the calls that return them.
    called = {name for name, value in public.items() if callable(value) and not hasattr(value, "_fields")}
    assert {row.split("-")[0] for row in ROWS} | HOST_ONLY == called


@pytest.mark.parametrize("row", ROWS)
def test_a_call_matches_the_cpu(gpu, row, tmp_path):
    expected, scene = results(row, Scene("cpu", tmp_path)), Scene("cuda", tmp_path)
    found = results(row, scene)
    if row in STEPS:
        found = results(row, scene, forbid_synchronisation)
    assert all(x.is_cuda != (row in EXPORTS) for x in tree_leaves(found))
    assert [x.dtype for x in found[0]] == [x.dtype for x in expected[0]]
    if row.startswith("sample_surface"):
        found, expected = found[0], expected[0]  # The gradient of an error is noise.
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("row", STEPS | BUILDS)
def test_an_input_left_on_the_cpu_is_refused_by_name_or_moved(gpu, row, tmp_path):
    scene = Scene("cuda", tmp_path)
    expected = tree_leaves(ROWS[row](scene))
    for name in scene.used if len(scene.used) > 1 else ():
        try:
            found = tree_leaves(ROWS[row](Scene("cuda", tmp_path, left_behind=name)))
        except (ValueError, TypeError) as error:
            assert "cpu" in str(error) and "cuda" in str(error), name
        else:
            assert_close(found, expected, 1e-4)
