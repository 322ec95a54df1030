"""How many threads this process can keep busy."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

SYSTEM = Path("/")  # where Linux describes the machine, in `proc` and `sys`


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
    physical = {_siblings(core) for core in cores}
    return max(int(min(len(physical), _quota())), 1)


def _is_ultralytics_default(variable: str, count: str) -> bool:
    """Importing Ultralytics sets OMP_NUM_THREADS=1 if it is unset. The user did not ask for it."""
    if (variable, count) != ("OMP_NUM_THREADS", "1") or "ultralytics" not in sys.modules:
        return False
    try:
        at_the_start = (SYSTEM / "proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return True
    return b"OMP_NUM_THREADS=1" not in at_the_start


def _siblings(core: int) -> str:
    """The hyper-threads that share this core's arithmetic units."""
    try:
        path = SYSTEM / f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"
        return path.read_text()
    except OSError:
        return str(core)


def _quota() -> float:
    """The cores' worth of time that this process's control groups, and those above, allow it."""
    try:
        lines = (SYSTEM / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of control groups names no controller. Version 1 has a folder for each.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = SYSTEM / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                text = " ".join((folder / name).read_text() for name in files)
                time, period = map(int, text.split())
                if time > 0:
                    quotas.append(time / period)
    return min(quotas)


def pool_would_warn() -> bool:
    """Whether TVM prints "more than two frequencies detected!" for each thread pool that it starts.

    It does so where the cores have three different top speeds, and it does no harm.
    """
    return len({_top_speed(core) for core in range(os.cpu_count() or 1)}) > 2


def _top_speed(core: int) -> str:
    try:
        return (SYSTEM / f"sys/devices/system/cpu/cpu{core}/cpufreq/cpuinfo_max_freq").read_text()
    except OSError:
        return "unknown"  # TVM counts that as a speed too
