"""Where each kernel writes, so that concat, padding and the model's outputs need no copy."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from d2py.graph.ir import Dataflow, dtype_of, op_name, shape_of
from d2py.graph.sampling import permutation
from d2py.lower.fusion import Group
from d2py.lower.moves import concat_parts, cuts, moved
from d2py.lower.views import CHANNELS_LAST, NO_HALO, Halo, Storage, View, inverse


class Placement:
    """Looks ahead at who reads a tensor. It only advises: a kernel that does not find the layout
    that it needs gets a copy."""

    def __init__(self, flow: Dataflow, groups: Sequence[Group], enabled: bool) -> None:
        self.flow, self.enabled = flow, enabled
        self.outputs = set(flow.outputs)
        self.homes: dict[relax.Expr, View] = {}
        self.concats = {group.result for group in groups if group.role.family == "concat"}
        self.moves = {group.result for group in groups if group.role.family == "move"}
        self.images: dict[relax.Expr, Halo] = {}  # what convolutions read, and how far around it
        for group in groups:
            if group.role.halo is not None:
                self._require(group.role.reads[0], group.role.halo)
        for group in reversed(groups):  # a slice of channels shares its border with the whole
            call = flow.value(group.result)
            is_slice = op_name(call) == "strided_slice" and group.result in self.moves
            if is_slice and group.result in self.images and set(cuts(call)) == {1}:
                self._require(call.args[0], self.images[group.result])
        for group in groups:
            if group.result in self.concats:
                axis, parts = concat_parts(flow.value(group.result))
                for part, _ in parts:
                    if axis == 1 and part in self.images:
                        self._require(group.result, self.images[part])

    def _require(self, var: relax.Expr, halo: Halo) -> None:
        self.images[var] = tuple(np.maximum(self.images.get(var, NO_HALO), halo).tolist())

    def home(self, var: relax.Expr, order: Sequence[int], vector_axis: int | None = None) -> View:
        """The place for `var`. Its producer would lay it out in `order`, and can only store
        vectors along `vector_axis`, unless that is None."""
        if var not in self.homes:
            halo = self.images.get(var, NO_HALO) if self.enabled else NO_HALO
            if var in self.images and vector_axis in (None, 1):
                order, vector_axis = CHANNELS_LAST, 1
            own = View.allocate(shape_of(var), dtype_of(var), order, halo)
            shared = self._inside_reader(var, own) if self.enabled else None
            takes_vectors = shared and (vector_axis is None or shared.is_contiguous(vector_axis))
            if shared and shared.holds(halo) and takes_vectors:
                own = shared
            self.homes[var] = own
        return self.homes[var]

    def _inside_reader(self, var: relax.Expr, own: View) -> View | None:
        """The part of an output, or of a concat, that `var` is going to be copied to."""
        if var in self.outputs:
            return View.whole(Storage(own.shape, own.dtype))
        for user in self.flow.users[var]:
            call = self.flow.value(user)
            if user in self.concats:
                axis, parts = concat_parts(call)
                start = next(start for part, start in parts if part.same_as(var))
                return self.home(user, own.order).slice(axis, start, own.shape[axis])
            if user in self.moves and op_name(call) in ("reshape", "permute_dims"):
                result = moved(call, own)
                if result and (place := self._inside_reader(user, result)):
                    if op_name(call) == "reshape":
                        return place.try_reshape(own.shape)
                    return place.permute(inverse(permutation(call)))
        return None
