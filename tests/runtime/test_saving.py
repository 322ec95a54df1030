import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.target.codegen import llvm_get_system_triple

import d2py
from d2py.errors import InputError, UnsupportedError
from d2py.graph.ir import const
from d2py.runtime.host import host_cpu
from d2py.utils.cores import default_threads, usable_cores
from tests.cpu.support import assert_close, module
from tests.runtime import format_1
from tests.runtime.support import in_new_process, linux_only

X = np.float32([3, -1, 4, 2])
# Saved files link to these, so every later TVM must have them.
LINKED_CALLS = {
    "TVMBackendParallelLaunch",
    "TVMFFIEnvGetStream",
    "TVMFFIEnvSetStream",
    "TVMFFIErrorSetRaisedFromCStr",
    "TVMFFIErrorSetRaisedFromCStrParts",
}


@pytest.fixture(autouse=True, scope="module")
def compiler(asset):
    asset("g++")


@pytest.fixture(scope="module")
def old_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (folder / "old.ll").write_text(format_1.library_source(llvm_get_system_triple()))
    tvm.runtime.load_module(str(folder / "old.ll")).write_to_file(str(folder / "old.o"))
    subprocess.run(["g++", "-shared", "old.o", "-o", "old.so"], cwd=folder, check=True)
    return (folder / "old.so").read_bytes()


@pytest.fixture
def old_file(old_library, tmp_path):
    def write(library=old_library, **changes):
        path = tmp_path / "old.so"
        path.write_bytes(format_1.sealed(library, host_cpu().architecture, **changes))
        return path

    return write


def test_a_loaded_model_equals_the_built_one(model, toy, saved):
    loaded = d2py.Model.load(saved)
    for name in ("inputs", "outputs", "cpu", "kernels", "threads"):
        assert getattr(loaded, name) == getattr(model, name)
    np.testing.assert_array_equal(loaded(*toy[1])[0], model(*toy[1])[0])
    assert [row[:2] for row in loaded.profile(*toy[1])] == list(model.kernels)


def test_a_model_that_has_run_is_saved_and_loaded_in_silence(model, toy, tmp_path, capfd):
    model(*toy[1])
    model.save(tmp_path / "model.so")
    d2py.Model.load(tmp_path / "model.so")(*toy[1])
    assert capfd.readouterr() == ("", "")


def test_tvm_loads_the_file_as_it_is(toy, saved):
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(saved)), tvm.cpu())
    assert_close(machine["main"](*map(tvm.runtime.tensor, toy[1]))[0].numpy(), toy[2][0])


def test_a_file_of_format_1_opens_whole_with_no_framework_and_no_compiler(old_file):
    program = """
        import json, sys, numpy, d2py
        model, x = d2py.Model.load(sys.argv[1]), numpy.float32([3, -1, 4, 2])
        results = {spec.name: y.tolist() for spec, y in zip(model.outputs, model(x=x))}
        heavy = [name for name in ("torch", "onnx", "tvm", "cv2") if name in sys.modules]
        print(json.dumps([results, model.threads, model.profile(x)[0].layer, heavy]))
    """
    expected = {"scaled": (X * format_1.WEIGHTS).tolist(), "sorted": sorted(X)}
    assert in_new_process(program, old_file()) == [expected, 1, "/Mul", []]


@linux_only
def test_a_file_with_no_launcher_runs_in_a_forked_process_and_in_any_thread(old_file):
    program = """
        import json, multiprocessing, sys, threading, numpy, d2py
        model, x = d2py.Model.load(sys.argv[1], threads=2), numpy.float32([3, -1, 4, 2])
        def work(_=None):
            return model(x)[0].tolist()
        work()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.map_async(work, [0]).get(60)[0]
        before = threading.active_count()
        for _ in range(5):
            (caller := threading.Thread(target=work)).start()
            caller.join()
        print(json.dumps([forked, threading.active_count() - before]))
    """
    assert in_new_process(program, old_file()) == [(X * format_1.WEIGHTS).tolist(), 0]


