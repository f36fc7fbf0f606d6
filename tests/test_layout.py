"""The layout of docs/architecture.md: imports point one way, and a family has one name in every layer."""

import ast
import importlib.util
from pathlib import Path

import pytest

import geomops

PACKAGE = Path(geomops.__file__).parent
ROOT = Path(__file__).parents[1]
FAMILIES = {"cloud", "field", "heatmap", "mesh_query", "skinning", "sparse", "spiral", "surface"}
# From the bottom up. A layer imports only from itself and from those before it.
LAYERS = "_runtime prepared common kernels reference ops fields io models nn shapes plot deploy cli"
HEIGHTS = {layer: height for height, layer in enumerate(LAYERS.split())}
SOURCES = {
    ".".join(("geomops", *path.relative_to(PACKAGE).with_suffix("").parts)): path
    for folder in (PACKAGE, PACKAGE / "kernels")  # In a checkout, that one is a link.
    for path in folder.rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(SOURCES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            yield from (f"{base}.{alias.name}" for alias in node.names)


def height_of(name):
    """The package's own files, and the public names that they export, stand level with the commands."""
    return HEIGHTS.get([*name.split("."), ""][1], HEIGHTS["cli"])


def test_imports_point_one_way():
    upward = [
        (module, name)
        for module in SOURCES
        for name in imports_of(module)
        if name.partition(".")[0] == "geomops" and height_of(name) > height_of(module)
    ]
    assert upward == []


def test_references_use_no_kernel():
    used = {name for module in SOURCES if ".reference." in module for name in imports_of(module)}
    assert [name for name in used if name.startswith(("geomops.kernels", "geomops._runtime.native"))] == []


def test_only_the_runtime_chooses_a_route():
    askers = [module for module, path in SOURCES.items() if "is_plain_eager" in path.read_text("utf-8")]
    assert askers and all(module.startswith("geomops._runtime.") for module in askers)


@pytest.mark.parametrize(
    "layer", ["geomops/ops", "geomops/reference", "kernels", "csrc", "tests", "benchmarks/cases"]
)
def test_folders_are_named_after_families(layer):
    if not (ROOT / layer).exists():
        pytest.skip("needs the checkout")
    others = {"__pycache__", "common", "emulated", "io", "jobs", "rehearsal", "saved"}
    folders = {path.name for path in (ROOT / layer).iterdir() if path.is_dir()} - others
    # The other families have their GPU kernels in CUDA C++.
    assert folders <= FAMILIES if layer == "kernels" else folders == FAMILIES
