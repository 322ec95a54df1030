"""The functions in one model: one for each set of input shapes and each instruction set."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from d2py.errors import InputError
from d2py.runtime.host import CPU, host_cpu


class TensorSpec(NamedTuple):
    """An input's or output's name, shape and dtype. Taught in :doc:`/doc/deploy/save-load`."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Signature(NamedTuple):
    """One set of shapes that a model takes and returns. Taught in :doc:`/doc/deploy/variants`."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class Variant(NamedTuple):
    """A function of the bytecode, and what it was built for."""

    function: str
    signature: Signature
    target: str  # the instruction set's name
    cpu: CPU
    kernels: tuple[tuple[str, str], ...]  # (layer, kernel) for each call that it makes, in order

    def to_json(self) -> dict[str, Any]:
        return {
            "function": self.function,
            "inputs": [spec._asdict() for spec in self.signature.inputs],
            "outputs": [spec._asdict() for spec in self.signature.outputs],
            "target": self.target,
            "architecture": self.cpu.architecture,
            "features": sorted(self.cpu.features),
            "system": self.cpu.system,
            "kernels": self.kernels,
        }

    @classmethod
    def from_json(cls, keys: dict[str, Any]) -> "Variant":
        inputs, outputs = (
            tuple(TensorSpec(t["name"], tuple(t["shape"]), t["dtype"]) for t in keys[side])
            for side in ("inputs", "outputs")
        )
        return cls(
            keys.get("function", "main"),
            Signature(inputs, outputs),
            keys.get("target", ""),
            CPU(keys["architecture"], frozenset(keys["features"]), keys.get("system", "")),
            tuple((layer, kernel) for layer, kernel in keys["kernels"]),
        )


def choose(variants: Sequence[Variant], target: str | None = None) -> list[Variant]:
    """Those for the named target, or else for the best one that this CPU runs.

    `variants` go from the plainest instruction set to the best. If none runs, it is the plainest.
    """
    if target is None:
        runnable = [variant for variant in variants if not host_cpu().lacks(variant.cpu)]
        target = (runnable[-1] if runnable else variants[0]).target
    chosen = [variant for variant in variants if variant.target == target]
    if not chosen:
        held = list(dict.fromkeys(variant.target for variant in variants))
        raise InputError(f"The model holds no code for {target!r}. Pass one of {held}, or None.")
    return chosen
