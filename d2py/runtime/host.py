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
    system: str = ""
    """The operating system, such as "linux" or "darwin"; empty for any."""

    def lacks(self, needed: "CPU") -> list[str]:
        """What keeps this CPU from running code that was built for `needed`."""
        if needed.architecture != self.architecture:
            return [needed.architecture]
        if needed.system and self.system and needed.system != self.system:
            return [needed.system]
        return sorted(needed.features - self.features)


@cache
def host_cpu() -> CPU:
    """This machine, with the features that the processor and the operating system both allow."""
    features = {name.lower() for name, present in __cpu_features__.items() if present}
    details = Path("/proc/cpuinfo")  # NumPy does not look for AVX-VNNI
    if details.exists() and "avx_vnni" in details.read_text().split():
        features.add("avxvnni")
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return CPU(architecture, frozenset(features), platform.system().lower())
