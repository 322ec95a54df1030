import json
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tvm.relax import op

import d2py
from d2py.data import InputSpec
from d2py.errors import InputError
from d2py.graph import describe
from d2py.runtime.wheel import write_wheel
from tests.cpu.support import module

ROOT = Path(__file__).parents[2]


def test_a_wheel_for_another_platform_takes_that_platforms_runtime(tmp_path):
    version = metadata.version("apache-tvm")
    info = f"apache_tvm-{version}.dist-info"
    files = {
        "tvm/lib/libtvm_runtime.so": "arm",
        "tvm/lib/libtvm_runtime_extra.so": "arm",
        "tvm/lib/libtvm_compiler.so": "large",
        f"{info}/licenses/LICENSE": "terms",
        f"{info}/METADATA": f"Name: apache-tvm\nVersion: {version}\n",
        f"{info}/WHEEL": "Tag: py3-none-manylinux_2_28_aarch64\n",
    }
    with zipfile.ZipFile(theirs := tmp_path / "tvm.whl", "w") as archive:
        for name, text in (files | {f"{info}/RECORD": ",,\n".join(files) + ",,\n"}).items():
            archive.writestr(name, text)
    wheel = write_wheel(tmp_path, theirs)
    assert wheel.name.endswith("-py3-none-manylinux_2_28_aarch64.whl")
    bundled = {
        file.name: file.read_text() for file in zipfile.Path(wheel, "d2py/runtime/lib/").iterdir()
    }
    expected = {"libtvm_runtime.so": "arm", "libtvm_runtime_extra.so": "arm", "LICENSE": "terms"}
    assert bundled == expected | {"VERSION": version + "\n"}
    for wrong in (wheel, tmp_path / "absent.whl"):
        with pytest.raises(InputError, match="is not a wheel of apache-tvm"):
            write_wheel(tmp_path, wrong)


@pytest.mark.install
def test_the_small_install_is_under_300_mb_and_runs_with_no_compiler(tmp_path, asset):
    asset("g++")
    mod = module(lambda x: op.mean(x, [2, 3]), np.zeros((1, 3, 8, 8), "float32"))
    names = ["blue", "green", "red"]
    described = describe(mod, task="classify", names=names, spec=InputSpec(mode="BGR"))
    d2py.build(described).save(tmp_path / "model.so")
    for name in names:
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), name).save(tmp_path / "data" / name / "photo.jpg")

    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    wheel = run(sys.executable, "-m", "d2py.cli", "wheel", "-o", "dist", check=True).stdout.strip()
    run(sys.executable, "-m", "venv", "--without-pip", "run", check=True)
    pip = sys.executable, "-m", "pip", "--python", "run", "install", "--no-compile"
    run(*pip, "--constraint", ROOT / "requirements.txt", wheel, check=True)

    def d2py_there(*arguments):
        return run(tmp_path / "run/bin/d2py", *arguments, env={"PATH": ""})

    assert (
        json.loads(d2py_there("val", "model.so", "--data", "data", "--json").stdout)["top-1"] == 100
    )
    assert "1 red" in d2py_there("predict", "model.so", "data/red", "-o", "out").stdout
    assert (tmp_path / "out/photo.jpg").exists()
    assert "can only run saved models" in d2py_there("compile", "a.onnx", "-o", "a.so").stderr
    files = [path for path in (tmp_path / "run").rglob("*") if not path.is_symlink()]
    megabytes = sum(path.stat().st_blocks * 512 for path in files) / 1e6
    print(f"The small install takes {megabytes:.0f} MB.")
    assert megabytes < 300
