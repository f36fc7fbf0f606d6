import math

import pytest
import torch

import geomops
from geomops import heatmap_confidence, heatmap_divergence, reference, soft_argmax

MAPS = torch.ones(2, 4, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda api: api.soft_argmax(MAPS[0], 3), r"at least ndim=3.*\(4, 5\)"),
        (lambda api: api.soft_argmax(MAPS, 4), "ndim must be 1, 2 or 3"),
        (lambda api: api.soft_argmax(MAPS[:, :0], 2), "empty maps"),
        (lambda api: api.soft_argmax(MAPS.long(), 2), "logits must be float32.*int64"),
        (lambda api: api.soft_argmax(MAPS.numpy(), 2), "logits must be a torch.Tensor"),
        (lambda api: api.soft_argmax(MAPS, 2, coords="middle"), "coords.*'middle'"),
        (lambda api: api.soft_argmax(MAPS, 2, coords=geomops.Grid(0, 1, (5, 4))), r"Grid of shape \(5, 4\)"),
        (lambda api: api.soft_argmax(MAPS, 2, window=4), "odd"),
        (lambda api: api.soft_argmax(MAPS, 2, window=0), "odd"),
        (lambda api: api.soft_argmax(MAPS, 2, beta=torch.ones(3)), r"beta must broadcast to \(2,\)"),
        (lambda api: api.soft_argmax(MAPS, 2, beta=math.nan), "beta must be finite"),
        (lambda api: api.soft_argmax(MAPS, 2, beta=2, from_logits=False), "beta"),
        (lambda api: api.heatmap_divergence(MAPS, torch.ones(2, 2), 1), "coords"),
        (
            lambda api: api.heatmap_divergence(MAPS, torch.ones(2, 2), 0, coords="pixel"),
            "sigma must be positive",
        ),
        (
            lambda api: api.heatmap_divergence(MAPS, torch.ones(3, 2), 1, coords="pixel"),
            "centers must broadcast",
        ),
        (lambda api: api.heatmap_divergence(MAPS, torch.ones(2, 2), 1, coords="pixel", kind="l2"), "kind"),
        (lambda api: api.heatmap_divergence(MAPS, target=MAPS), "target and ndim"),
        (lambda api: api.heatmap_moments(MAPS, 2, beta=math.inf), "beta must be finite"),
        (
            lambda api: api.heatmap_confidence(MAPS, torch.ones(2), -1, coords="pixel"),
            "radius must be zero or more",
        ),
        (lambda api: api.heatmap_confidence(MAPS, torch.ones(2), math.nan, coords="pixel"), "radius"),
        (
            lambda api: api.heatmap_confidence(MAPS, torch.ones(2), torch.ones(3), coords="pixel"),
            "radius must broadcast",
        ),
        (
            lambda api: api.heatmap_confidence(MAPS, torch.ones(4), 1, coords="pixel"),
            "positions must have 1, 2 or 3",
        ),
        (
            lambda api: api.heatmap_confidence(MAPS, torch.ones(3, 2), 1, coords="pixel"),
            "positions must broadcast",
        ),
        (
            lambda api: api.heatmap_confidence(MAPS, [1, 1], 1, coords="pixel"),
            "positions must be a torch.Tensor",
        ),
        (lambda api: api.heatmap_confidence(MAPS, torch.ones(2), 1, coords=None), "coords"),
        (
            lambda api: api.heatmap_confidence(MAPS, torch.ones(2), 1, coords="unit", beta=math.inf),
            "beta must be finite",
        ),
    ],
)
@pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])
def test_bad_input(api, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(api)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: soft_argmax(-MAPS, 2, from_logits=False), "non-negative"),
        (
            lambda: heatmap_divergence(MAPS, torch.ones(2, 2), -torch.ones(2), coords="pixel"),
            "sigma must be positive",
        ),
        (lambda: heatmap_divergence(MAPS, target=-MAPS, ndim=2), "target must not be negative"),
        (
            lambda: heatmap_confidence(MAPS, torch.ones(2), -torch.ones(2), coords="pixel"),
            "radius must not be",
        ),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()
