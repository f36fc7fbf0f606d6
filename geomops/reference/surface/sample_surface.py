"""The specification of how random numbers become points on a mesh."""

import torch
from torch import Tensor

from geomops.prepared.sparse_matrix import entry_rows


def choose(areas: Tensor, quantiles: Tensor, offsets: Tensor, face_starts: Tensor) -> tuple[Tensor, Tensor]:
    """The face at each quantile of its mesh's area, and barycentric weights from two offsets each.

    Mesh m owns the faces from face_starts[m], and the m-th equal run of the (..., N) samples. The weights are
    NaN for a mesh without a finite, positive area.
    """
    meshes, areas = face_starts.shape[0] - 1, areas.to(quantiles.dtype)
    mesh_of_face = entry_rows(face_starts, areas.shape[-1]).clamp(0, meshes - 1)
    mesh_of_sample = torch.arange(meshes, device=areas.device).repeat_interleave(
        quantiles.shape[-1] // meshes
    )
    totals = areas.new_zeros((*areas.shape[:-1], meshes)).index_add(-1, mesh_of_face, areas)
    usable = (totals > 0) & totals.isfinite()
    fractions = (areas / totals[..., mesh_of_face]).masked_fill(~usable[..., mesh_of_face], 0)
    # In the running sum, each usable mesh has a stretch of length 1.
    positions = quantiles + (usable.cumsum(-1) - usable.long())[..., mesh_of_sample]
    face = torch.searchsorted(fractions.cumsum(-1), positions, right=True)
    face = face.clamp(face_starts[mesh_of_sample], face_starts[mesh_of_sample + 1] - 1).clamp_min(0)
    root, turn = offsets[..., 0].sqrt().masked_fill(~usable[..., mesh_of_sample], torch.nan), offsets[..., 1]
    return face, torch.stack([1 - root, root * (1 - turn), root * turn], dim=-1)


def formula(vertices: Tensor, faces: Tensor, face: Tensor, barycentric: Tensor) -> Tensor:
    rows = faces[face].long().flatten(-2)
    corners = vertices.gather(-2, rows.unsqueeze(-1).expand(*rows.shape, 3)).unflatten(
        -2, (face.shape[-1], 3)
    )
    return (corners * barycentric.unsqueeze(-1)).sum(-2)
