"""Score a predicted mesh or cloud against a target, or each file of a folder against its namesake."""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from geomops.fields.surface_metrics import SAMPLES, Errors, SurfaceMetrics, measure_surfaces
from geomops.io.meshes import load_mesh
from geomops.io.points import is_cloud_file, load_points
from geomops.io.writing import write_whole
from geomops.plot import new_figure

from .folders import find_files

_EXTENSIONS = {".obj", ".ply", ".stl", ".off", ".glb", ".xyz", ".npy"}
_THRESHOLD_FRACTION = 0.01
_MOST_DRAWN = 50_000
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predicted", type=Path, metavar="PREDICTED", help="a mesh or cloud file, or a folder")
    parser.add_argument("target", type=Path, metavar="TARGET", help="a file or folder of the same kind")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="DISTANCE",
        help="for precision and recall (default 1%% of the diagonal of each target's box)",
    )
    parser.add_argument(
        "--samples", type=int, default=SAMPLES, metavar="N", help=f"per mesh (default {SAMPLES:,})"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--picture",
        type=Path,
        metavar="PATH",
        help="draw the errors: to a PNG file, or for folders into a folder",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")


def _files_by_name(folder: Path) -> dict[str, list[Path]]:
    """A name is the path within the folder, without its extension."""
    found: dict[str, list[Path]] = {}
    for path in find_files(folder, _EXTENSIONS):
        if isinstance(path, OSError):
            raise path  # A folder that cannot be listed must not vanish from the mean.
        found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    return found


def _only(paths: list[Path], name: str, folder: Path) -> Path:
    if not paths:
        raise ValueError(f"{folder} has no file named {name}")
    if len(paths) > 1:
        raise ValueError(f"{' and '.join(map(str, paths))} have the same name; keep one")
    return paths[0]


def _load(path: Path, device: str) -> tuple[Tensor, Tensor | None]:
    first, second = (load_points if is_cloud_file(path) else load_mesh)(path, dtype=torch.float64)
    return first.to(device), second


def _diagonal(points: Tensor, faces: Tensor | None) -> float:
    if faces is not None and not faces.is_floating_point():
        points = points[faces.unique().to(points.device)]
    return float((points.amax(0) - points.amin(0)).norm())


def _draw(path: Path, sides: dict[str, Errors], threshold: float) -> None:
    """Each surface from both ends of the target's thinnest axis, coloured by its distance to the other."""
    figure = new_figure(2, 2)
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    drawn = {}
    for name, side in sides.items():
        step = math.ceil(len(side.points) / _MOST_DRAWN)
        points = torch.nn.functional.pad(side.points[::step].cpu(), (0, 3 - side.points.shape[1]))
        drawn[name] = points, side.distance[::step].cpu()
    target = drawn["target"][0]
    depth = 2 - int((target.amax(0) - target.amin(0)).flip(0).argmin())
    across, up = ((2, 1), (0, 2), (0, 1))[depth]
    top = max(threshold, *(float(distance.quantile(0.99)) for _, distance in drawn.values()))
    for column, (name, (points, distance)) in enumerate(drawn.items()):
        for row, sign in enumerate((1, -1)):
            order, panel = (sign * points[:, depth]).argsort(), panels[row, column]
            size = min(500_000 / len(points), 20)
            dots = panel.scatter(
                points[order, across],
                points[order, up],
                size,
                distance[order],
                vmin=0,
                vmax=top,
                linewidths=0,
            )
            view = f"{'+' if sign > 0 else '-'}{'xyz'[depth]} side"
            panel.set(title=f"{name}: {view}", xlabel="xyz"[across], ylabel="xyz"[up], aspect="equal")
    figure.colorbar(dots, ax=panels, shrink=0.7, extend="max", label="distance to the other surface")
    with write_whole(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")


def _compare(predicted: Path, target: Path, picture: Path | None, options: argparse.Namespace) -> Row:
    surfaces = _load(predicted, options.device), _load(target, options.device)
    threshold = (
        _THRESHOLD_FRACTION * _diagonal(*surfaces[1]) if options.threshold is None else options.threshold
    )
    try:
        metrics, there, back = measure_surfaces(*surfaces, threshold, options.samples, 0)
    except ValueError as error:
        raise ValueError(f"cannot compare {predicted} with {target}: {error}") from error
    if picture is not None:
        _draw(picture, {"predicted": there, "target": back}, threshold)
    return {**metrics._asdict(), "threshold": threshold}


def _compare_folders(options: argparse.Namespace) -> Row:
    folders = options.predicted, options.target
    files = [_files_by_name(folder) for folder in folders]
    names = sorted({*files[0], *files[1]})
    if not names:
        raise ValueError(f"neither {folders[0]} nor {folders[1]} holds a mesh or cloud file")
    rows, failures = {}, {}
    for name in names:
        picture = options.picture and options.picture / f"{name}.png"
        if picture:
            picture.parent.mkdir(parents=True, exist_ok=True)
        try:
            predicted, target = (
                _only(own.get(name, []), name, at) for own, at in zip(files, folders, strict=True)
            )
            rows[name] = _compare(predicted, target, picture, options)
        except (ValueError, OSError, MemoryError) as error:
            failures[name] = str(error)
            print(f"geomops: {error}", file=sys.stderr)
    given = {
        key: [row[key] for row in rows.values() if row[key] is not None] for key in SurfaceMetrics._fields
    }
    return {
        "pairs": rows,
        "failures": failures,
        "mean": {key: statistics.fmean(values) if values else None for key, values in given.items()},
        "pairs_in_mean": {key: len(values) for key, values in given.items()},
    }


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _folder_table(report: Row) -> list[list[str]]:
    keys, total = [*SurfaceMetrics._fields, "threshold"], len(report["pairs"]) + len(report["failures"])
    return [
        ["name", *keys],
        *([name, *(_shown(row[key]) for key in keys)] for name, row in report["pairs"].items()),
        *([name, "FAILED"] for name in report["failures"]),
        ["mean", *map(_shown, report["mean"].values())],
        ["pairs in mean", *(f"{count} of {total}" for count in report["pairs_in_mean"].values())],
    ]


def _print_table(lines: list[list[str]]) -> None:
    widths = [max(len(line[i]) for line in lines if i < len(line)) for i in range(len(lines[0]))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def run(options: argparse.Namespace) -> None:
    if options.samples < 1:
        raise ValueError(f"--samples must be at least 1, got {options.samples}")
    if options.threshold is not None and not 0 <= options.threshold < math.inf:
        raise ValueError(f"--threshold must be a finite distance of at least 0, got {options.threshold}")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    for path in options.predicted, options.target:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
    are_folders = options.predicted.is_dir()
    if are_folders != options.target.is_dir():
        raise ValueError(f"{options.predicted} and {options.target} must be two files or two folders")
    if are_folders:
        report = _compare_folders(options)
        lines = _folder_table(report)
    else:
        report = _compare(options.predicted, options.target, options.picture, options)
        lines = [[key, _shown(value)] for key, value in report.items()]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(lines)
    if are_folders and report["failures"]:
        raise ValueError(f"the means leave out {', '.join(report['failures'])}")
