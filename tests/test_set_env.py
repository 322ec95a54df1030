import set_env

import json
import os
import random
import runpy
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import numpy as np
import pytest
import torch

from d2py.utils.cores import default_threads


def test_every_generator_is_seeded():
    def draws():
        runpy.run_path(set_env.__file__)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws() == draws()


def test_from_another_folder_tvm_gets_every_core_and_nothing_is_written_at_home(
    tmp_path, monkeypatch
):
    program = """
import set_env, json, tvm, ultralytics.utils as u
print(json.dumps([tvm.runtime.num_threads(), str(set_env.SCRATCH), u.ONLINE, u.AUTOINSTALL]))
"""
    run = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
        check=True,
    )
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    cores = default_threads()
    scratch = Path(set_env.__file__).resolve().with_name("_scratch")
    assert json.loads(run.stdout) == [cores, str(scratch), False, False]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", ["0.1.15", "0.1.16.post1"])
def test_the_crashing_ffi_is_refused(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=r"crashes .* apache-tvm-ffi==0\.1\.14\.post1"):
        runpy.run_path(set_env.__file__)


def test_a_missing_tvm_says_what_to_install(monkeypatch):
    monkeypatch.setattr(util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"not installed.*pip install apache-tvm=="):
        runpy.run_path(set_env.__file__)


def test_the_installed_ffi_serializes_a_module():
    import tvm
    from tvm import relax

    x = relax.Var("x", relax.TensorType((2,), "float32"))
    mod = tvm.IRModule({"main": relax.Function([x], x)})
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(mod)), mod)
