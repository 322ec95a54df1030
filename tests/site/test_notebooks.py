"""Downloaded notebooks run in an empty folder, with the package installed and no checkout."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tools import source

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    inherited = {k: v for k, v in os.environ.items() if k not in ("D2PY_SCRATCH", "MATPLOTLIBRC")}
    done = subprocess.run(command, cwd=cwd, env=inherited, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", *arguments, "--no-deps")


@pytest.fixture
def repository(tmp_path):
    """A git repository of the checkout's present files, committed or not."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *step, cwd=copy)
    return copy


@pytest.mark.parametrize(
    ("origin", "page"), [("archive", "ops/hardswish"), ("git", "yolo/preprocessing")]
)
def test_a_notebook_runs_twice_outside_the_checkout(site, repository, tmp_path, origin, page):
    package = f"git+{repository.as_uri()}"
    if origin == "archive":
        with contextlib.chdir(repository):
            source.write_archive(tmp_path)
        package = f"{tmp_path / source.ARCHIVE}[notebooks]"
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    pip("--python", python, "install", package)
    shutil.rmtree(repository)
    # Borrow the dependencies. A folder that a .pth file adds has its own .pth files ignored,
    # so the checkout, which one of those adds, stays out of sight.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    folder = tmp_path / "empty folder"
    folder.mkdir()
    notebook = Path(shutil.copy(site / f"_notebooks/doc/{page}.ipynb", folder))
    assert str(packages) in run(python, "-c", "import d2py; print(d2py.__file__)", cwd=folder)
    assert "compile" in run(environment / "bin/d2py", "--help", cwd=folder)
    for _ in range(2):
        run(python, "-c", "from nbclient.cli import main; main()", notebook, cwd=folder)
    assert {file.name for file in folder.iterdir()} == {notebook.name, "_scratch"}
