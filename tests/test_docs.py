import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import geomops
from tools import api_index

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs_in_order(page, tmp_path):
    pytest.importorskip("trimesh")
    text = page.read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL))
    commands = [
        shlex.split(line)[1:] for line in re.findall(r"^python -m geomops .*", text, flags=re.MULTILINE)
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(geomops.__file__).parents[1]), "MPLBACKEND": "agg"}
    for arguments in ["-c", code], *commands:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_links_lead_somewhere_and_every_public_name_is_documented():
    texts = [page.read_text("utf-8") for page in PAGES]
    for page, text in zip(PAGES, texts, strict=True):
        for target in re.findall(r"\]\(([\w./-]+)\)", text):
            assert (page.parent / target).exists(), (page.name, target)
    functions = [
        name
        for module in (geomops, geomops.nn)
        for name in module.__all__
        if not hasattr(getattr(module, name), "_fields")
    ]
    assert [name for name in functions if not any(name in text for text in texts)] == []


def test_the_api_index_is_up_to_date():
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == api_index.index(), "run python -m tools.api_index"