@linux_only
def test_new_files_need_nothing_of_tvm_that_the_frozen_file_does_not_try(tmp_path):
    x = np.ones((64, 640), "float32")
    mod = module(lambda x: relax.Tuple([op.exp(x), op.topk(x, 3)[1], op.nn.log_softmax(x)]), x)
    model = d2py.build(mod)
    model.save(tmp_path / "new.so")
    symbols = subprocess.check_output(["nm", "-D", tmp_path / "new.so"], text=True)
    hooks = set(re.findall(r"\b__TVM\w+", symbols))
    assert hooks and hooks <= set(format_1.HOOKS)
    bytecode = d2py.Model.load(tmp_path / "new.so").executable["as_text"]()
    builtins = set(re.findall(r"vm\.builtin\.\w+", bytecode))
    assert builtins == set(format_1.BUILTINS)
    assert set(re.findall(r" U (TVM\w+)", symbols)) == LINKED_CALLS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": ["avx2048"]}, "old.so was built for another CPU: this one lacks avx2048"),
        ({"architecture": "riscv64"}, "lacks riscv64"),
        ({"version": 2}, "format version 2.*Upgrade d2py"),
        ({"tvm": "0.100.0"}, "needs TVM 0.100.0 or later"),
    ],
)
def test_what_a_file_needs_is_checked_before_its_code_is_loaded(old_file, changes, message):
    with pytest.raises(UnsupportedError, match=message):
        d2py.Model.load(old_file(b"loading this would fail", **changes))


def test_a_file_from_an_earlier_tvm_with_unknown_keys_opens(old_file):
    assert d2py.Model.load(old_file(tvm="0.9", note="more"))(X)[1].tolist() == sorted(X)


def test_code_that_the_system_refuses_is_a_clear_error(old_file):
    with pytest.raises(InputError, match="refused the model's code"):
        d2py.Model.load(old_file(b"for another operating system"))


