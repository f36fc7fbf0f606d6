"""Fits the shape and pose of a real body model to noisy keypoints, and then to a scan. Needs `pip install anny`."""

from collections.abc import Callable

import anny
import torch
from common import parse_options
from torch import Tensor
from tqdm import trange

import geomops
from geomops.plot import new_figure

BETAS, KEYPOINT_NOISE, SCAN_NOISE = 10, 0.02, 0.002  # Anny is in metres.
# The person to find: axis-angle turns of some of Anny's bones.
STRIDE = {
    "root": (0, 0, 0.4),
    "spine03": (0.15, 0, -0.2),
    "neck01": (0.1, 0, 0.3),
    "upperleg01.L": (-0.7, 0, 0),
    "lowerleg01.L": (0.9, 0, 0),
    "upperleg01.R": (0.3, 0.1, 0),
    "upperarm01.L": (0, -1.0, 0),
    "lowerarm01.L": (0, -0.6, 0),
    "upperarm01.R": (0, -0.3, 0.4),
    "lowerarm01.R": (0, 0, 0.7),
}
PHENOTYPE = {"gender": 0.8, "age": 0.7, "muscle": 0.7, "weight": 0.9, "height": 0.3}


def body_model(source: anny.Anny) -> geomops.nn.BodyModel:
    """Anny's rig, whose betas are the whitened principal components of random adults, as SMPL's are."""
    phenotypes = {name: torch.rand(200) for name in source.phenotype_labels} | {
        "age": 0.5 + torch.rand(200) / 2
    }
    rest = source.get_rest_model(source.get_phenotype_blendshape_coefficients(**phenotypes))
    pca = geomops.PCA.fit(torch.cat([rest["rest_vertices"], rest["rest_bone_heads"]], 1), BETAS)
    sizes = [len(source.template_vertices), source.bone_count]
    template, joint_template = pca.mean.split(sizes)
    shapedirs, joint_dirs = (pca.components.movedim(0, -1) * pca.variance.sqrt()).split(sizes)
    return geomops.nn.BodyModel(
        template,
        shapedirs,
        joint_template=joint_template,
        joint_dirs=joint_dirs,
        parents=source.bone_parents,
        weights=torch.zeros(sizes).scatter_add(1, source.vertex_bone_indices, source.vertex_bone_weights),
        faces=source.faces,
    )


def minimize(name: str, data_term: Callable[[], Tensor], rate: float, steps: int) -> Tensor:
    """Adds Gaussian priors to a term that is in units of the noise, and returns the fitted vertices."""
    optimizer = torch.optim.Adam(
        [{"params": [betas], "lr": 5 * rate}, {"params": [pose, shift]}], rate, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=name):
        optimizer.zero_grad()
        (data_term() + betas.square().sum() + (pose[1:] / 0.25).square().sum()).backward()
        optimizer.step()
        schedule.step()
    return model(betas, pose, shift).vertices.detach()


def keypoint_term() -> Tensor:
    return ((keypoints(betas, pose, shift) - seen) / KEYPOINT_NOISE).square().sum()


def scan_term() -> Tensor:
    distances = surface.update(model(betas, pose, shift).vertices)(scan[torch.randint(len(scan), (3000,))])
    # The logarithm keeps far points from dragging the wrong limb.
    return keypoint_term() + (distances / 0.01).square().log1p().sum()


options = parse_options(__doc__, takes_mesh=False)
source = anny.Anny(skinning_method="lbs").float()  # The first use prepares a cache, which takes a while.
model, regressor = body_model(source), anny.KeypointsRegressor.coco(source).regression_weights
keypoints = model.keypoints(regressor)

# Anny itself poses the person, so the truth is not made by the model that is fitted.
turns = torch.tensor([STRIDE.get(bone, (0, 0, 0)) for bone in source.bone_labels])
motions = torch.eye(4).repeat(1, source.bone_count, 1, 1)
motions[..., :3, :3] = geomops.axis_angle_to_matrix(turns)
truth = source(motions, PHENOTYPE)["vertices"][0]
seen = regressor @ truth + KEYPOINT_NOISE * torch.randn(len(regressor), 3)
scan = geomops.sample_surface(truth, geomops.Topology(model.faces), 20_000).points + SCAN_NOISE * torch.randn(
    20_000, 3
)

betas, pose, shift = (torch.zeros(size, requires_grad=True) for size in (BETAS, (model.num_joints, 3), 3))
steps = 60 if options.quick else 400
fits = {"at the start": model(betas).vertices.detach()}
fits["from keypoints"] = minimize("keypoints", keypoint_term, 0.03, steps)
surface = geomops.MeshSDF(fits["from keypoints"], model.faces, signed=False)
fits["from the scan"] = minimize("scan", scan_term, 0.01, steps)
geomops.save_mesh(options.output / "fit_body.obj", fits["from the scan"], model.faces)

figure = new_figure(3)
target, *panels = figure.subplots(1, 4, sharex=True, sharey=True)
upright = torch.tensor([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # Anny stands along z, and pictures look down z.
target.scatter(*(scan @ upright)[:, :2].T, s=0.3, c=(scan @ upright)[:, 2], cmap="gray_r", linewidths=0)
target.scatter(*(seen @ upright)[:, :2].T, s=12, c="red")
target.set(aspect="equal", title="scan and keypoints")
for (name, vertices), panel in zip(fits.items(), panels, strict=True):
    errors = 1000 * (vertices - truth).norm(dim=1)
    print(f"mean error of the vertices {name}: {errors.mean():.1f} mm")
    geomops.plot_mesh(vertices @ upright, model.faces, errors, ax=panel).set_title(
        f"{name}: {errors.mean():.1f} mm"
    )
figure.savefig(options.output / "fit_body.png")
