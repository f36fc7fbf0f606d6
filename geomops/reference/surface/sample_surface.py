"""The specification of how random numbers become points on a mesh."""

import torch
from torch import Tensor

from geomops.common.row_sums import take_rows
from geomops.prepared.sparse_matrix import entry_rows


def _count_up_to(rising: Tensor, positions: Tensor) -> Tensor:
    """How many of the rising values are at most each position. torch.searchsorted has no ONNX operator."""
    size, count = int(rising.shape[-1]), torch.zeros_like(positions, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = (count + 2**bit).clamp_max(size)
        count = torch.where(rising.gather(-1, further - 1) <= positions, further, count)
    return count


def choose(areas: Tensor, quantiles: Tensor, offsets: Tensor, face_starts: Tensor) -> tuple[Tensor, Tensor]:
    """The face at each quantile of its mesh's area, and barycentric weights from two offsets each.

    Mesh m owns the faces from face_starts[m], and the m-th equal run of the (..., N) samples. The weights are
    NaN for a mesh without a finite, positive area.
    """
    meshes, areas = face_starts.shape[0] - 1, areas.to(quantiles.dtype)
    mesh_of_face = entry_rows(face_starts, areas.shape[-1]).long().clamp(0, meshes - 1)
    mesh_of_sample = torch.arange(meshes, device=areas.device).repeat_interleave(
        quantiles.shape[-1] // meshes
    )
    totals = areas.new_zeros((*areas.shape[:-1], meshes)).scatter_add(
        -1, mesh_of_face.expand_as(areas), areas
    )
    usable = (totals > 0) & totals.isfinite()
    fractions = (areas / totals[..., mesh_of_face]).masked_fill(~usable[..., mesh_of_face], 0)
    # In the running sum, each usable mesh has a stretch of length 1.
    positions = quantiles + (usable.cumsum(-1) - usable.long())[..., mesh_of_sample]
    face = _count_up_to(fractions.cumsum(-1), positions)
    face = face.clamp(
        face_starts.long()[mesh_of_sample], face_starts.long()[mesh_of_sample + 1] - 1
    ).clamp_min(0)
    root, turn = offsets[..., 0].sqrt().masked_fill(~usable[..., mesh_of_sample], torch.nan), offsets[..., 1]
    return face, torch.stack([1 - root, root * (1 - turn), root * turn], dim=-1)


def formula(vertices: Tensor, faces: Tensor, face: Tensor, barycentric: Tensor) -> Tensor:
    rows = take_rows(faces, face).long().flatten(-2)
    corners = vertices.gather(-2, rows.unsqueeze(-1).expand(*rows.shape, 3)).unflatten(
        -2, (face.shape[-1], 3)
    )
    return (corners * barycentric.unsqueeze(-1)).sum(-2)
