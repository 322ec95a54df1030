import os
import sys

import pytest

from d2py.utils import cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(files)` describes a Linux with 16 logical cores."""
    monkeypatch.setattr(cores, "SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def each_core(name, values):
    return {f"sys/devices/system/cpu/cpu{i}/{name}": value for i, value in enumerate(values)}


def siblings(values):
    return each_core("topology/thread_siblings_list", values)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        (siblings(f"{i % 8},{i % 8 + 8}" for i in range(16)), 8),
        (siblings(["0-1", "0-1", "2-3", "2-3", *range(4, 16)]), 14),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/cpu.max": "300000 100000",
                "sys/fs/cgroup/pod/app/cpu.max": "800000 100000",
            },
            3,
        ),
        *(
            (
                {
                    "proc/self/cgroup": "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
                    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
                },
                threads,
            )
            for quota, threads in [(400000, 4), (-1, 16)]
        ),
    ],
)
def test_the_default_is_the_physical_cores_within_the_quota(machine, files, threads):
    machine(files)
    assert cores.default_threads() == threads


@pytest.mark.parametrize(
    ("tvm", "openmp", "threads"),
    [("3", "5", 3), ("", "5", 5), ("0", "4,2", 4), ("many", "-1", 16), ("64", "", 16)],
)
def test_the_environment_sets_the_default(machine, monkeypatch, tvm, openmp, threads):
    monkeypatch.setenv("TVM_NUM_THREADS", tvm)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert cores.default_threads() == threads


@pytest.mark.parametrize(("environment", "threads"), [("A=1", 16), ("A=1\0OMP_NUM_THREADS=1\0", 1)])
def test_importing_ultralytics_does_not_cost_threads(machine, monkeypatch, environment, threads):
    machine({"proc/self/environ": environment})
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert cores.default_threads() == threads


@pytest.mark.parametrize(
    ("speeds", "warns"), [([5, 5, 4], False), ([58, 55, 43], True), ([5, 4], True)]
)
def test_tvm_warns_of_three_clock_speeds(machine, monkeypatch, speeds, warns):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    machine(each_core("cpufreq/cpuinfo_max_freq", speeds))
    assert cores.pool_would_warn() == warns
