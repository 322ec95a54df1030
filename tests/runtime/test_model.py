import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import d2py
from d2py.errors import InputError, UnsupportedError
from d2py.runtime.host import host_cpu
from tests.cpu.support import assert_close


def test_inputs_go_by_position_or_by_any_name(model, toy):
    _, (x, y), expected = toy
    for results in (model(x, y), model(x, **{"résidu.1": y}), model(**{"résidu.1": y, "self": x})):
        assert type(results) is tuple
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x, y: model(x), "takes the inputs"),
        (lambda model, x, y: model(x, y, y), "3 by position"),
        (lambda model, x, y: model(x, z=y), r"\['z'\] by name"),
        (lambda model, x, y: model(x, y, self=x), "each once"),
        (lambda model, x, y: model(y, x), r"'self' has shape \(32, 96\).*built for \(32, 64\)"),
        (lambda model, x, y: model(x, y.astype(float)), "'résidu.1' must be .* float32.*float64"),
        (lambda model, x, y: model(x.astype(">f4"), y), "must be an array of float32"),
        (lambda model, x, y: model("photo.jpg", y), "got a str"),
        (lambda model, x, y: model(None, y), "got a NoneType"),
        (lambda model, x, y: model([x, y], y), "'self' is no array"),
    ],
)
def test_a_wrong_input_is_named(model, toy, call, message):
    with pytest.raises(InputError, match=message):
        call(model, *toy[1])


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),  # read-only
        lambda x: np.append(np.float32(0), x)[1:].reshape(x.shape),  # aligned to 4 bytes only
        lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_layout_of_an_input_gives_the_same_result(model, toy, view):
    inputs = [view(array) for array in toy[1]]
    np.testing.assert_array_equal(model(*inputs)[0], model(*toy[1])[0])
    np.testing.assert_array_equal(inputs[0], toy[1][0])


def test_outputs_belong_to_the_caller(toy):
    mod, (x, y), expected = toy
    model, x = d2py.build(mod), x.copy()
    results = model(x, y)
    x[:] = 0
    model(x, x.sum() * y)[0][:] = 0
    del model
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_callers_in_several_threads_get_their_own_results(model, toy):
    x, y = toy[1]
    expected = [model(x + shift, y)[0] for shift in range(4)]

    def agrees(shift):
        return all(np.array_equal(model(x + shift, y)[0], expected[shift]) for _ in range(25))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4)))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads is"):
        d2py.Model.load("model.so", threads)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_ten_thousand_calls_do_not_grow_memory(toy):
    model = d2py.build(toy[0], threads=1)

    def resident_after(calls):
        for _ in range(calls):
            model(*toy[1])
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(100)
    assert resident_after(10_000) - before < 300_000


def test_a_model_for_another_cpu_is_not_run(toy):
    target = "neon" if host_cpu().architecture == "x86_64" else "avx2"
    with pytest.raises(UnsupportedError, match="built for another CPU"):
        d2py.build(toy[0], target)(*toy[1])
