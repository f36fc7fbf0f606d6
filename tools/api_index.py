"""Writes docs/api.md: every public name, the first sentence of its docstring, and the page that says most about it."""

import inspect
import re
from pathlib import Path

import geomops

DOCS = Path(__file__).parents[1] / "docs"
NOT_TOPICS = {
    "adding-an-op",
    "api",
    "architecture",
    "benchmarks",
    "contract",
    "examples",
    "gpu",
    "install",
    "migration",
}
_LISTED = 1000  # The README's table of pages outweighs any count of mentions.
HEAD = """# API index

`help(geomops.<name>)` gives each name's formula, shapes and options, with an example. `geomops.reference` has the
functions that have kernels again, in plain PyTorch, under the same names.

| Name | Is | Page |
| --- | --- | --- |
"""


def summary(public: object) -> str:
    paragraph = " ".join(str(inspect.getdoc(public)).partition("\n\n")[0].split())
    return re.split(r"(?<=[^.]\.)(?<!et al\.) ", paragraph)[0].replace("|", r"\|")


def index() -> str:
    pages = {
        page.stem: page.read_text("utf-8")
        for page in sorted(DOCS.glob("*.md"))
        if page.stem not in NOT_TOPICS
    }
    rows, readme = [], (DOCS.parent / "README.md").read_text("utf-8")
    for prefix, package in ("", geomops), ("nn.", geomops.nn):
        for name in sorted(package.__all__, key=str.lower):
            if not inspect.ismodule(public := getattr(package, name)):
                counts = {stem: len(re.findall(rf"[`.]{name}\b", text)) for stem, text in pages.items()}
                for stem in re.findall(rf"^\| \[.*\(docs/([\w-]+)\.md\) \| .*`{name}`", readme, re.MULTILINE):
                    counts[stem] = counts.get(stem, 0) + _LISTED * (stem in pages)
                stem = max(counts, key=counts.__getitem__)
                title = pages[stem].partition("\n")[0].removeprefix("# ")
                link = f"[{title}]({stem}.md)" if counts[stem] and not hasattr(public, "_fields") else ""
                rows.append(f"| `{prefix}{name}` | {summary(public)} | {link} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    (DOCS / "api.md").write_text(index(), "utf-8")
