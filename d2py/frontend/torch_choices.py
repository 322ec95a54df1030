"""Running PyTorch so that it ranks, compares and rounds the values that another engine did.

Two right engines break a near tie differently, and all that follows then differs. If both choose
from the same values, the values can be compared, and so can all that follows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
RANKINGS = {"argmax", "argmin", "max", "min", "sort", "topk"}
CHOICES = RANKINGS | {"eq", "ge", "gt", "le", "lt", "ne", "sign", "ceil", "floor", "round", "trunc"}
NEAR = 1e-2  # values that are farther apart, relative to their size, are not the same tensor
ROUNDING = 2e-6


class SharedChoices(TorchDispatchMode):
    """Within `with SharedChoices(choose_from)`, PyTorch chooses from those arrays.

    Nothing links an operator to a name in `choose_from`, so its operand goes by the nearest array
    of its size, and is replaced if that is near. `own` then holds PyTorch's values by those names.
    """

    def __init__(self, choose_from: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.given = {n: torch.tensor(x) for n, x in choose_from.items() if x.dtype.kind == "f"}
        self.own: dict[str, np.ndarray] = {}
        self.ranked_nan = False  # engines put NaN in different places
        self._names = WeakIdKeyDictionary()
        self._distances: dict[str, float] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        kind, in_place = name.rstrip("_"), name.endswith("_")
        if _rounds(func, args, kwargs):
            position = 1 if func is aten.copy_.default else 0
            args = (*args[:position], self._shared(args[position]), *args[position + 1 :])
        elif kind in ("div", "floor_divide", "remainder") and _on_floats(*args[:2]):
            if (result := self._divide(kind, *args, **kwargs)) is not None:
                return args[0].copy_(result) if in_place else result
        elif kind in CHOICES and (kind not in ("max", "min") or len(func._schema.returns) == 2):
            first, *rest = map(self._shared, args)
            args = (args[0].copy_(first) if in_place else first, *rest)
            self.ranked_nan |= kind in RANKINGS and bool(first.isnan().any())
            if func is aten.topk.default:
                return _top_k(*args, **kwargs)
            if func is aten.sort.default:
                return aten.sort.stable(
                    first, stable=True, **dict(zip(("dim", "descending"), rest))
                )
        return func(*args, **kwargs)

    def _divide(self, kind: str, a: torch.Tensor, b: Any, **options: Any) -> torch.Tensor | None:
        """A division that rounds, in the steps that ONNX takes. None for any other."""
        mode = options.get("rounding_mode") if kind == "div" else "floor"
        if mode is None or "out" in options:
            return None
        quotient = self._shared(a / b)
        whole = quotient.floor() if mode == "floor" else quotient.trunc()
        return a - whole * b if kind == "remainder" else whole

    def _shared(self, x: Any) -> Any:
        """The other engine's values for this operand, if it has any."""
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()):
            return x
        alike = {n: y.reshape(x.shape) for n, y in self.given.items() if y.numel() == x.numel()}
        if not alike:
            return x
        distances = {name: _distance(x, y) for name, y in alike.items()}
        # Arrays may differ by no more than rounding, as a flat map and its maxima do. Then a tensor
        # keeps the name that it had, and a new one takes the first that is free.
        nearest = [n for n in alike if distances[n] <= 2 * min(distances.values()) + ROUNDING]
        name = min(nearest, key=lambda n: (n != self._names.get(x), n in self.own))
        self._names[x] = name
        if distances[name] <= self._distances.get(name, np.inf):
            self._distances[name] = distances[name]
            self.own[name] = x.numpy(force=True).reshape(self.given[name].shape).copy()
        if distances[name] > NEAR:
            return x
        return torch.empty_like(x).copy_(alike[name])  # in the same order in memory


def _on_floats(a: Any, b: Any) -> bool:
    """Either operand may be a plain number, as in `2.0 % x`."""
    return torch.result_type(a, b).is_floating_point


def _rounds(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call converts to whole numbers or truth values."""
    if func is aten._to_copy.default:
        return not (kwargs.get("dtype") or args[0].dtype).is_floating_point
    return func is aten.copy_.default and not args[0].is_floating_point()


def _distance(x: torch.Tensor, y: torch.Tensor) -> float:
    x, y = (t.double().nan_to_num(0, 0, 0) for t in (x, y))
    return float((x - y).norm() / x.norm().clamp(min=1e-30))


def _top_k(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[torch.Tensor, ...]:
    """Of equal values ONNX takes the first, and PyTorch's own `topk` any."""
    ranked = torch.sort(x, stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k).contiguous() for part in ranked)
