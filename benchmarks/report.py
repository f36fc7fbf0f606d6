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
    ("cast_rays", "camera", FORWARD),
    ("chamfer_distance", "100,000 points", FORWARD),
    ("grid_sdf", "linear", BOTH),
    ("gaussian_field", "wide", BOTH),
    ("marching_cubes", "", FORWARD),
    ("skin", "linear", BOTH),
    ("BodyModel", "batch 32", BOTH),
]
# The large works that are also timed on several thread counts, as a pytest expression.
BY_THREADS = " or ".join(
    f"({words.replace(' ', ' and ')})"
    for words in (
        "soft_argmax-64_17_64_48 backward",
        "soft_argmax-8_17 backward",
        "laplacian-16_ backward",
        "laplacian_loss-uniform",
        "spiral_conv-32_5_000_32_32 backward",
        "MeshSDF sample_grid",
        "grid_sdf linear backward",
        "gaussian_field wide backward",
        "marching_cubes",
        "BodyModel-batch_256",
    )
)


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


def work_name(row):
    return row["work"] + ("" if row["input"] == "generated" else f", {cell(row['input'])}")


def pass_name(row):
    return ("F+B" if row["pass"] == BOTH else "F") + (", graph" if row["launch"] == "graph" else "")


def table_row(ours, peer):
    cells = [
        work_name(ours),
        pass_name(ours),
        figure(ours["median_ms"]),
        figure(ours["floor_ms"]),
        "",
        "",
        "",
    ]
    memory = f"{float(ours['peak_mb']):,.0f}"
    if peer:
        cells[4:] = peer["implementation"], figure(peer["median_ms"]), f"**{figure(speed_up(ours, peer))}x**"
        memory += f" / {float(peer['peak_mb']):,.0f}"
    return f"| {' | '.join(cells)} | {memory} |"


def tables_by_op(pairs):
    for op in dict.fromkeys(ours["op"] for ours, _ in pairs):
        yield from ("", f"### {op}", "")
        yield "| Work | Pass | ms | Floor, ms | Fastest peer | Its ms | Speed-up | MB, ours / its |"
        yield "| --- | --- | ---: | ---: | --- | ---: | ---: | ---: |"
        yield from (table_row(ours, peer) for ours, peer in pairs if ours["op"] == op)


def table_by_threads(pairs):
    counts = " / ".join(dict.fromkeys(ours["launch"].removeprefix("threads=") for ours, _ in pairs))
    yield from (
        "",
        f"| Work | Pass | ms on {counts} threads | Gain | Last floor, ms | Last fastest peer | Speed-ups |",
    )
    yield "| --- | --- | ---: | ---: | ---: | --- | ---: |"
    for _, group in itertools.groupby(
        pairs, lambda pair: (pair[0]["op"], work_name(pair[0]), pair[0]["pass"])
    ):
        runs = list(group)
        last, peer = runs[-1]
        cells = [
            f"{last['op']}, {work_name(last)}",
            pass_name(last),
            " / ".join(figure(ours["median_ms"]) for ours, _ in runs),
            f"{speed_up(last, runs[0][0]):.1f}x",
            figure(last["floor_ms"]),
            peer["implementation"] if peer else "",
            " / ".join(f"{figure(speed_up(*pair))}x" for pair in runs if pair[1]),
        ]
        yield f"| {' | '.join(cells)} |"


def tables(path):
    pairs = list(comparisons(path))
    by_threads = pairs[0][0]["launch"].startswith("threads=")
    first = pairs[-1 if by_threads else 0][0]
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
        *(table_by_threads if by_threads else tables_by_op)(pairs),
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
    chart = new_figure(2, size=4)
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
