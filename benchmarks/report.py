"""Turns results files into the tables and chart of the docs: `python -m benchmarks.report [FILE]`.

With a file, it only prints that file's tables.
"""

import csv
import itertools
import re
import sys
from pathlib import Path

from geomops.plot import new_figure

from .sweep.table import table as sweep_table
from .work import BOTH, FORWARD, OURS

ROOT = Path(__file__).parents[1]
START, END = "<!-- results -->", "<!-- end of results -->"
# The op, a part of the work's name, and the pass of each bar of the chart. Several inputs give their median.
HEADLINES = [
    ("soft_argmax", "64 × 17 × 64 × 48", BOTH),
    ("heatmap_divergence", "", BOTH),
    ("laplacian", "32 × 3,000", BOTH),
    ("laplacian_loss", "cotangent", BOTH),
    ("spiral_conv", "32 → 32", BOTH),
    ("MeshSDF", "lattice, signed", FORWARD),
    ("grid_sdf", "linear", BOTH),
    ("gaussian_field", "wide", BOTH),
    ("marching_cubes", "", FORWARD),
    ("skin", "linear", BOTH),
    ("BodyModel", "batch 32", BOTH),
]


def comparisons(path):
    """(our row, the fastest peer's row or None) for each work, input, pass and launch."""
    groups = {}
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            groups.setdefault(
                tuple(row[key] for key in ("op", "work", "input", "pass", "launch")), []
            ).append(row)
    for rows in groups.values():
        peers = [row for row in rows if row["implementation"] != OURS]
        for ours in (row for row in rows if row["implementation"] == OURS):
            yield ours, min(peers, key=lambda row: float(row["median_ms"]), default=None)


def speed_up(ours, peer):
    return float(peer["median_ms"]) / float(ours["median_ms"])


def figure(text):
    value = float(text)
    return (
        ""
        if not value > 0
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:.3g}"
        if value >= 1
        else f"{value:.2g}"
    )


def cell(text):
    """A file name, as text in a Markdown table."""
    return re.sub(r"([|\\`*<>\[\]])", r"\\\1", " ".join(text.split()))


def table_row(ours, peer):
    work = ours["work"] + ("" if ours["input"] == "generated" else f", {cell(ours['input'])}")
    passes = ("F+B" if ours["pass"] == BOTH else "F") + (", graph" if ours["launch"] == "graph" else "")
    cells = [
        work,
        passes,
        figure(ours["median_ms"]),
        figure(ours["floor_ms"]),
        "",
        "",
        "",
        "",
        f"{float(ours['peak_mb']):,.0f}",
    ]
    if peer:
        ratio = speed_up(ours, peer)
        aim = figure(ours["target"]) + (" missed" if ratio < float(ours["target"]) else "")
        cells[4:8] = peer["implementation"], figure(peer["median_ms"]), f"**{figure(ratio)}x**", aim
        cells[8] += f" / {float(peer['peak_mb']):,.0f}"
    return "| " + " | ".join(cells) + " |"


def tables(path):
    pairs = list(comparisons(path))
    first = pairs[0][0]
    with path.open(encoding="utf-8", newline="") as file:
        versions = {
            f"{re.split('[ ,]', row['implementation'])[0]} {row['version']}"
            for row in csv.DictReader(file)
            if row["version"]
        }
    lines = [
        f"## {first['hardware']}",
        "",
        f"Copy bandwidth {figure(first['copy_gb_per_s'])} GB/s, "
        f"float32 matmul {figure(first['matmul_gflop_per_s'])} GFLOP/s.",
        f"Versions: {', '.join(sorted(v for v in versions | {'torch ' + first['torch']} if not v.startswith(OURS)))}.",
    ]
    order = list(dict.fromkeys(ours["op"] for ours, _ in pairs))
    for op, group in itertools.groupby(
        sorted(pairs, key=lambda pair: order.index(pair[0]["op"])), lambda pair: pair[0]["op"]
    ):
        lines += [
            "",
            f"### {op}",
            "",
            "| Work | Pass | ms | Floor, ms | Fastest peer | Its ms | Speed-up | Aim | MB, ours / its |",
        ]
        lines += [
            "| --- | --- | ---: | ---: | --- | ---: | ---: | ---: | ---: |",
            *itertools.starmap(table_row, group),
        ]
    return "\n".join(lines)


def draw_chart(path, target):
    pairs, labels, ratios = [pair for pair in comparisons(path) if pair[1]], [], []
    for op, part, passes in HEADLINES:
        found = [
            pair
            for pair in pairs
            if (pair[0]["op"], pair[0]["pass"]) == (op, passes) and part in pair[0]["work"]
        ]
        if found:
            ours, peer = sorted(found, key=lambda pair: speed_up(*pair))[(len(found) - 1) // 2]
            labels.append(f"{op}, against {peer['implementation']}")
            ratios.append(speed_up(ours, peer))
    chart = new_figure(2, size=3.6)
    axes = chart.subplots()
    axes.bar_label(axes.barh(labels[::-1], ratios[::-1], left=0, color="#3572a5"), fmt=" %.1fx")
    axes.set(
        xscale="log",
        xlim=(1, 2 * max(ratios)),
        xlabel=f"speed-up over the fastest peer\n{pairs[0][0]['hardware']}",
    )
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(target, dpi=100)


def updated_pages():
    """Each page, with its results between the two markers."""
    results = "\n\n".join(map(tables, sorted((ROOT / "benchmarks/results").glob("*.csv"))))
    pages = {ROOT / "docs/benchmarks.md": results, ROOT / "docs/sweep.md": sweep_table()}
    for page, table in pages.items():
        before, rest = page.read_text(encoding="utf-8").split(START)
        pages[page] = f"{before}{START}\n{table}\n{END}{rest.split(END)[1]}"
    return pages


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(tables(Path(sys.argv[1])))
    else:
        for page, text in updated_pages().items():
            page.write_text(text, encoding="utf-8")
        draw_chart(ROOT / "benchmarks/results/cpu.csv", ROOT / "docs/speed.png")
