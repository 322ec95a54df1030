import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import d2py
from d2py.errors import InputError, UnsupportedError
from d2py.graph.ir import const
from d2py.graph.names import with_metadata, with_names
from d2py.runtime.host import host_cpu
from tests.cpu.support import assert_close, module, normal

RNG = np.random.default_rng(0)
W = normal(RNG, 512, 512)  # 1 MiB
INPUTS = [normal(RNG, rows, 512) for rows in (48, 96)]
BEST = d2py.cpu.instruction_set().name
METADATA = {"names": ["é", "<b>"]}


def network(x):
    """It has a generated kernel, one of TVM's, and a call of TVM's runtime."""
    return module(lambda x: op.sort(op.cumsum(op.matmul(x, const(W)), 1), 1), x)


def expected(x):
    return np.sort(np.cumsum(x.astype("float64") @ W, 1), 1).astype("float32")


@pytest.fixture(scope="module")
def built():
    return d2py.build([with_metadata(network(x), METADATA) for x in INPUTS], [BEST, "generic"])


@pytest.fixture(scope="module")
def file(built, asset, tmp_path_factory):
    asset("g++")
    built.save(path := tmp_path_factory.mktemp("variants") / "model.so")
    return path


def test_a_call_picks_its_shape_and_loading_picks_the_best_target(built, file):
    plain = d2py.Model.load(file, target="generic")
    models = [built, d2py.Model.load(file), plain, pickle.loads(pickle.dumps(plain))]
    assert [model.target for model in models] == [BEST, BEST, "generic", "generic"]
    for model in models:
        assert [s.inputs[0].shape for s in model.signatures] == [x.shape for x in INPUTS]
        assert model.metadata == METADATA
        for x in (*INPUTS, INPUTS[0]):
            assert_close(model(x)[0], expected(x))
            assert model.profile(x)[0].kernel.startswith("matmul")
    with pytest.raises(InputError, match=r"\(2, 512\).*built for \(48, 512\) or \(96, 512\)"):
        built(INPUTS[0][:2])
    with pytest.raises(InputError, match="no code for 'sse'"):
        d2py.Model.load(file, target="sse")


@pytest.mark.skipif(host_cpu().architecture != "x86_64", reason="it emulates an old x86 CPU")
def test_the_file_runs_on_an_emulated_cpu_without_avx(file, asset, tmp_path):
    asset("qemu-aarch64")  # the same package has the emulator for x86
    program = """
import sys, numpy, d2py
model = d2py.Model.load(sys.argv[1], threads=2)
numpy.save(sys.argv[2], model(numpy.load(sys.argv[2]))[0])
print(model.target)
"""
    np.save(array := tmp_path / "x.npy", INPUTS[1])
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", program, file, array]
    plain_blas = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}
    assert subprocess.check_output(command, text=True, env=plain_blas).strip() == "generic"
    assert_close(np.load(array), expected(INPUTS[1]))


def test_tvm_itself_runs_the_first_shape_on_the_plainest_target(built, file):
    assert (built.variants[0].function, built.variants[0].target) == ("main", "generic")
    for executable in (built.executable, tvm.runtime.load_module(str(file))):
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        assert_close(main(tvm.runtime.tensor(INPUTS[0]))[0].numpy(), expected(INPUTS[0]))


def test_weights_that_are_packed_alike_are_stored_once(asset, tmp_path):
    asset("g++")
    d2py.build([network(x) for x in INPUTS]).save(tmp_path / "both.so")
    assert W.nbytes < (tmp_path / "both.so").stat().st_size < 1.2 * W.nbytes


def test_lists_that_cannot_make_one_model_are_refused():
    mod = network(INPUTS[0])
    other = with_names(network(INPUTS[1]), ["other"], ["y"])
    for mods, targets, message in [
        ([], None, "empty"),
        ([mod, mod], None, "same input shapes"),
        ([mod, other], None, "differ in name or dtype"),
        (mod, ["avx2", "neon"], "one architecture"),
        (mod, [], "one architecture"),
    ]:
        with pytest.raises(InputError, match=message):
            d2py.build(mods, targets)


def test_a_file_with_no_code_for_this_cpu_says_so(asset, tmp_path):
    asset("aarch64-linux-gnu-g++")
    foreign = ["neon", "neon-dot"] if host_cpu().architecture == "x86_64" else ["avx2", "avx512"]
    d2py.build(network(INPUTS[0]), foreign).save(tmp_path / "foreign.so")
    with pytest.raises(UnsupportedError, match="built for another CPU"):
        d2py.Model.load(tmp_path / "foreign.so")
