"""How many threads this process can keep busy."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

SYSTEM = Path("/")  # where Linux describes the machine, in `proc` and `sys`
_CORE = "sys/devices/system/cpu/cpu"


def usable_cores() -> list[int]:
    """The logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_threads() -> int:
    """What `TVM_NUM_THREADS` or else `OMP_NUM_THREADS` says. Without them, one thread for each
    physical core, but no more than a container's CPU quota pays for."""
    cores = usable_cores()
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        count = os.environ.get(variable, "").split(",")[0].strip()  # OpenMP's may be a list
        if count.isdecimal() and int(count) > 0 and not _is_ultralytics_default(variable, count):
            return min(int(count), len(cores))
    # Hyper-threads share one core's arithmetic units, and have the same list of siblings.
    physical = {_read(f"{_CORE}{core}/topology/thread_siblings_list") or core for core in cores}
    return max(int(min(len(physical), _quota())), 1)


def _is_ultralytics_default(variable: str, count: str) -> bool:
    """Importing Ultralytics sets OMP_NUM_THREADS=1 if it is unset. The user did not ask for it."""
    if (variable, count) != ("OMP_NUM_THREADS", "1") or "ultralytics" not in sys.modules:
        return False
    at_the_start = _read("proc/self/environ").split("\0")
    return "OMP_NUM_THREADS=1" not in at_the_start


def _quota() -> float:
    """The cores' worth of time that this process's control groups, and those above, allow it."""
    quotas = [math.inf]
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of control groups names no controller. Version 1 has a folder for each.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = Path("sys/fs/cgroup", "cpu" if controllers else "", level)
            with suppress(ValueError):  # not mounted here, or "max"
                text = " ".join(_read(folder / name) for name in files)
                time, period = map(int, text.split())
                if time > 0:
                    quotas.append(time / period)
    return min(quotas)


def pool_would_warn() -> bool:
    """Whether TVM prints "more than two frequencies detected!" for each thread pool that it starts.

    It does so where the cores have three different top speeds, and it does no harm.
    """
    cores = range(os.cpu_count() or 1)
    speeds = {_read(f"{_CORE}{core}/cpufreq/cpuinfo_max_freq") for core in cores}
    return len(speeds) > 2  # TVM counts an unknown speed as one too


def _read(path: str | Path) -> str:
    """The text of one of Linux's files about the machine, or none if the system lacks it."""
    try:
        return os.fsdecode((SYSTEM / path).read_bytes())
    except OSError:
        return ""
