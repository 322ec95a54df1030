"""The operators that only move data, and the views that spare them from moving it."""

from tvm import relax

from d2py.graph.ir import op_name, shape_of
from d2py.graph.operators import RESHAPES
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation, slices
from d2py.lower.views import Storage, View

Shape = tuple[int, ...]


def cuts(call: relax.Call) -> dict[int, range]:
    """The positions that a `strided_slice` keeps, for each axis that it changes."""
    whole = [range(size) for size in shape_of(call.args[0])]
    kept = [positions[cut] for positions, cut in zip(whole, slices(call), strict=True)]
    return {axis: positions for axis, positions in enumerate(kept) if positions != whole[axis]}


def moved(call: relax.Call, view: View) -> View | None:
    """The result of a `Kind.VIEW` operator as a view of its operand, or None for a copy."""
    op = op_name(call)
    if op in RESHAPES:
        return view.try_reshape(shape_of(call))
    if op == "permute_dims":
        return view.permute(permutation(call))
    if op == "broadcast_to":
        return view.broadcast(shape_of(call))
    if op == "flip":
        axis = int(call.attrs.axis) % len(view.shape)
        return view.slice(axis, view.shape[axis] - 1, view.shape[axis], -1)
    for axis, kept in cuts(call).items():
        view = view.slice(axis, kept.start, len(kept), kept.step)
    return view


def carried(shape: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which a tensor that broadcasts to `old` does so to `old` reshaped as `new`."""
    view = View.whole(Storage(shape, "uint8")).broadcast(old).try_reshape(new)
    if view is None:
        return None
    return tuple(size if step else 1 for size, step in zip(new, view.strides, strict=True))


def concat_parts(call: relax.Call) -> tuple[int, list[tuple[relax.Expr, int]]]:
    """A concat's axis, and each part with where it starts."""
    axis, parts, start = call.attrs.axis % len(shape_of(call)), [], 0
    for part in call.args[0].fields:
        parts.append((part, start))
        start += shape_of(part)[axis]
    return axis, parts


def rejoin_slices(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """A concat of all the slices of a tensor, in order, takes the tensor itself."""
    if op_name(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    axis, parts = concat_parts(call)
    joined: list[relax.Expr] = []
    run, source, end = 0, None, 0  # the last `run` parts are `source` up to `end`
    for part, _ in parts:
        value = rewriter.value(part)
        joined.append(part)
        changed = cuts(value) if op_name(value) == "strided_slice" else {}
        kept = changed.get(axis) if len(changed) == 1 else None
        if kept is None or kept.step != 1:
            source = None
            continue
        continues = value.args[0].same_as(source) and kept.start == end
        run = run + 1 if continues else 1
        end = kept.stop
        source = value.args[0] if continues or kept.start == 0 else None
        if source is not None and end == shape_of(source)[axis]:
            joined[-run:], source = [source], None
    return relax.op.concat(joined, axis)
