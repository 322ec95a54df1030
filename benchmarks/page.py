"""The tables and the plot that the book's speed page includes, drawn from the result files."""

import math
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.report import RESULTS, Report, Row, result_file, result_rows

RUNS = {"book": ("book", False), "others": ("others", False), "book-avx2": ("book", True)}
_MISSING = "No figures have been recorded."


def write(folder: Path) -> None:
    """Write speed.md and speed.svg beside the result files."""
    (folder / "speed.md").write_text(markdown(folder))
    if book := _reports(folder).get("book"):
        _plot(book, folder / "speed.svg")


def markdown(folder: Path) -> str:
    """The page's figures, as parts that each lie between two marker comments."""
    reports = _reports(folder)
    rows = {run: [item.row() for item in report.comparisons()] for run, report in reports.items()}
    losses = [
        {"Run": run} | {key: cell for key, cell in row.items() if key not in ("Goal", "Verdict")}
        for run, report in reports.items()
        for row in (item.row() for item in report.comparisons() if item.ratio < 1)
    ]
    image = "![Each engine's time on each model](/benchmarks/results/speed.svg)"
    parts = {
        "plot": image if "book" in reports else "",
        **{
            run: f"{_table(rows[run])}\n\n{_setting(reports[run])}" if run in reports else _MISSING
            for run in RUNS
        },
        "losses": (_table(losses) or "There is none.") if reports else _MISSING,
        "full": "\n\n".join(_in_full(run, report) for run, report in reports.items()) or _MISSING,
    }
    marked = (f"<!-- {name} -->\n\n{text}\n\n<!-- end -->\n" for name, text in parts.items())
    return "\n".join(["<!-- Written by `python -m benchmarks.page`. Do not edit. -->\n", *marked])


def _reports(folder: Path) -> dict[str, Report]:
    files = {run: result_file(folder, *options) for run, options in RUNS.items()}
    return {run: Report.load(file) for run, file in files.items() if file.exists()}


def _table(rows: list[Row]) -> str:
    table = tabulate(rows, "keys", "github", disable_numparse=True)
    # A unit stays on its number's line.
    return re.sub(r"(?<=\d) (ms|MB|s)\b", "\N{NO-BREAK SPACE}\\1", table)


def _setting(report: Report) -> str:
    versions = ", ".join(" ".join(pair) for pair in report.setting["versions"].items())
    text = "Measured on {date} in {rounds} rounds. CPU: {cpu}, {cores} cores. Packages: {0}."
    return text.format(versions, **report.setting)


def _in_full(run: str, report: Report) -> str:
    lines = [f":::{{dropdown}} Every engine in the run `{run}`"]
    for (model, threads), race in report.races().items():
        lines += [f"**{model}**, threads: {threads}", _table(result_rows(race))]
    failed = dict.fromkeys(f"{r.engine} on {r.model}" for r in report.results if r.failure)
    if failed:
        lines.append(f"These failed, for reasons that the result file gives: {', '.join(failed)}.")
    return "\n\n".join([*lines, ":::"])


def _plot(report: Report, path: Path) -> None:
    most = max(result.threads for result in report.results)
    races = {model: race for (model, threads), race in report.races().items() if threads == most}
    rows = math.ceil(len(races) / 2)
    figure = Figure(figsize=(7.6, 2.2 * rows), layout="constrained")
    for axes, (model, race) in zip(figure.subplots(rows, 2).flat, races.items()):
        shown = [result for result in reversed(race) if result.engine != "tvm-stock"]
        spreads = [(r.median_ms - r.low_ms, r.high_ms - r.median_ms) for r in shown]
        bars = axes.barh(
            [result.engine.replace("ultralytics-", "ultralytics\n") for result in shown],
            [result.median_ms for result in shown],
            xerr=list(zip(*spreads)),
            color=["#0072b2" if result.ours else "0.75" for result in shown],
        )
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.set_title(f"{model}: ms on {most} threads", fontsize=10)
        axes.set_xmargin(0.2)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    write(RESULTS)
