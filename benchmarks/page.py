"""The advice, tables and plot that the book's speed page includes, drawn from the result files."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.report import (
    DEFAULTS,
    ONE_THREAD,
    RESULTS,
    SPEED,
    UNCALIBRATED,
    Comparison,
    Pairing,
    Report,
    Result,
    Row,
    by_precision,
    result_file,
    result_rows,
    shown,
)
from benchmarks.suites import SUITES

Reports = Mapping[str, Report]
Races = Sequence[Sequence[Result]]
WAITS = {
    "From ONNX": "onnx_seconds",
    "Of which, tools' imports": "import_seconds",
    "New shape": "shape_seconds",
}
MODELS = ("book", "others", "transformers")
_MISSING = "No figures have been recorded."
_NAMES = {
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "ultralytics": "Ultralytics",
    "pytorch": "PyTorch",
}
#: What a reader may care most about: the suites that show it, and the pairing.
_NEEDS = {
    "Speed, given sample photos for int8": (MODELS, SPEED["int8"]),
    "Speed, with no sample photos": (MODELS, UNCALIBRATED),
    "Speed in exact fp32": (MODELS, SPEED["fp32"]),
    "Photos and video, file to results": (("files",), SPEED["int8"]),
    "Speed beside other work, in int8": (("busy",), SPEED["int8"]),
    "Little memory, in fp32": (MODELS, by_precision("peak_mb")["fp32"]),
    "A quick start from an ONNX file": (("first-result",), by_precision("onnx_seconds")["fp32"]),
    "Shapes that you cannot foresee": (("shapes",), by_precision("shape_seconds")["fp32"]),
}
#: Every choice that a user might weigh: the suites that show it, and its pairings.
_CHOICES = {
    "Speed at each precision": (MODELS, SPEED),
    "Speed with no sample photos": (MODELS, {"": UNCALIBRATED}),
    "Speed with default settings": (MODELS, {"": DEFAULTS}),
    "File to results": (("files",), SPEED),
    "AVX2 only": (("avx2",), SPEED),
    "A busy core": (("busy",), SPEED),
    "A busy core, beside our own one thread": (("busy",), ONE_THREAD),
    "Peak memory": (MODELS, by_precision("peak_mb")),
    "First result from a saved file": (MODELS, by_precision("start_seconds")),
    "First result from an ONNX file": (("first-result",), by_precision("onnx_seconds")),
    "Known shapes in turn": (("shapes",), SPEED),
    "A new shape": (("shapes",), by_precision("shape_seconds")),
}


def write(folder: Path) -> None:
    """Write speed.md and speed.svg beside the result files."""
    (folder / "speed.md").write_text(markdown(folder))
    if races := _races(_reports(folder), MODELS):
        _plot(races, folder / "speed.svg")


def markdown(folder: Path) -> str:
    """The page's figures, as parts that each lie between two marker comments."""
    reports = _reports(folder)
    models = _races(reports, MODELS)
    image = "![How many times faster d2py is on each model](/benchmarks/results/speed.svg)"
    start = {"From ONNX": "onnx_seconds", "From its own file": "start_seconds"}
    parts = {
        "advice": "\n".join(_advice(reports)),
        "losses": "\n".join(_losses(reports)),
        "plot": image if models else "",
        "models": _by_model(models, SPEED),
        "files": _by_model(_races(reports, ["files"]), SPEED),
        "busy": _by_model(_races(reports, ["busy"]), SPEED),
        "one-thread": _by_model(_races(reports, ["busy"]), ONE_THREAD),
        "avx2": _by_model(_races(reports, ["avx2"]), SPEED),
        "memory": _by_model(models, by_precision("peak_mb")),
        "first-result": _by_engine(_races(reports, ["first-result"]), start),
        "shapes": _by_engine(
            _races(reports, ["shapes"]), {"Known shapes": "ms", "A new shape": "shape_seconds"}
        ),
        "full": "\n\n".join(map(_in_full, reports.values())),
    }
    marked = (
        f"<!-- {name} -->\n\n{text or _MISSING}\n\n<!-- end -->\n" for name, text in parts.items()
    )
    text = "\n".join(["<!-- Written by `python -m benchmarks.page`. Do not edit. -->\n", *marked])
    # A unit stays on its number's line.
    return re.sub(r"(?<=\d) (ms|MB|s)\b", "\N{NO-BREAK SPACE}\\1", text)


def _reports(folder: Path) -> Reports:
    files = {suite: result_file(folder, suite) for suite in SUITES}
    return {suite: Report.load(file) for suite, file in files.items() if file.exists()}


def _races(reports: Reports, suites: Sequence[str], any_threads: bool = False) -> Races:
    chosen = (reports[suite] for suite in suites if suite in reports)
    return [race for r in chosen for race in r.races(None if any_threads else r.most_threads)]


