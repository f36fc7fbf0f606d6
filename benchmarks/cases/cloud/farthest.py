import functools

import numpy as np
import torch

import geomops
from benchmarks.case import FORWARD, Peer, Problem, case, compiled, library, nbytes

from .neighbors import all_squares, as_arrays, near_surface

LARGE = [(1, 100_000, 4096)]


def farthest_step(cloud, nearest, last):
    nearest = torch.minimum(nearest, all_squares(cloud.take_along_dim(last[..., None], -2), cloud)[..., 0, :])
    return nearest, nearest.argmax(-1, keepdim=True)


def farthest_loop(cloud, count, step=farthest_step):
    nearest = torch.full_like(cloud[..., 0], torch.inf)
    chosen = [torch.zeros_like(nearest[..., :1], dtype=torch.int64)]
    while len(chosen) < count:
        nearest, last = step(cloud, nearest, chosen[-1])
        chosen.append(last)
    return torch.cat(chosen, -1)


def fpsample_buckets(count):
    from fpsample import bucket_fps_kdline_sampling

    def sample(clouds):
        each = [bucket_fps_kdline_sampling(cloud, count, 7, start_idx=0) for cloud in as_arrays(clouds)]
        return np.stack(each).astype(np.int64)

    return sample


def covering_error(clouds, theirs, ours):
    """fpsample starts elsewhere, so this compares how far the clouds lie from each sample."""
    from scipy.spatial import KDTree

    radii = [
        np.mean(
            [
                KDTree(cloud[rows]).query(cloud)[0].max()
                for cloud, rows in zip(clouds.numpy(), chosen, strict=True)
            ]
        )
        for chosen in (torch.as_tensor(x).cpu().numpy() for x in (theirs, ours))
    ]
    return abs(radii[1] / radii[0] - 1)


@case(
    "farthest_points",
    "{2} of {0} × {1} points",
    tiny=(1, 7, 3),
    sizes=LARGE,
    odd=(3, 1103, 101),
    more=[(1, 500_000, 64)],
    gpu=LARGE,
    passes=(FORWARD,),
)
def farthest(setting, batch, size, count):
    clouds = near_surface(setting, batch, size)

    def compiled_loop():
        return functools.partial(farthest_loop, count=count, step=compiled(farthest_step).prepare())

    peers = {
        "eager": Peer(lambda: functools.partial(farthest_loop, count=count), devices=("cpu",)),
        "compiled": Peer(compiled_loop, compiled=True),
    }
    if count > 1000:  # Fewer samples from another start cover the cloud too differently to be checked.
        peers["fpsample"] = library(fpsample_buckets, count)
    return Problem(
        [clouds],
        lambda x: geomops.farthest_points(x, count),
        peers,
        check=functools.partial(covering_error, clouds),
        tolerance=0.03,
        floor=[(nbytes(clouds) + 8 * count, 0)],
    )
