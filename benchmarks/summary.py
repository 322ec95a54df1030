"""The terminal's last table: the mean and the lowest ratio of each pairing.

`python -m benchmarks.summary` prints it for the recorded results.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from tabulate import tabulate

from benchmarks import report
from benchmarks.report import PRECISIONS, RESULTS, Pairing, Report, Result, Row, by_precision

_SPEED = {
    **{f"speed, {precision}": pairing for precision, pairing in report.SPEED.items()},
    "speed, int8 against int8 only": Pairing(("int8",), report.peers_in("int8")),
}
_MODELS = {
    **_SPEED,
    "speed, no calibration": report.UNCALIBRATED,
    "speed, default settings": report.DEFAULTS,
    **{
        f"memory, {precision} against ONNX Runtime": report.against(precision, rival, "peak_mb")
        for precision, rival in zip(PRECISIONS, ["onnxruntime-fp32"] * 2 + ["onnxruntime-int8"])
    },
    **{f"saved file to result, {name}": p for name, p in by_precision("start_seconds").items()},
}
_PAIRINGS = {
    "first-result": {f"ONNX to result, {n}": p for n, p in by_precision("onnx_seconds").items()},
    "files": _SPEED,
    "busy": _SPEED | {f"own one thread, {name}": p for name, p in report.ONE_THREAD.items()},
    "avx2": _SPEED,
    "shapes": _SPEED | {f"new shape, {n}": p for n, p in by_precision("shape_seconds").items()},
}


def summary(reports: Iterable[Report]) -> str:
    """A ratio is the rival's figure over ours, with the most threads that the suite was run on."""
    races = {each.suite: each.races(each.most_threads) for each in reports}
    if races.keys() >= {"book", "others"}:
        races["book and others"] = races["book"] + races["others"]
    rows = [row for suite, each in races.items() for row in _rows(suite, each)]
    return tabulate(rows, "keys", disable_numparse=True)


def _rows(suite: str, races: Sequence[Sequence[Result]]) -> Iterator[Row]:
    for name, pairing in _PAIRINGS.get(suite, _MODELS).items():
        if found := pairing.compare(races):
            worst = min(found, key=lambda item: item.ratio)
            yield {
                "Suite": suite,
                "Pairing": name,
                "Geometric mean": f"{geometric_mean(item.ratio for item in found):.2f}x",
                "Lowest": f"{worst.ratio:.2f}x",
                "Which is": str(worst) + (" (ours is inexact)" if worst.ours.inexact else ""),
            }


if __name__ == "__main__":
    print(summary(map(Report.load, sorted(RESULTS.glob("speed-*.json")))))