def _advice(reports: Reports) -> Iterator[str]:
    if reports:
        machines = {"{cpu}, with {cores} cores".format(**r.setting) for r in reports.values()}
        yield f"Measured on this CPU: {'; '.join(sorted(machines))}. Pick by what you need most.\n"
    for need, (suites, pairing) in _NEEDS.items():
        if not (found := pairing.compare(_races(reports, suites))):
            continue
        ratios = [item.ratio for item in found]
        if geometric_mean(ratios) >= 1:
            precision = Counter(item.ours.precision for item in found).most_common(1)[0][0]
            pick = f"`d2py` in {precision}"
        else:
            rivals = Counter(item.rival.engine.split("-")[0] for item in found if item.ratio < 1)
            rival = rivals.most_common(1)[0][0]
            pick, ratios = _NAMES.get(rival, rival), [1 / ratio for ratio in ratios]
        spread = f" ({_times(min(ratios))} to {_times(max(ratios))})" if len(found) > 1 else ""
        yield f"- {need}: **{pick}**, by {_times(geometric_mean(ratios))}{spread}."


def _losses(reports: Reports) -> Iterator[str]:
    level = []
    for choice, (suites, pairings) in _CHOICES.items():
        races, lines, measured = _races(reports, suites, any_threads=True), [], False
        for precision, pairing in pairings.items():
            found = pairing.compare(races)
            measured |= bool(found)
            if lost := [item for item in found if item.ratio < 1]:
                worst = min(lost, key=lambda item: item.ratio)
                behind, models = ({item.ours.model for item in each} for each in (lost, found))
                count = (
                    f"behind on {len(behind)} of {len(models)}. Worst: " if len(models) > 1 else ""
                )
                threads = ", on one thread" if worst.ours.threads == 1 else ""
                lines.append(f"  - {precision or worst.ours.precision}: {count}{worst}{threads}.")
        if lines:
            yield from (f"- **{choice}**", *lines)
        elif measured:
            level.append(choice.lower().replace("avx2", "AVX2").replace("onnx", "ONNX"))
    ours = [result for report in reports.values() for result in report.results if result.ours]
    for title, faulty in (
        ("Inexact", [result for result in ours if result.inexact]),
        ("Failed", [result for result in ours if result.failure]),
    ):
        if names := dict.fromkeys(f"{result.engine} on {result.model}" for result in faulty):
            yield f"- **{title}**: {', '.join(names)}."
    if level:
        yield f"\nWe are not behind in these: {'; '.join(level)}."


def _by_model(races: Races, pairings: Mapping[str, Pairing]) -> str:
    rows: dict[str, Row] = {}
    for precision, pairing in pairings.items():
        for item in pairing.compare(races):
            row = rows.setdefault(item.ours.model, {"Model": item.ours.model})
            row[precision] = _cell(item)
    return _table(list(rows.values()))


def _cell(item: Comparison) -> str:
    ratio = f"**{_times(item.ratio)}**" if item.ratio < 1 else _times(item.ratio)
    return f"{shown(item.ours, item.figure)} ({ratio})"


def _by_engine(races: Races, figures: Mapping[str, str]) -> str:
    rows = [
        {"Engine": result.engine} | {title: shown(result, name) for title, name in figures.items()}
        for race in races
        for result in sorted(race, key=lambda result: result.engine)
    ]
    return _table(rows)


def _times(ratio: float) -> str:
    if ratio < 1:
        return f"{min(ratio, 0.99):.2f}×"  # rounding must not turn a loss into a draw
    return f"{ratio:.1f}×" if ratio < 10 else f"{ratio:,.0f}×"


def _table(rows: list[Row]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def _in_full(report: Report) -> str:
    versions = ", ".join(" ".join(pair) for pair in report.setting["versions"].items())
    setting = "Date: {date}. Rounds: {rounds}. CPU: {cpu}, {cores} cores. Packages: {0}."
    lines = [
        f":::{{dropdown}} The suite `{report.suite}`",
        setting.format(versions, **report.setting),
    ]
    for race in report.races():
        lines += [f"**{race[0].model}**, threads: {race[0].threads}", _table(result_rows(race))]
    failed = dict.fromkeys(f"{r.engine} on {r.model}" for r in report.results if r.failure)
    if failed:
        lines.append(f"These failed, for reasons that the result file gives: {', '.join(failed)}.")
    return "\n\n".join([*lines, ":::"])


def _plot(races: Races, path: Path) -> None:
    models = [race[0].model for race in races]
    figure = Figure(figsize=(4.6, 1 + 0.24 * len(models)), layout="constrained")
    axes = figure.subplots()
    styles = zip(SPEED.items(), "osD", ("0.45", "#e69f00", "#0072b2"), strict=True)
    for (precision, pairing), marker, color in styles:
        if found := pairing.compare(races):
            places = [(item.ratio, models.index(item.ours.model)) for item in found]
            axes.plot(*zip(*places), marker, color=color, markersize=5, label=precision)
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set_yticks(range(len(models)), models)
    axes.set(xlim=(0, None), ylim=(len(models) - 0.5, -0.5), xlabel="the peer's time over ours")
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    write(RESULTS)