def test_a_cut_damaged_or_foreign_file_is_refused(saved, old_library, tmp_path):
    whole, path = saved.read_bytes(), tmp_path / "bad.so"
    cut = [whole[:size] for size in (0, 5, len(whole) // 2, -1)] + [whole[9:], whole[-52:]]
    spots = [0, len(whole) // 2, *range(len(whole) - 60, len(whole))]
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in spots]
    for content in [*cut, *flipped, old_library, b"text"]:
        path.write_bytes(content)
        with pytest.raises(d2py.Error, match=r"bad\.so (is not a saved|is damaged|has format)"):
            d2py.Model.load(path)
    for missing in (tmp_path, tmp_path / "absent.so"):
        with pytest.raises(InputError, match="Cannot read"):
            d2py.Model.load(missing)


@pytest.mark.parametrize("name", ["m.so", "-m", "new/$é 'x'.tar", os.fsdecode(b"\xff.wasm")])
def test_any_relative_path_works(model, toy, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model.save(name)
    assert_close(d2py.Model.load(name)(*toy[1])[0], toy[2][0])
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path(name)]


def test_a_file_may_be_replaced_while_its_model_is_loaded(tmp_path):
    path, other = tmp_path / "model.so", tmp_path / "other.so"
    double, triple = (d2py.build(module(lambda x, n=n: x * const(n * X), X)) for n in (2, 3))
    double.save(path)
    first = d2py.Model.load(path)
    first.save(other)
    assert other.read_bytes() == path.read_bytes()
    triple.save(path)
    second = d2py.Model.load(path)
    first.save(tmp_path / "again.so")
    assert (tmp_path / "again.so").read_bytes() == other.read_bytes()
    shutil.copyfile(other, path)  # in place, as cp and scp do
    third = d2py.Model.load(path)
    with pytest.raises(InputError, match="has changed"):
        second.save(other)
    assert [model(X)[0][0] for model in (first, second, third)] == [18, 27, 18]


def test_threads_are_those_asked_for_or_the_loading_machines(toy, tmp_path, monkeypatch):
    with monkeypatch.context() as one_core:
        one_core.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
        d2py.build(toy[0]).save(tmp_path / "all.so")
    assert b"__TVMBackendParallelLaunch" in (tmp_path / "all.so").read_bytes()
    d2py.build(toy[0], threads=1).save(tmp_path / "one.so")
    cores = len(usable_cores())
    assert d2py.Model.load(tmp_path / "all.so").threads == default_threads()
    assert d2py.Model.load(tmp_path / "all.so", threads=1).threads == 1
    assert d2py.Model.load(tmp_path / "one.so").threads == 1
    assert d2py.Model.load(tmp_path / "one.so", threads=cores).threads == cores


@pytest.mark.parametrize(
    ("target", "compiler", "message"),
    [
        (None, "", r"apt install g\+\+$"),
        ("neon", "", r"apt install g\+\+"),
        (None, shutil.which("false"), "could not link"),
    ],
)
def test_a_failed_save_says_why_and_keeps_the_old_file(
    toy, tmp_path, monkeypatch, target, compiler, message
):
    (path := tmp_path / "model.so").write_text("old")
    for name, value in {"PATH": "", "CC": "", "CXX": compiler}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnsupportedError, match=message):
        d2py.build(toy[0], target).save(path)
    assert os.listdir(tmp_path) == ["model.so"] and path.read_text() == "old"


@linux_only
def test_with_no_room_each_step_raises_an_error_that_says_where(tmp_path):
    program = """
        import json, os, resource, sys, numpy, d2py
        from tvm.relax import op
        from d2py.graph.ir import const
        from tests.cpu.support import module
        x, w = numpy.ones((1, 256), "float32"), numpy.ones((256, 256), "float32")
        model, path = d2py.build(module(lambda x: op.matmul(x, const(w)), x)), sys.argv[1]
        model.save(path)
        messages, largest = [], resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        for size in (0, 100_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, largest))
            for step in (lambda: model.save(path), lambda: d2py.Model.load(path)):
                try:
                    step()
                except d2py.Error as error:
                    messages.append(str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
        print(json.dumps([messages, float(model(x)[0].sum()), float(model.load(path)(x)[0].sum())]))
    """
    messages, *sums = in_new_process(program, tmp_path / "model.so")
    for message, culprit in zip(messages, ["model.so", "TMPDIR"] * 2, strict=True):
        assert culprit in message
    assert sums == [256 * 256] * 2 and os.listdir(tmp_path) == ["model.so"]


@pytest.mark.parametrize("from_a_kernel", [False, True])
def test_a_model_that_calls_python_is_not_saved(tmp_path, from_a_kernel):
    tvm.register_global_func("tests.negate", lambda x, y: y.copyfrom(-x.numpy()), override=True)

    def kernel(x):
        def call(inputs, outputs):
            return tvm.tirx.call_packed("tests.negate", *inputs, *outputs)

        return tvm.te.extern(x.shape, [x], call)

    def body(x):
        if from_a_kernel:
            return relax.BlockBuilder.current().emit_te(kernel, x)
        return relax.call_dps_packed("tests.negate", [x], x.ty)

    model = d2py.build(module(body, X))
    np.testing.assert_array_equal(model(X)[0], -X)
    with pytest.raises(UnsupportedError, match=r"it calls tests\.negate"):
        model.save(tmp_path / "model.so")
    assert not os.listdir(tmp_path)


@linux_only
def test_weights_are_mapped_and_never_copied_and_memory_is_given_back(tmp_path):
    x, w = np.ones((1, 1024), "float32"), np.ones((1024, 2048), "float32")  # 8 MiB

    def body(x):  # with 32 MiB between its kernels
        row = op.matmul(x, const(w))
        return op.sum(op.nn.softmax(op.permute_dims(row) * row), 0)

    d2py.build(module(body, x), threads=1).save(tmp_path / "model.so")
    program = """
        import sys, numpy, d2py
        def megabytes(key="VmRSS:"):
            return int(open("/proc/self/status").read().split(key)[1].split()[0]) / 1024
        load, x = d2py.Model.load, numpy.ones((1, 1024), "float32")
        start, private = megabytes(), megabytes("RssAnon:")
        for _ in range(3):
            model = load(sys.argv[1])
            copied = megabytes("RssAnon:") - private
            model(x)
            running = megabytes() - start
            del model
        print([copied, running, megabytes("VmHWM:") - start, megabytes() - start])
    """
    copied, running, peak, dropped = in_new_process(program, tmp_path / "model.so")
    assert copied < 3 and running > 38 and peak < running + 3 and dropped < 4


def test_a_tilde_means_the_home_folder_to_save_and_load(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.save("~/model.so")
    assert (tmp_path / "model.so").exists()
    assert d2py.Model.load("~/model.so").inputs == model.inputs
