import torch

from tests.case import Case, normal, uniform


def gaussians(ndim, shared=False, main=False):
    def inputs(batch):
        own = (*(() if shared else batch), 5)
        rotations = normal(*own, 4) if ndim == 3 else normal(*own)
        return [
            normal(*batch, 19, ndim),
            normal(*own, ndim),
            uniform(0.5, 2, *own, ndim),
            rotations,
            normal(*own),
        ]

    def call(api, _, points, means, scales, rotations, weights):
        return api.gaussian_field(points, means, scales=scales, rotations=rotations, weights=weights)

    return Case(
        "gaussian_field",
        f"{ndim}d",
        inputs,
        call,
        batched=1 if shared else None,
        units=((1, 1, 1, 0, 0), (0,)),
        cuda_module=True,
        main=main,
    )


def from_covariances(ndim):
    return Case(
        "gaussian_field",
        f"covariances-{ndim}d",
        lambda batch: [
            normal(*batch, 9, ndim),
            normal(*batch, 3, ndim),
            torch.eye(ndim) + uniform(-0.25, 0.25, *batch, 3, ndim, ndim),
        ],
        lambda api, _, points, means, covariances: api.gaussian_field(points, means, covariances=covariances),
        units=((1, 1, 2), (0,)),
        cuda_module=True,
    )


def axis_aligned(ndim):
    return Case(
        "gaussian_field",
        f"scales-{ndim}d",
        lambda batch: [normal(*batch, 9, ndim), normal(*batch, 3, ndim), uniform(0.5, 2, *batch, 3, ndim)],
        lambda api, _, points, means, scales: api.gaussian_field(points, means, scales=scales),
        units=((1, 1, 1), (0,)),
        cuda_module=True,
    )


CASES = [
    axis_aligned(2),
    axis_aligned(3),
    gaussians(3, main=True),
    gaussians(2, shared=True),
    from_covariances(2),
    from_covariances(3),
]
