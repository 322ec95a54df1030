"""A wheel that runs saved models and cannot build them: d2py with TVM's runtime, but no compiler.

TVM publishes its runtime only together with its compiler, which is fifty times as large.
"""

import os
import re
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from d2py.errors import InputError
from d2py.runtime.native import BUNDLED, LIBRARIES, TVM_VERSION
from d2py.utils.file import atomic_write

NAME = "d2py_tvm_run"
ONLY_FOR_BUILDING = ("apache-tvm", "ml_dtypes", "onnx", "onnxruntime", "protobuf", "wheel")
_PACKAGE = Path(__file__).parents[1]


def write_wheel(
    folder: str | os.PathLike[str], tvm_wheel: str | os.PathLike[str] | None = None
) -> Path:
    """Writes the wheel into `folder`, and returns its path.

    It is for this machine's platform, or for that of `tvm_wheel`, a downloaded wheel of
    `apache-tvm`. Taught in :doc:`/doc/deploy/small-install`.
    """
    ours, tvm = metadata.distribution("d2py-tvm"), _tvm_distribution(tvm_wheel)
    tags = re.findall(r"^Tag: (\S+)", tvm.read_text("WHEEL") or "", re.MULTILINE)
    needs = [need for need in ours.requires or [] if _is_for_running(need)]
    info, lib = f"{NAME}-{ours.version}.dist-info", BUNDLED.relative_to(_PACKAGE.parent).as_posix()
    texts = {
        f"{lib}/VERSION": [tvm.version],
        f"{info}/WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: false", f"Tag: {tags[0]}"],
        f"{info}/entry_points.txt": ["[console_scripts]", "d2py = d2py.cli:main"],
        f"{info}/METADATA": [
            "Metadata-Version: 2.4",
            f"Name: {NAME}",
            f"Version: {ours.version}",
            "License-Expression: Apache-2.0",
            f"Requires-Python: {ours.metadata['Requires-Python']}",
            *(f"Requires-Dist: {need}" for need in needs),
        ],
    }
    path = Path(folder).expanduser() / f"{NAME}-{ours.version}-{tags[0]}.whl"
    with atomic_write(path) as draft, WheelFile(draft, "w") as wheel:
        for source in sorted(set(_PACKAGE.rglob("*.py")) - set(_PACKAGE.glob("book/*"))):
            wheel.write(source, source.relative_to(_PACKAGE.parent).as_posix())
        for file in tvm.files or []:
            if file.stem.removeprefix("lib") in LIBRARIES or file.match("*.dist-info/licenses/*"):
                wheel.writestr(f"{lib}/{file.name}", file.read_binary())
        for name, lines in texts.items():
            wheel.writestr(name, "\n".join(lines) + "\n")
    return path


def _tvm_distribution(wheel: str | os.PathLike[str] | None) -> metadata.Distribution:
    if wheel is None:
        return metadata.distribution("apache-tvm")
    for found in metadata.distributions(name="apache-tvm", path=[os.path.expanduser(wheel)]):
        if found.version == TVM_VERSION:
            return found
    raise InputError(
        f"{wheel} is not a wheel of apache-tvm {TVM_VERSION}. Fetch one with "
        f"`pip download --no-deps --platform PLATFORM apache-tvm=={TVM_VERSION}`."
    )


def _is_for_running(requirement: str) -> bool:
    name = re.split(r"[^\w-]", requirement)[0]
    return "extra ==" not in requirement and name not in ONLY_FOR_BUILDING
