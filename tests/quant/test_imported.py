"""QDQ files from other quantizers load, run on the integer kernels, and keep their results."""

import numpy as np
import onnx
import pytest

import d2py
from benchmarks import peers
from d2py.book.models import quiet
from d2py.frontend import run_onnx
from tests.quant import nets


def with_nncf(source, destination, dataset):
    nncf = pytest.importorskip("nncf")
    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(dataset)), destination)


@pytest.mark.parametrize("quantize", [peers.quantize_with_onnxruntime, with_nncf])
def test_imported_qdq(tmp_path, quantize):
    source, path = tmp_path / "float.onnx", tmp_path / "qdq.onnx"
    with quiet():
        d2py.to_onnx(nets.module(nets.branching), source)
        quantize(source, path, list(nets.samples()))
    mod, proto = d2py.load(path), onnx.load(path)
    kernels = [step.kernel for step in d2py.cpu.plan(mod) if step.multiply_adds]
    assert len(kernels) == 3 and all(kernel.endswith("_int8") for kernel in kernels)
    expected = nets.outputs(lambda x: run_onnx(proto, {"x": x}))
    assert np.ptp(expected) > 1 and nets.snr(nets.outputs(d2py.build(mod)), expected) > 38
