"""Finding the in-place writes that PyTorch's tracer would lose.

The tracer follows tensors, not memory. After `x.view(-1).clamp_(0, 1)` it takes `x` for what it
was before. So a model in which one tensor is written, and another on the same memory is then read,
must go through `torch.export`, which follows memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

SLICING = ("__getitem__", "narrow", "select", "slice")


def loses_writes(module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> bool:
    """Whether a trace of this call could miss a write. It may change `module` and `arguments`."""
    if isinstance(module, torch.jit.ScriptModule):
        return any(map(_writes_shared_memory, _nodes(module.inlined_graph)))
    calls = _Calls()
    with torch.no_grad(), _Compiled(calls), calls:
        calls.read(tensors_in(module(*arguments)))
    return calls.lost


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dictionaries, in order."""
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _is_among(tensor: torch.Tensor, tensors: list[torch.Tensor] | None) -> bool:
    """None stands for all tensors."""
    return tensors is None or any(tensor is other for other in tensors)


class _Calls(TorchFunctionMode):
    """Watches the calls that Python code makes, and keeps track of which tensors are up to date."""

    def __init__(self) -> None:
        super().__init__()
        self.lost = self.in_call = False
        # For memory that was written: the tensors that know of its last write, and the one before.
        self.current: dict[int, list[torch.Tensor]] = {}
        self.previous: dict[int, list[torch.Tensor] | None] = {}
        self.slices = WeakIdKeyDictionary()

    def read(self, tensors: list[torch.Tensor]) -> None:
        self.lost |= not all(_is_among(t, self.current.get(_memory(t))) for t in tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        operands = tensors_in((args, kwargs))
        before = [(_memory(t), t._version) for t in operands]
        self.in_call = True
        try:
            if name == "__setitem__":
                self._assigns(*args)
            result = func(*args, **kwargs)
        finally:
            self.in_call = False
        changed = [t for t, old in zip(operands, before) if (_memory(t), t._version) != old]
        results = tensors_in(result)
        if results or changed:  # asking for a shape reads no values
            self.read(operands)
        if changed:
            target, memory = operands[0], before[0][0]
            # The tracer knows only of writes to the first operand, and not of `x.data = y`.
            self.lost |= kwargs.get("out") is not None or any(_memory(t) != memory for t in changed)
            self.previous[memory], self.current[memory] = self.current.get(memory), [target]
        for tensor in results:
            self.current.get(_memory(tensor), []).append(tensor)
            if name in SLICING:
                self.slices[tensor] = True
        return result

    def _assigns(self, target: torch.Tensor, index: Any, value: Any) -> None:
        """`x[index] = value` writes through a view too, but the tracer knows its plain form."""
        parts = index if isinstance(index, tuple | list) else (index,)
        self.lost |= target in self.slices or any(p is None or isinstance(p, bool) for p in parts)
        # `x[index] *= 2` writes to the view, and then assigns the view to where it already lies.
        current = self.current.get(_memory(target))
        if not current or value is not current[0]:
            return
        if target[index].is_set_to(value) and _is_among(target, self.previous[_memory(target)]):
            current.append(target)


class _Compiled(TorchDispatchMode):
    """A TorchScript function's operators pass Python by, so none of its writes can be trusted."""

    def __init__(self, calls: _Calls) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.lost |= func._schema.is_mutable and not self.calls.in_call
        return func(*args, **(kwargs or {}))


# TorchScript has no calls to watch, but its graph can be read.


def _nodes(block: Any) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _schema(node: torch.Node) -> torch.FunctionSchema | None:
    return torch._C.parse_schema(node.schema()) if node.schema() != "(no schema)" else None


def _written(node: torch.Node) -> list[torch.Value]:
    """The tensors that a node writes to."""
    schema = _schema(node)
    return [
        value
        for argument, value in zip(schema.arguments if schema else [], node.inputs())
        if argument.is_write and isinstance(value.type(), torch.TensorType)
    ]


def _may_share(node: torch.Node) -> bool:
    """Whether a node's result may lie in an operand's memory."""
    schema = _schema(node)
    if schema is None or not node.kind().startswith("aten::"):
        return any("Tensor" in str(value.type()) for value in node.outputs()) or not schema
    undeclared = any(word in node.kind() for word in ("dropout", "type_as", "unsafe", "einsum"))
    return undeclared or any(result.alias_info for result in schema.returns)


def _writes_shared_memory(node: torch.Node) -> bool:
    written = _written(node)
    if written and written != [node.inputsAt(0)]:  # as with `out=`
        return True
    return bool(written) and not _is_alone(written[0], node)


def _is_alone(value: torch.Value, user: torch.Node) -> bool:
    """Whether no tensor but `value` can be read from its memory, once `user` has written to it."""
    others = [use.user for use in value.uses() if use.user != user]
    if any(_may_share(other) and not _written(other) for other in others):
        return False
    source = value.node()
    if not _may_share(source):
        return True
    if not source.kind().startswith("aten::") or source.outputsSize() != 1:
        return False  # an input, a weight, or one of a list
    base = source.inputsAt(0)
    readers = [use.user for use in base.uses() if use.user != source]
    unread = all(reader.kind() in ("aten::size", "aten::dim") for reader in readers)
    return unread and isinstance(base.type(), torch.TensorType) and _is_alone(base, source)
