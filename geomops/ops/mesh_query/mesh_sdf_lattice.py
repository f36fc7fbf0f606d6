"""Signed distances at the nodes of a lattice, which are never stored."""

from collections.abc import Sequence

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.argument_blocks import Block, named_tuple
from geomops._runtime.checks import check_exact
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.mesh_query import SIGNS

from .arguments import DistanceOptions, Meshes, check_distance_options, check_meshes, mesh_count
from .kernel_inputs import mesh_inputs


class _Axes(Block):
    x: Tensor
    y: Tensor
    z: Tensor


@named_tuple
class _Arguments(DistanceOptions, Meshes, _Axes):
    pass


class _MeshSDFLattice(Op[_Arguments]):
    """Every tree at the nodes x × y × z. It stores no face per node, and so has no derivative."""

    name = "mesh_sdf_lattice"
    Arguments = _Arguments
    exportable = False

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_meshes(a, may_build=False)
        check_distance_options(a)
        for name, axis in ("x", a.x), ("y", a.y), ("z", a.z):
            check_exact(name, axis, a.vertices.dtype, "N")
        trees = a.vertices.shape[0] * mesh_count(a)
        return (((trees, a.x.shape[0], a.y.shape[0], a.z.shape[0]), a.vertices.dtype),)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if len(a.vertices) > 0:
            options, axes = (SIGNS.index(a.sign), a.inside, a.outside), contiguous(a.x, a.y, a.z)
            native.run_native("mesh_sdf_lattice", *mesh_inputs(a), *options, *axes, *results)


lattice_op = _MeshSDFLattice()
