"""Writes the tables of docs/benchmarks.md, and the README's figures and chart, from the results files.

`python -m benchmarks.report FILE` only prints every run of that file.
"""

import re
import statistics
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from geomops.plot import new_figure

from . import results
from .case import BOTH, OURS

ROOT = Path(__file__).parents[1]
START, END = "<!-- results -->", "<!-- end of results -->"
FAMILIES = "heatmap", "sparse", "surface", "spiral", "mesh_query", "cloud", "field", "skinning"
# The cases of the chart, and those that the README also gives in words.
CHART = (
    *("soft_argmax, 2D", "heatmap_divergence, JS plus soft_argmax", "laplacian", "laplacian_loss, cotangent"),
    *(
        "spiral_conv",
        "MeshSDF, signed",
        "MeshSDF.cast_rays, camera",
        "chamfer_distance",
        "grid_sdf, 3D linear",
    ),
    *("gaussian_field, wide", "marching_cubes", "skin, linear", "BodyModel"),
)
HEADLINES = "spiral_conv", "laplacian", "soft_argmax, 2D", "MeshSDF, signed", "chamfer_distance"
PEER_NAMES = {"eager": "eager PyTorch", "compiled": "compiled PyTorch"}


class Outcome(NamedTuple):
    """Our row of one run and launch, the fastest peer's, and those of the peers that are missing."""

    ours: dict
    peer: dict | None
    missing: list

    @property
    def ratio(self):
        return float(self.peer["median_ms"]) / float(self.ours["median_ms"])

    @property
    def is_plain(self):
        return not self.ours["variant"] and self.ours["role"] != "tiny" and self.ours["launch"] == "eager"


def outcomes(path):
    found = []
    for rows in results.read(path).values():
        for ours in (row for row in rows if row["implementation"] == OURS):
            peers = [row for row in rows if row["launch"] == ours["launch"] and row is not ours]
            timed = [row for row in peers if row["median_ms"]]
            fastest = min(timed, key=lambda row: float(row["median_ms"]), default=None)
            found.append(Outcome(ours, fastest, [row for row in peers if row["note"]]))
    return found


def grouped(found, *columns):
    groups = {}
    for each in found:
        groups.setdefault(tuple(each.ours[column] for column in columns), []).append(each)
    return groups


def by_case(found):
    """A case's name -> the outcome that stands for it, and all those of its usual sizes."""
    cases = {}
    for (name,), group in grouped((each for each in found if each.is_plain), "case").items():
        shown = max(group, key=lambda each: (each.ours["role"] == "first", each.ours["pass"] == BOTH))
        cases[name] = shown, group
    return cases


def figure(value):
    value = float(value or 0)
    return "" if not value else f"{value:,.0f}" if value >= 100 else f"{value:.{3 if value >= 1 else 2}g}"


def times(ratio):
    return f"{ratio:.0f}x" if ratio >= 9.95 else f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"


def span(group):
    ratios = sorted(each.ratio for each in group if each.peer)
    return " to ".join(dict.fromkeys(map(times, ratios[:1] + ratios[-1:])))


