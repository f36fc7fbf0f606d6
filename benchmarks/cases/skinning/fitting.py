"""A whole job: a body's shape, pose and offsets are fitted to a scan."""

import numpy as np
import torch

import geomops
from benchmarks.case import FORWARD, Peer, Problem, case
from benchmarks.cases.mesh_query.peers import as_array, closest_points, open3d_scene
from benchmarks.cases.sparse.peers import as_csr, product_with

from .body import Body
from .skin import SMPL, rig

TO_SCAN, FROM_SCAN = "vertices to the scan", "scan points to the body"


def fit(sizes, posed, distance_term, laplacian_term, chosen, keypoints, steps):
    """The loop that both sides share. `posed` takes the betas, the pose, the translation and the offsets."""
    *rigging, offsets = variables = [keypoints.new_zeros(size, requires_grad=True) for size in sizes]
    optimizer = torch.optim.Adam(
        [{"params": rigging, "lr": 1e-2}, {"params": [offsets], "lr": 1e-4}], fused=True
    )
    for _ in range(steps):
        vertices = posed(*variables)
        keypoint_term = torch.nn.functional.mse_loss(vertices.index_select(0, chosen), keypoints)
        loss = distance_term(vertices) + 10 * laplacian_term(offsets) + keypoint_term
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return posed(*variables).detach()


def uniform_laplacian(faces, count):
    edges = torch.cat([faces[:, [0, 1]], faces[:, [1, 2]], faces[:, [2, 0]]])
    rows, columns = torch.cat([edges, edges.flip(1)]).unique(dim=0).T
    diagonal, weights = torch.arange(count), -1 / torch.bincount(rows)[rows]
    indices = torch.stack([torch.cat([rows, diagonal]), torch.cat([columns, diagonal])])
    return torch.sparse_coo_tensor(
        indices, torch.cat([weights, torch.ones(count)]), check_invariants=False
    ).coalesce()


def open3d_distance_term(direction, scan, faces):
    """Open3D finds the closest points, and torch differentiates the distances to them."""
    triangles = faces.numpy().astype(np.uint32)
    if direction == TO_SCAN:
        scene = open3d_scene(scan, triangles)
        return lambda x: (x - torch.from_numpy(closest_points(scene, x.detach()))).square().sum(1).mean()

    def from_scan(vertices):
        scene = open3d_scene(vertices.detach(), triangles)
        found = scene.compute_closest_points(as_array(scan), nthreads=torch.get_num_threads())
        corners = faces.index_select(0, torch.from_numpy(found["primitive_ids"].numpy().astype(np.int64)))
        uv = torch.from_numpy(found["primitive_uvs"].numpy())
        barycentric = torch.cat([1 - uv.sum(1, keepdim=True), uv], 1).unsqueeze(2)
        closest = (barycentric * vertices.index_select(0, corners.flatten()).view(-1, 3, 3)).sum(1)
        return (scan - closest).square().sum(1).mean()

    return from_scan


@case(
    "job: fit a body to a scan",
    "{} vertices, {} steps, {}",
    tiny=(162, 3, TO_SCAN),
    sizes=[(13_380, 200, TO_SCAN)],
    more=[(13_380, 200, FROM_SCAN)],
    passes=(FORWARD,),
)
def fit_to_a_scan(setting, count, steps, direction):
    """The loss has a distance, a Laplacian and a keypoint term. Both sides build their search tree in the job."""
    body, faces = Body(setting, *rig(setting, count, len(SMPL)), SMPL, 10), setting.mesh_of(count).faces
    count, topology = len(body.template), geomops.Topology(faces)
    sizes, chosen = [(10,), (3 * len(SMPL),), (3,), (count, 3)], torch.randint(count, (25,))
    clothes = 0.01 * (7 * body.template.roll(1, 1)).sin()
    scan = body.model(
        torch.randn(10), 0.1 * torch.randn(3 * len(SMPL)), 0.05 * torch.randn(3), offsets=clothes
    ).vertices

    def ours(scan, keypoints):
        sdf = geomops.MeshSDF(scan if direction == TO_SCAN else body.template, faces, signed=False)
        return fit(
            sizes,
            lambda betas, pose, shift, offsets: body.model(betas, pose, shift, offsets=offsets).vertices,
            lambda x: (sdf(x) if direction == TO_SCAN else sdf.update(x)(scan)).square().mean(),
            lambda offsets: geomops.laplacian_loss(offsets, topology, squared=True),
            chosen,
            keypoints,
            steps,
        )

    def peer():
        import open3d  # noqa: F401
        from smplx.lbs import lbs

        laplacian = product_with(uniform_laplacian(faces, count), as_csr)
        template, shapes, poses, regressor, parents, weights = body.smplx_arrays()

        def posed(betas, pose, shift, offsets):
            # Offsets in smplx's template would move the joints, so those are regressed from extra vertices.
            given = torch.cat([template + offsets, joint_template])
            return lbs(betas[None], pose[None], given, *extended)[0][0, :count] + shift

        joint_template, joints = body.joint_template, len(SMPL)
        extended = (
            torch.cat([shapes, body.joint_dirs.view(joints, 3, -1)]),
            torch.nn.functional.pad(poses, (0, 3 * joints)),
            torch.cat([torch.zeros_like(regressor), torch.eye(joints)], 1),
            parents,
            torch.cat([weights, torch.eye(joints)]),
        )
        return lambda scan, keypoints: fit(
            sizes,
            posed,
            open3d_distance_term(direction, scan, faces),
            lambda offsets: laplacian(offsets).square().sum(1).mean(),
            chosen,
            keypoints,
            steps,
        )

    keypoints = scan[chosen] + 0.003 * torch.randn(25, 3)
    return Problem([scan, keypoints], ours, {"smplx, Open3D and torch CSR": Peer(peer)}, tolerance=1e-3)
