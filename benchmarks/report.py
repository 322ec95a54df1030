"""A benchmark's result file, and the tables that the terminal and the book draw from it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from d2py.utils.file import atomic_write

RESULTS = Path(__file__).parent / "results"
#: The relative error up to which an output is right. Beyond it, an fp32 engine is not timed.
TOLERANCE = {"fp32": 1e-3, "reduced": 0.3}

INT8_GOALS = {"yolo11n": 2.0, "yolov5n": 2.0, "mobilenetv3": 1.3, "resnet18": 1.0}
FP32_MODELS = (*INT8_GOALS, "nanotrack-head")
Row = dict[str, Any]


@dataclass
class Result:
    """One engine on one model. The times are the quartiles of the rounds' medians."""

    model: str
    threads: int
    engine: str
    precision: str
    median_ms: float = 0
    low_ms: float = 0
    high_ms: float = 0
    calls: int = 0
    error: float = 0
    peak_mb: float = 0
    build_seconds: float = 0
    failure: str = ""

    @property
    def ours(self) -> bool:
        """Whether the engine is d2py."""
        return self.engine.startswith("d2py")

    @property
    def inexact(self) -> bool:
        """Whether reduced precision has changed the output a lot."""
        return self.error > TOLERANCE["reduced"]


@dataclass(frozen=True)
class Comparison:
    """How many times better d2py is than a rival, and the goal, if one was set."""

    work: str
    threads: int
    ours: str
    rival: str
    ratio: float
    goal: float | None
    sound: bool = True

    @property
    def missed(self) -> bool:
        """Whether there is a goal, and d2py falls short of it in speed or in accuracy."""
        return self.goal is not None and (self.ratio < self.goal or not self.sound)

    def row(self) -> Row:
        """The comparison as a line of a table."""
        verdict = "" if self.goal is None else "missed" if self.missed else "met"
        return {
            "Work": self.work,
            "Threads": self.threads,
            "d2py": self.ours,
            "Against": self.rival,
            "Ratio": f"{self.ratio:.2f}x",
            "Goal": "" if self.goal is None else f"{self.goal}x",
            "Verdict": verdict if self.sound else f"{verdict} (inexact)".strip(),
        }


@dataclass
class Report:
    """One run of the benchmark: the machine, the options and every result."""

    suite: str
    setting: dict[str, Any]
    results: list[Result]

    @classmethod
    def load(cls, path: Path) -> "Report":
        """Read a result file."""
        data = json.loads(path.read_text())
        return cls(data["suite"], data["setting"], [Result(**row) for row in data["results"]])

    def save(self, path: Path) -> None:
        """Write a result file."""
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def races(self) -> dict[tuple[str, int], list[Result]]:
        """The engines that were timed, fastest first, by model and number of threads."""
        races: dict[tuple[str, int], list[Result]] = {
            (result.model, result.threads): [] for result in self.results
        }
        for result in sorted(self.results, key=lambda result: result.median_ms):
            if not result.failure:
                races[result.model, result.threads].append(result)
        return races

    def comparisons(self) -> list[Comparison]:
        """d2py against the fastest peer in each race, then the goals that no one race decides."""
        found = [item for race in self.races().values() for item in self._compare(race)]
        if self.suite != "book":
            return found
        for threads in sorted({result.threads for result in self.results}):
            fp32 = {f"{model}, fp32" for model in FP32_MODELS}
            ratios = [item.ratio for item in found if item.threads == threads and item.work in fp32]
            if len(ratios) == len(fp32):
                mean, rival = geometric_mean(ratios), "the fastest fp32 peers"
                found.append(Comparison("fp32, geometric mean", threads, "", rival, mean, 1.25))
            found += _yolo_goals(self.races().get(("yolo11n", threads), []))
        return found

    def _compare(self, race: Sequence[Result]) -> Iterator[Comparison]:
        for ours in (result for result in race if result.ours):
            goal = self._goal(ours)
            any_precision = ours.precision == "int8" and self.suite != "others"
            peers = (result for result in race if not result.ours and result.engine != "tvm-stock")
            if peer := next(
                (p for p in peers if any_precision or p.precision == ours.precision), None
            ):
                yield Comparison(
                    f"{ours.model}, {ours.precision}",
                    ours.threads,
                    f"{_short(ours.median_ms)} ms",
                    f"{peer.engine}, {_short(peer.median_ms)} ms",
                    peer.median_ms / ours.median_ms,
                    goal,
                    sound=not ours.inexact or ours.error <= peer.error,
                )

    def _goal(self, ours: Result) -> float | None:
        if self.suite == "book" and ours.precision == "int8":
            return 2.0 if ours.model == "photo-to-boxes" else INT8_GOALS.get(ours.model)
        return {"book": 1.0, "others": 0.9}.get(self.suite)


def _yolo_goals(race: Sequence[Result]) -> Iterator[Comparison]:
    by_engine = {result.engine: result for result in race}
    ours, peer = by_engine.get("d2py-fp32"), by_engine.get("onnxruntime-fp32")
    if ours and peer:
        for what, unit, mine, rival, theirs in [
            ("fp32 beside ONNX Runtime", "ms", ours.median_ms, peer.engine, peer.median_ms),
            ("peak memory", "MB", ours.peak_mb, peer.engine, peer.peak_mb),
            ("load and build", "s", ours.build_seconds, "a limit", 20),
        ]:
            figures = f"{_short(mine)} {unit}", f"{rival}, {_short(theirs)} {unit}"
            yield Comparison(f"yolo11n, {what}", ours.threads, *figures, theirs / mine, 1.0)


def result_file(folder: Path, suite: str, avx2: bool) -> Path:
    """Where a suite's results are kept."""
    return folder / (f"speed-{suite}-avx2.json" if avx2 else f"speed-{suite}.json")


def result_rows(race: Sequence[Result]) -> list[Row]:
    """The results of one race as the lines of a table."""
    return [
        {
            "Engine": result.engine,
            "Median, ms": _short(result.median_ms),
            "Middle half, ms": f"{_short(result.low_ms)} to {_short(result.high_ms)}",
            "Error": f"{result.error:.1e}" + (" (inexact)" if result.inexact else ""),
            "Peak, MB": round(result.peak_mb),
            "Build, s": f"{result.build_seconds:.1f}",
        }
        for result in race
    ]


def _short(number: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"
