"""Writing an exported module out as Python source that needs only PyTorch."""

import re
import textwrap
from pathlib import Path

import torch
from torch import fx

from d2py.errors import InputError
from d2py.utils.file import atomic_write

TEMPLATE = '''"""`Network()` builds the model, with the weights in the .pt file beside this one."""

from math import inf, nan
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
{members}
        self.load_state_dict(torch.load(Path(__file__).with_suffix(".weights.pt")))

{forward}
'''


def save_source(module: fx.GraphModule, path: str | Path) -> Path:
    """Writes what `to_torch` returned as `name.py`, with its weights in `name.weights.pt`.

    The pair can be moved anywhere, and imported without TVM.
    Taught in :doc:`/doc/accelerators/export`.
    """
    path = Path(path).expanduser()
    if path.suffix != ".py":
        raise InputError(f"The source's name must end in .py, and {path} does not.")
    members = [f"self.{name} = nn.{child!r}" for name, child in module.named_children()]
    for name, tensor in module.named_parameters(recurse=False):
        members.append(f"self.{name} = nn.Parameter({_empty(tensor)})")
    for name, tensor in module.named_buffers(recurse=False):
        members.append(f'self.register_buffer("{name}", {_empty(tensor)})')
    # fx writes `;  x = None` after the last use of x, and calls functions in `torch._C._nn`.
    forward = re.sub(r";  .* = None$", "", module.code.strip(), flags=re.MULTILINE)
    forward = re.sub(r"torch\.(_C\._nn|nn\.functional)\.", "F.", forward)
    # It also gives each parameter and buffer a line of its own.
    fetch = r"^ +(\w+) = (self\.\w+)\n"
    fetched = dict(re.findall(fetch, forward, flags=re.MULTILINE))
    forward = re.sub(fetch, "", forward, flags=re.MULTILINE)
    forward = re.sub(r"(?<![.\w])\w+", lambda word: fetched.get(word[0], word[0]), forward)
    source = TEMPLATE.format(
        members=textwrap.indent("\n".join(members), " " * 8),
        forward=textwrap.indent(forward, " " * 4),
    )
    with atomic_write(path) as code, atomic_write(path.with_suffix(".weights.pt")) as weights:
        code.write_text(source, encoding="utf-8")
        torch.save(module.state_dict(), weights)
    return path


def _empty(tensor: torch.Tensor) -> str:
    return f"torch.empty({list(tensor.shape)}, dtype={tensor.dtype})"
