"""Apple silicon as the host, which is mocked, and targets that d2py cannot link for."""

import importlib
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import relax

import d2py
from d2py.book import assets, native
from d2py.cpu import INSTRUCTION_SETS, instruction_set, isa
from d2py.runtime import host
from d2py.runtime.linker import find_compiler
from tests.cpu.support import module

X = np.linspace(-1, 1, 32, dtype="float32")
DARWIN = "arm64-apple-darwin24.1.0"


@pytest.fixture
def relu():
    mod = module(relax.op.nn.relu, X)
    d2py.build(mod)(X)  # what a process sets up once must be for the real host
    return mod


@pytest.fixture
def mac(relu, monkeypatch):
    monkeypatch.setattr(isa, "llvm_get_system_triple", lambda: DARWIN)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(host, "__cpu_features__", {"ASIMD": True, "ASIMDDP": True})
    host.host_cpu.cache_clear()
    yield monkeypatch
    host.host_cpu.cache_clear()


@pytest.mark.parametrize(
    ("target", "name", "triple"),
    [
        (None, "neon-dot", DARWIN),
        ("generic", "generic", DARWIN),
        (INSTRUCTION_SETS["neon"], "neon", DARWIN),
        ({"kind": "llvm", "mcpu": "apple-m1"}, "neon-dot", DARWIN),
        ({"kind": "llvm", "mtriple": DARWIN, "mcpu": "apple-m3"}, "neon-dot", DARWIN),
        ("neon", "neon", "aarch64-linux-gnu"),
        ("neon-dot", "neon-dot", "aarch64-linux-gnu"),
        ("avx2", "avx2", "x86_64-linux-gnu"),
    ],
)
def test_targets_on_a_mac(mac, target, name, triple):
    found = instruction_set(target)
    assert (found.name, found.triple) == (name, triple)
    assert (not host.host_cpu().lacks(found.cpu)) == (triple == DARWIN)


@pytest.mark.parametrize("triple", [DARWIN, "x86_64-linux-gnu", "riscv64-linux-gnu"])
def test_a_mistyped_cpu_is_no_alias(triple):
    with pytest.raises(d2py.Error, match="knows no CPU"):
        instruction_set({"kind": "llvm", "mtriple": triple, "mcpu": "apple-n1"})


def test_a_mac_saves_a_file_that_runs_on_a_pi(asset, relu, mac, tmp_path):
    for name in ("aarch64-linux-gnu-g++", "qemu-aarch64", "tvm-aarch64"):
        asset(name)
    model = d2py.build(relu, "neon")
    np.testing.assert_array_equal(native.emulate(model, X, cpu="cortex-a72")[0], np.maximum(X, 0))
    model.save(tmp_path / "pi.so")
    for attempt in (lambda: model(X), lambda: d2py.Model.load(tmp_path / "pi.so")):
        with pytest.raises(d2py.Error, match="lacks linux"):
            attempt()


@pytest.mark.parametrize(("target", "advice"), [(None, "xcode-select"), ("neon", "container")])
def test_advice_on_a_mac(mac, target, advice):
    for name in ("PATH", "CC", "CXX"):
        mac.setenv(name, "")
    with pytest.raises(d2py.Error, match=advice):
        find_compiler(instruction_set(target).cpu)
    with pytest.raises(d2py.Error, match=advice):
        assets.asset("qemu-aarch64" if target else "g++")


@pytest.mark.parametrize(("compiler", "gnu"), [("g++", False), ("aarch64-linux-gnu-g++", True)])
def test_apples_linker_gets_no_gnu_option(mac, compiler, gnu):
    commands = []
    mac.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    native.compile_runner(Path(compiler), Path("wheels"), Path("program"))
    assert ("-Wl,--no-as-needed" in commands[0]) == gnu


def test_xgboost_without_openmp(monkeypatch, tmp_path):
    (tmp_path / "xgboost.py").write_text("raise ValueError('Library not loaded: libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost", raising=False)
    with pytest.raises(assets.MissingAssetError, match="brew install libomp"):
        assets.asset("libomp")


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac links for itself")
@pytest.mark.parametrize(
    ("triple", "advice"),
    [
        ("aarch64-linux-android24", "ndk.create_shared"),
        ("x86_64-linux-android", "ndk.create_shared"),
        ("wasm32-unknown-unknown-wasm", "emcc.create_tvmjs_wasm"),
        ("arm64-apple-macos", "on a Mac"),
        ("armv7l-linux-gnueabihf", "export_library"),
        ("x86_64-pc-windows-msvc", "export_library"),
        ("aarch64-none-elf", "export_library"),
    ],
)
def test_other_systems_get_no_linux_linker(triple, advice):
    cpu = instruction_set({"kind": "llvm", "mtriple": triple}).cpu
    assert host.host_cpu().lacks(cpu)
    with pytest.raises(d2py.Error, match=advice) as raised:
        find_compiler(cpu)
    assert "apt" not in str(raised.value)
    if "." in advice:
        tool, function = advice.split(".")
        assert hasattr(importlib.import_module(f"tvm.support.{tool}"), function)