def table(head, rows):
    """A heading that ends in a colon aligns its column to the right."""
    lines = [[name.rstrip(":") for name in head], ["---" + ":" * name.endswith(":") for name in head], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def size_of(row):
    parts = row["size"], row["variant"], "F+B" * (row["pass"] == BOTH), "graph" * (row["launch"] == "graph")
    return ", ".join(filter(None, parts))


HEAD = "Case", "Size", "ms:", "Floor:", "Fastest peer", "Its ms:", "Speed-up:"


def cells(each):
    ours, peer = each.ours, each.peer
    theirs = (
        (peer["implementation"], figure(peer["median_ms"]), times(each.ratio)) if peer else ("none", "", "")
    )
    return [ours["case"], size_of(ours), figure(ours["median_ms"]), figure(ours["floor_ms"]), *theirs]


def missing_peers(found):
    cases = {}
    for each in found:
        for row in each.missing:
            cases.setdefault(f"{row['implementation']} ({row['note']})", {})[
                re.match(r"[\w.: ]+", row["case"])[0]
            ] = 0
    return [f"- Missing: {peer}, for {', '.join(names)}." for peer, names in cases.items()]


def slower(found):
    """Each case's worst loss, and one sentence for all losses at tiny sizes."""
    losses = [each for each in found if each.peer and each.ratio < 1 / 1.05]
    groups = grouped((each for each in losses if each.ours["role"] != "tiny"), "case").values()
    rows = [[*cells(min(group, key=lambda each: each.ratio)), str(len(group))] for group in groups]
    parts = [
        table([*HEAD, "Slower runs:"], rows) if rows else "At no size that was measured, but for tiny ones."
    ]
    if tiny := [each for each in losses if each.ours["role"] == "tiny"]:
        lost = [1e3 * (float(each.ours["median_ms"]) - float(each.peer["median_ms"])) for each in tiny]
        names = ", ".join(dict.fromkeys(each.ours["case"].split(",")[0] for each in tiny))
        parts.append(
            wrapped(
                f"On a few dozen numbers these lose too, by {figure(statistics.median(lost))} µs a call in the median "
                f"and {figure(max(lost))} µs at most: {names}."
            )
        )
    return parts


def by_threads(found):
    counted = [each for each in found if re.fullmatch(r"\d+ threads?", each.ours["variant"])]
    rows = []
    for group in grouped(counted, "case", "size", "pass").values():
        if len(group) > 1:
            group.sort(key=lambda each: int(each.ours["threads"]))
            columns = [
                [each.ours["threads"], figure(each.ours["median_ms"]), cells(each)[-1]] for each in group
            ]
            row = group[0].ours | {"variant": ""}
            rows.append([row["case"], size_of(row), *map(" / ".join, zip(*columns, strict=True))])
    return ["### Threads", table(["Case", "Size", "Threads:", "ms:", "Speed-up:"], rows)] if rows else []


def wrapped(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def machine_of(found):
    row = next((each for each in found if each.is_plain), found[0]).ours
    threads = "" if row["instructions"].startswith("sm_") else f", {row['threads']} threads"
    return f"{row['machine']}, {row['instructions']}{threads}"


def facts(path, found):
    rows = [row for rows in results.read(path).values() for row in rows]
    versions = {
        f"{re.split('[ ,]', row['implementation'])[0]} {row['version']}" for row in rows if row["version"]
    }
    software = {row["software"] for row in rows} | {
        name for name in versions if not name.startswith((OURS, "torch"))
    }
    limits = [
        figure(statistics.median([float(each.ours[name]) for each in found if each.ours[name]] or [0]))
        for name in ("copy_gb_per_s", "matmul_gflop_per_s")
    ]
    return wrapped(
        f"Copy bandwidth {limits[0]} GB/s, matmul {limits[1]} GFLOP/s. "
        f"Versions: {', '.join(sorted(software, key=str.lower))}. "
        f"Commit: {', '.join(sorted({row['commit'] for row in rows}))}. "
        f"Every run is in [the results file](../benchmarks/results/{path.name})."
    )


def section(path, cases=None):
    """The tables of one machine. With `cases`, they hold only those."""
    found = outcomes(path)
    parts = [f"## {machine_of(found)}", facts(path, found)]
    shown = {name: pair for name, pair in by_case(found).items() if cases is None or name in cases}
    for family in (
        dict.fromkeys([*FAMILIES, *(each.ours["family"] for each in found)]) if cases is None else [None]
    ):
        pairs = [pair for pair in shown.values() if family in (None, pair[0].ours["family"])]
        if pairs:
            rows = [[*cells(each), span(group) if len(group) > 1 else ""] for each, group in pairs]
            missing = "\n".join(missing_peers(each for each, _ in pairs))
            parts += [f"### {family}" if family else "", table([*HEAD, "All sizes:"], rows), missing]
    return "\n\n".join(
        filter(None, [*parts, *by_threads(found), "### Where geomops is slower", *slower(found)])
    )


def results_files():
    """The main one first: that of a CPU, with the most runs."""

    def rank(path):
        found = outcomes(path)
        return found[0].ours["instructions"].startswith("sm_"), -len(by_case(found)), path.name

    return sorted(results.FOLDER.glob("*.csv"), key=rank)


def peer_name(each):
    name = each.peer["implementation"]
    return PEER_NAMES.get(name) or name.split(",")[0]


def charted(path, names):
    cases = by_case(outcomes(path))
    return [cases[name][0] for name in names if name in cases and cases[name][0].peer]


def headlines(path):
    cases = by_case(outcomes(path))
    claims = [
        f"`{each.ours['case'].split(',')[0]}` {span(cases[each.ours['case']][1])}"
        for each in charted(path, HEADLINES)
    ]
    return wrapped(
        f"The chart shows one size of each case. Over all sizes, on {machine_of(outcomes(path))}, the speed-ups over "
        f"the fastest peer are: {', '.join(claims)}."
    )


def draw_chart(path, target):
    bars = charted(path, CHART)[::-1]
    labels = [f"{each.ours['case'].split(',')[0]}, against {peer_name(each)}" for each in bars]
    ratios = [each.ratio for each in bars]
    chart = new_figure(2, size=4)
    axes = chart.subplots()
    axes.bar_label(
        axes.barh(labels, ratios, color="#3572a5"), labels=[f" {times(ratio)}" for ratio in ratios]
    )
    axes.set(
        xscale="log",
        xlim=(min(1, 0.8 * min(ratios)), 2 * max(ratios)),
        xlabel=f"speed-up over the fastest peer\n{machine_of(outcomes(path))}",
    )
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(target, dpi=100)


def updated_pages():
    """Each page's text, with its results between the two markers."""
    main, *others = results_files()
    sections = [section(main), *(section(path, CHART) for path in others)]
    pages = {ROOT / "docs/benchmarks.md": "\n\n".join(sections), ROOT / "README.md": headlines(main)}
    for page, text in pages.items():
        before, rest = page.read_text(encoding="utf-8").split(START)
        pages[page] = f"{before}{START}\n{text}\n{END}{rest.split(END)[1]}"
    return pages


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(table(HEAD, map(cells, outcomes(Path(sys.argv[1])))))
    else:
        for page, text in updated_pages().items():
            page.write_text(text, encoding="utf-8")
        draw_chart(results_files()[0], ROOT / "docs/speed.png")
