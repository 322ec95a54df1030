"""The account that a quantized module gives of itself."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm

from d2py.errors import InputError

REPORT = "d2py.quantization"


class Layer(NamedTuple):
    """A convolution or matmul: `snr` is in dB after its activation, and None if not measured."""

    name: str
    multiply_adds: int
    snr: float | None
    why_float: str

    @property
    def is_int8(self) -> bool:
        return not self.why_float


@dataclass(frozen=True, repr=False)
class Report:
    """What `quantize` did to each layer, and the signal to noise, in dB, of the results.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """

    layers: list[Layer]
    output_snr: float | None
    seven_bit: Sequence[str] = ()  # the names of the layers that read seven bits of each byte
    generated: int = 0  # the number of generated images that calibration used

    @property
    def int8_share(self) -> float:
        """The share of the multiply-adds that run in int8."""
        int8 = sum(layer.multiply_adds for layer in self.layers if layer.is_int8)
        return int8 / max(sum(layer.multiply_adds for layer in self.layers), 1)

    def plot(self, axes: Any = None, label: str = "int8 layer") -> Any:
        """Draws each layer's signal to noise with Matplotlib, and returns the axes."""
        import matplotlib.pyplot as plt

        if self.output_snr is None:
            raise InputError("Nothing was measured: that takes calibration data and check=True.")
        axes = axes or plt.subplots(figsize=(6.4, 3))[1]
        snr = np.array([layer.snr for layer in self.layers], float).clip(max=60)
        floats = np.flatnonzero([not layer.is_int8 for layer in self.layers])
        axes.plot(snr, ".-", label=label)
        if floats.size:
            axes.plot(floats, snr[floats], "ko", fillstyle="none", label="left in float")
        axes.set(xlabel="layer", ylabel="signal to noise (dB), up to 60")
        axes.legend()
        return axes

    def __repr__(self) -> str:
        rows = [("layer", "multiply-adds", "SNR (dB)", "runs in")]
        for layer in self.layers:
            runs_in = "int8" if layer.is_int8 else f"float: {layer.why_float}"
            if layer.name in self.seven_bit:
                runs_in += ", from 7 bits"
            snr = "" if layer.snr is None else f"{layer.snr:.1f}"
            rows.append((layer.name, f"{layer.multiply_adds:,}", snr, runs_in))
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}  {work:>14}  {snr:>8}  {how}" for name, work, snr, how in rows]
        lines.append(f"{self.int8_share:.1%} of the multiply-adds run in int8.")
        if self.generated:
            lines.append(f"Calibration used {self.generated} generated images.")
        if self.output_snr is not None:
            lines.append(f"Signal to noise of the results: {self.output_snr:.1f} dB.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def attach(self, mod: tvm.IRModule) -> tvm.IRModule:
        """A copy of `mod` that carries this report: as a tensor, which printed IR leaves out."""
        text = json.dumps([self.layers, self.output_snr, self.seven_bit, self.generated]).encode()
        result = mod.clone()
        stored = tvm.runtime.tensor(np.frombuffer(text, "uint8"))
        result["main"] = mod["main"].with_attr(REPORT, stored)
        return result


def report(mod: tvm.IRModule) -> Report:
    """The report of a module that `quantize` made. Taught in :doc:`/doc/quantization/mobilenet`."""
    stored = mod["main"].attrs.get(REPORT)
    if stored is None:
        raise InputError("The module has no report: only one that d2py.quantize made has.")
    layers, *summary = json.loads(stored.numpy().tobytes())
    return Report([Layer(*layer) for layer in layers], *summary)
