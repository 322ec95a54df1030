"""What this machine's CPU can run."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__


@dataclass(frozen=True)
class CPU:
    """A processor architecture and its optional features, as NumPy spells them, in lower case."""

    architecture: str
    features: frozenset[str] = frozenset()

    def lacks(self, needed: "CPU") -> list[str]:
        """What keeps this CPU from running code that was built for `needed`."""
        if needed.architecture != self.architecture:
            return [needed.architecture]
        return sorted(needed.features - self.features)


@cache
def host_cpu() -> CPU:
    """This machine, with the features that the processor and the operating system both allow."""
    features = {name.lower() for name, present in __cpu_features__.items() if present}
    details = Path("/proc/cpuinfo")  # NumPy does not look for AVX-VNNI
    if details.exists() and "avx_vnni" in details.read_text().split():
        features.add("avxvnni")
    machine = platform.machine().lower()
    return CPU({"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine), frozenset(features))
