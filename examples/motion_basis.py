"""Learns a trajectory basis from BVH motion clips, and shows that it approaches the DCT."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import geomops
from geomops.plot import new_figure

FRAMES, COMPONENTS = 48, 6


def joint_positions(path: Path) -> Tensor:
    """(T, J, 3), relative to the root. The first frame is left out, since it is often an added T-pose."""
    skeleton, motion = path.read_text(encoding="latin-1").split("MOTION")
    words, open_joints = iter(skeleton.split()), [-1]
    parents, rest, channels = [], [], []
    for word in words:
        if word == "{":
            parents.append(open_joints[-1])
            open_joints.append(len(rest))
        elif word == "}":
            open_joints.pop()
        elif word == "OFFSET":
            rest.append(
                torch.tensor([float(next(words)) for _ in range(3)]) + (rest[parents[-1]] if rest else 0)
            )
        elif word == "CHANNELS":
            channels += [(open_joints[-1], next(words)) for _ in range(int(next(words)))]
    frames = torch.tensor([float(word) for word in motion.split()[5:]]).view(-1, len(channels))[1:]
    rotations = torch.eye(3).repeat(len(frames), len(rest), 1, 1)
    for (joint, name), values in zip(channels, frames.T, strict=True):
        if name.endswith("rotation"):
            turn = geomops.axis_angle_to_matrix(
                values.deg2rad()[:, None] * torch.eye(3)["XYZ".index(name[0])]
            )
            rotations[:, joint] = rotations[:, joint] @ turn
    return geomops.kinematic_chain(rotations, torch.stack(rest), parents)[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clips", type=Path, nargs="+", help="BVH files")
parser.add_argument(
    "--output", type=Path, default=Path("output"), help="the folder for results (default output)"
)
options = parser.parse_args()
learned = geomops.trajectory_basis([joint_positions(path) for path in options.clips], FRAMES, COMPONENTS)
dct = geomops.dct_basis(FRAMES, COMPONENTS)
figure = new_figure(3, 2, size=2.5)
for i, panel in enumerate(figure.subplots(2, 3, sharey=True).flat):
    print(f"cosine of component {i} with its DCT vector: {learned[:, i] @ dct[:, i]:.3f}")
    panel.plot(learned[:, i], label="learned")
    panel.plot(dct[:, i], "--", label="DCT")
    panel.set(title=f"component {i}", xlabel="frame")
figure.axes[0].legend()
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "motion_basis.png")
