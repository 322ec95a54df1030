"""The first import of every page: the same start on every machine, for this process only.

It seeds the random generators, gives stock TVM as many threads as d2py, names one folder for
scratch files, and keeps other packages from reporting home or installing things.
"""

import gc
import os
import random
import re
import warnings
from importlib import metadata, util
from pathlib import Path

from d2py.utils.cores import default_threads, pool_would_warn

SEED = 0
_HERE = Path(__file__).resolve().parent
_HOME = _HERE if (_HERE / "_toc.yml").exists() else Path.cwd()
#: Where pages write: `_scratch` in the checkout, or in the working folder if there is no checkout.
SCRATCH = Path(os.environ.get("D2PY_SCRATCH") or _HOME / "_scratch").resolve()


def _check_tvm() -> None:
    remedy = "Run: pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1"
    if util.find_spec("tvm") is None or util.find_spec("tvm_ffi") is None:
        raise ImportError(f"Apache TVM is not installed. {remedy}")
    version = metadata.version("apache-tvm-ffi")
    if [int(part) for part in re.findall(r"\d+", version)[:3]] > [0, 1, 14]:
        raise ImportError(f"apache-tvm-ffi {version} crashes TVM 0.27. {remedy}")


def _seed() -> None:
    import numpy as np

    random.seed(SEED)
    np.random.seed(SEED)
    if util.find_spec("torch"):  # no extra cost: `import tvm` brings it along if it is there
        import torch

        torch.manual_seed(SEED)


_check_tvm()
# By default, Python looks for garbage so often that it takes a quarter of the big imports' time.
gc.set_threshold(50_000)
SCRATCH.mkdir(parents=True, exist_ok=True)
# TVM's own default is half of the logical cores, whatever the machine is.
os.environ.setdefault("TVM_NUM_THREADS", str(default_threads()))
os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin threads to cores that may be busy
os.environ.setdefault("MATPLOTLIBRC", str(_HERE / "d2py" / "book" / "matplotlibrc"))
os.environ.setdefault("YOLO_VERBOSE", "false")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.update(
    YOLO_CONFIG_DIR=str(SCRATCH),  # the reader's own Ultralytics settings stay as they are
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    NNCF_CI="1",  # NNCF's only switch for its telemetry
)
warnings.filterwarnings("ignore", "IProgress not found")  # tqdm then draws its bars as text
_seed()
if pool_would_warn():
    from d2py.runtime.threads import use_threads

    use_threads(default_threads())  # starts this thread's pool in silence
