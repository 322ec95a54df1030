import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import d2py
from d2py.graph.ir import const
from d2py.graph.names import with_names
from tests.cpu.support import module, normal


@pytest.fixture(scope="session")
def toy():
    """A module with two inputs, two outputs and a threaded kernel; inputs; and what it returns."""
    rng = np.random.default_rng(0)
    x, y, w = normal(rng, 32, 64), normal(rng, 32, 96), normal(rng, 64, 96)
    mod = module(lambda x, y: relax.Tuple([op.matmul(op.nn.relu(x), const(w)) + y, x]), x, y)
    expected = (np.maximum(x, 0) @ w + y, x)
    return with_names(mod, ["self", "résidu.1"], ["sum", "copy"]), (x, y), expected


@pytest.fixture(scope="session")
def model(toy):
    return d2py.build(toy[0])


@pytest.fixture(scope="session")
def saved(model, asset, tmp_path_factory):
    asset("g++")
    model.save(path := tmp_path_factory.mktemp("saved") / "model.so")
    return path
