"""A suite's result file, and every pairing of d2py with a peer that can be drawn from it."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from d2py.utils.file import atomic_write

RESULTS = Path(__file__).parent / "results"
#: The relative error up to which an output is right. Beyond it, an fp32 engine is not timed.
TOLERANCE = {"fp32": 1e-3, "reduced": 0.3}
#: Ends the name of an engine that has one thread, in a race where the others have more.
ALONE = "-one-thread"
Row = dict[str, Any]


@dataclass
class Result:
    """One engine on one model. A figure that was not measured is 0."""

    model: str
    threads: int
    engine: str
    precision: str
    ms: float = 0
    low_ms: float = 0
    high_ms: float = 0
    calls: int = 0
    error: float = 0
    peak_mb: float = 0
    start_seconds: float = 0
    """From the engine's own file to the first result, with imports."""
    onnx_seconds: float = 0
    """The same from the ONNX file."""
    import_seconds: float = 0
    """The part of that which imports a quantizer or a compiler."""
    shape_seconds: float = 0
    """Until the first result at a new shape."""
    failure: str = ""

    @property
    def ours(self) -> bool:
        """Whether the engine is d2py, with the race's threads."""
        return self.engine.startswith("d2py") and not self.engine.endswith(ALONE)

    @property
    def peer(self) -> bool:
        """Whether the engine is another that a user might choose."""
        return not self.engine.startswith(("d2py", "tvm-stock"))

    @property
    def calibrated(self) -> bool:
        """Whether it needs sample inputs."""
        return self.precision == "int8" and not self.engine.endswith("dynamic")

    @property
    def inexact(self) -> bool:
        """Whether reduced precision has changed the output a lot."""
        return self.error > TOLERANCE["reduced"]


@dataclass(frozen=True)
class Comparison:
    """One of our results beside a rival's, by one of their figures."""

    ours: Result
    rival: Result
    figure: str

    @property
    def ratio(self) -> float:
        """Above 1, ours is better."""
        return getattr(self.rival, self.figure) / getattr(self.ours, self.figure)

    def __str__(self) -> str:
        ours, theirs = (shown(result, self.figure) for result in (self.ours, self.rival))
        return f"{self.ours.model}, {ours} against {theirs} for {self.rival.engine}"


@dataclass(frozen=True)
class Pairing:
    """The best of our engines in `precisions`, against the best of those that are a `rival`."""

    precisions: tuple[str, ...]
    rival: Callable[[Result], bool]
    figure: str = "ms"

    def compare(self, races: Iterable[Sequence[Result]]) -> list[Comparison]:
        """One comparison for each race that has both sides."""
        found = []
        for race in races:
            measured = [result for result in race if getattr(result, self.figure)]
            measured.sort(key=lambda result: getattr(result, self.figure))
            ours = next((r for r in measured if r.ours and r.precision in self.precisions), None)
            if ours and (rival := next(filter(self.rival, measured), None)):
                found.append(Comparison(ours, rival, self.figure))
        return found


def peers_in(*precisions: str) -> Callable[[Result], bool]:
    """A test for the peers that have one of these precisions."""
    return lambda result: result.peer and result.precision in precisions


def by_precision(figure: str) -> dict[str, Pairing]:
    """Each of our precisions against the peers that are at least as exact."""
    return {
        "fp32": Pairing(("fp32",), peers_in("fp32"), figure),
        "bf16": Pairing(("bf16",), peers_in("fp32", "bf16"), figure),
        "int8": Pairing(("int8",), lambda result: result.peer, figure),
    }


def against(precision: str, engine: str, figure: str = "ms") -> Pairing:
    """One of our precisions against one engine."""
    return Pairing((precision,), lambda result: result.engine == engine, figure)


PRECISIONS = ("fp32", "bf16", "int8")
SPEED = by_precision("ms")
UNCALIBRATED = Pairing(("fp32", "bf16"), lambda result: result.peer and not result.calibrated)
DEFAULTS = Pairing(("fp32",), peers_in("fp32", "bf16"))  # OpenVINO picks bf16 where it can
ONE_THREAD = {each: against(each, f"d2py-{each}{ALONE}") for each in PRECISIONS}


@dataclass
class Report:
    """One run of a suite: the machine, the options and every result."""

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

    @property
    def most_threads(self) -> int:
        """The threads of the races that the headlines come from."""
        return max((result.threads for result in self.results), default=0)

    def races(self, threads: int | None = None) -> list[list[Result]]:
        """The engines that were timed on each model with that many threads, or with any."""
        races: dict[tuple[str, int], list[Result]] = {}
        for result in self.results:
            if not result.failure and threads in (None, result.threads):
                races.setdefault((result.model, result.threads), []).append(result)
        return [sorted(race, key=lambda result: result.ms) for race in races.values()]


def result_file(folder: Path, suite: str) -> Path:
    """Where a suite's results are kept."""
    return folder / f"speed-{suite}.json"


def result_rows(race: Sequence[Result]) -> list[Row]:
    """The results of one race as the lines of a table."""
    return [
        {
            "Engine": result.engine,
            "ms": f"{short(result.ms)} ±{(result.high_ms - result.low_ms) / result.ms / 2:.0%}",
            "Error": f"{result.error:.1g}" + (" (inexact)" if result.inexact else ""),
            "MB": round(result.peak_mb),
            "Start, s": f"{result.start_seconds:.2f}" if result.start_seconds else "",
        }
        for result in race
    ]


def shown(result: Result, figure: str) -> str:
    """One of a result's figures, with its unit."""
    unit = {"ms": "ms", "peak_mb": "MB"}.get(figure, "s")
    return f"{short(getattr(result, figure))} {unit}"


def short(number: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"
