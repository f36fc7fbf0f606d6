"""The specification of how random numbers become points on a mesh."""

import torch
from torch import Tensor

from ..prepared.sparse_matrix import entry_rows


def choose(areas: Tensor, shares: Tensor, offsets: Tensor, face_starts: Tensor) -> tuple[Tensor, Tensor]:
    """The face at each share of its mesh's area, and barycentric weights from two offsets each.

    Mesh m owns the faces from face_starts[m], and the m-th equal run of the (..., N) samples.
    """
    meshes, areas = face_starts.shape[0] - 1, areas.to(shares.dtype)
    mesh = entry_rows(face_starts, areas.shape[-1]).clamp(0, meshes - 1)
    if meshes == 1:
        totals = areas.sum(-1, keepdim=True)
    else:
        totals = areas.new_zeros((*areas.shape[:-1], meshes)).index_add(-1, mesh, areas)[..., mesh]
    # In the running sum, mesh m has the stretch from m to m + 1.
    positions = shares + torch.arange(meshes, device=areas.device).repeat_interleave(
        shares.shape[-1] // meshes
    )
    face = torch.searchsorted((areas / totals).cumsum(-1), positions, right=True).clamp_max(
        areas.shape[-1] - 1
    )
    root, turn = offsets[..., 0].sqrt(), offsets[..., 1]
    return face, torch.stack([1 - root, root * (1 - turn), root * turn], dim=-1)


def corner_rows(faces: Tensor, face: Tensor) -> Tensor:
    """(..., 3N, 3): what gathers each sample's three corners along the vertex axis."""
    rows = faces[face].long().flatten(-2)
    return rows.unsqueeze(-1).expand(*rows.shape, 3)


def formula(vertices: Tensor, faces: Tensor, face: Tensor, barycentric: Tensor) -> Tensor:
    corners = vertices.gather(-2, corner_rows(faces, face)).unflatten(-2, (face.shape[-1], 3))
    return (corners * barycentric.unsqueeze(-1)).sum(-2)
