"""Importing TVM without the PyTorch that it would bring along."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_torch() -> Iterator[None]:
    """Makes `import torch` fail within the block, unless it has been imported already.

    TVM runs `try: import torch` in several files, and no setting stops them all. That costs a
    second and half a gigabyte. PyTorch can be imported as usual afterwards.
    """
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
