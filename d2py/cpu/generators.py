"""For each family of kernels, the layouts that it needs and the generator that writes it."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from tvm import relax

from d2py.cpu.families import role_of
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import dense, depthwise_int8, transposed, winograd, winograd_int8
from d2py.cpu.kernels.attention import Heads, attention
from d2py.cpu.kernels.formula import formula
from d2py.cpu.kernels.pointwise import pointwise
from d2py.cpu.kernels.rows import row_axes, rowwise
from d2py.cpu.kernels.window import window
from d2py.cpu.kernels.winograd_choice import method_for
from d2py.cpu.schedule import OnKernel, Schedule, Step
from d2py.graph.attention import attention_at, turn
from d2py.graph.ir import Dataflow, array_of, dtype_of, multiply_adds, op_name, shape_of
from d2py.graph.names import layer_name
from d2py.graph.operators import Kind, row_of
from d2py.graph.pairs import BYTES
from d2py.graph.windows import covering_window, window_of
from d2py.lower.fusion import Group, fuse
from d2py.lower.integer import layer_data
from d2py.lower.moves import concat_parts, moved
from d2py.lower.placement import Placement
from d2py.lower.transposed import phases_of
from d2py.lower.views import CHANNELS_LAST, Storage, View

TAPS_FIRST = (2, 3, 1, 0)  # the order of a convolution's weights that matches channels-last
SMALL_IMAGE = 1 << 16  # elements; a float convolution reads such an image in any layout


def generate(
    main: relax.Function, isa: InstructionSet, without: Collection[str], on_kernel: OnKernel
) -> Schedule:
    """Groups the lines of `main`, and writes each group's kernel in order."""
    flow = Dataflow(main)
    roles = partial(role_of, flow=flow, isa=isa, without=without)
    groups = fuse(flow, roles, enabled="fusion" not in without)
    s = Schedule(flow, Placement(flow, groups, enabled="placement" not in without), isa, on_kernel)
    s.unrolls = "unrolling" not in without
    s.rough = {group.result for group in groups if _is_rough(group)}
    if "fusion" in without:  # a line computes the same, whether or not it shares a kernel
        fused = fuse(flow, partial(roles, without=set(without) - {"fusion"}), enabled=True)
        s.rough |= {var for group in fused if _is_rough(group) for var in group.calls}
    for param in main.params:
        s.borrow(param)
    for group in groups:
        result, family = group.result, group.role.family
        if family == "generic" or all(shape_of(result)):
            GENERATORS[family](s, group, flow.value(group.head))
        else:  # an empty tensor
            s.views[result] = View.whole(Storage(shape_of(result), dtype_of(result)))
        s.hand_out(group, result)
    for output in flow.outputs:  # those that are inputs or constants
        s.hand_out(None, output)
    return s


def _is_rough(group: Group) -> bool:
    """Whether a kernel may use fast approximations, because its result is rounded anyway.

    To 8 bits, only after an integer layer, a norm or an attention: a float layer's result may be
    asked to round exactly.
    """
    if group.role.family == "generic":
        return False
    if group.role.family == "attention" or op_name(group.calls[group.head]) == "nn.layer_norm":
        return dtype_of(group.result) in BYTES
    if dtype_of(group.result) == "bfloat16":
        return group.anchor is not None and dtype_of(group.role.reads[0]) == "bfloat16"
    return dtype_of(group.result) in BYTES and dtype_of(group.head) == "int32"


def _dense(s: Schedule, group: Group, call: relax.Call) -> None:
    image, weights = s.view(group.role.reads[0]), _weights(s, group, call)
    if weights.is_constant:
        weights = dense.joined_groups(weights, call.attrs.groups, s.isa)
    geometry = window_of(call)
    if image.is_narrow or any(geometry.padding) or image.size > SMALL_IMAGE:
        image = s.arranged(group, image, CHANNELS_LAST, geometry.padding, image.is_narrow)
    epilogue = s.epilogue(group, CHANNELS_LAST)
    with s.kernel(group, "conv", image, weights, epilogue) as k:
        dense.convolution(k, image, weights, layer_data(call, s.flow)[1], geometry, epilogue)


def _transposed_convolution(s: Schedule, group: Group, call: relax.Call) -> None:
    (image, weights), phases = map(s.view, group.role.reads), phases_of(call)
    image = s.arranged(group, image, CHANNELS_LAST, phases.padding, image.is_narrow)
    epilogue = s.epilogue(group, CHANNELS_LAST)
    with s.kernel(group, "transposed", image, weights, epilogue) as k:
        transposed.convolution(k, image, phases, layer_data(call, s.flow)[1], epilogue)


def _winograd(s: Schedule, group: Group, call: relax.Call) -> None:
    image = s.arranged(group, s.view(group.role.reads[0]), CHANNELS_LAST)
    weights = dense.joined_groups(s.view(call.args[1]), call.attrs.groups, s.isa)
    zero, method = layer_data(call, s.flow)[1], method_for(call, s.isa)
    assert method is not None
    epilogue = s.epilogue(group, CHANNELS_LAST)
    with s.kernel(group, "winograd", image, weights, epilogue) as k:
        winograd.convolution(k, image, weights, zero, window_of(call), method, epilogue)


def _seven_bit(s: Schedule, group: Group, call: relax.Call) -> None:
    (image, weights), padding = map(s.view, group.role.reads), window_of(call).padding
    image = s.arranged(group, image, CHANNELS_LAST)
    epilogue = s.epilogue(group, CHANNELS_LAST)
    with s.kernel(group, "winograd", image, weights, epilogue) as k:
        winograd_int8.convolution(k, image, weights, layer_data(call, s.flow)[1], padding, epilogue)


def _window(s: Schedule, group: Group, call: relax.Call) -> None:
    image = s.arranged(group, s.view(group.role.reads[0]), CHANNELS_LAST)
    weights = _weights(s, group, call) if op_name(call) == "nn.conv2d" else None
    epilogue = s.epilogue(group, CHANNELS_LAST)
    with s.kernel(group, "depthwise" if weights else "max_pool", image, epilogue) as k:
        zero, geometry = layer_data(call, s.flow)[1], covering_window(call)
        if weights and depthwise_int8.suits(image, weights, geometry, s.isa):
            depthwise_int8.convolution(k, image, weights, zero, geometry, epilogue)
        else:
            window(k, image, weights, zero, geometry, epilogue)


def _weights(s: Schedule, group: Group, call: relax.Call) -> View:
    view = s.view(call.args[1])
    return view if view.is_constant else s.arranged(group, view, TAPS_FIRST)


def _matmul(s: Schedule, group: Group, call: relax.Call) -> None:
    left, right = map(s.view, group.role.reads)
    order = list(range(len(shape_of(call))))
    # Vectors run along the right operand's columns. (AB)' = B'A' offers the left one's rows.
    if left.is_narrow:
        left = s.arranged(group, left, range(len(left.shape)), in_arena=True)
    elif _packing_cost(_transposed(left)) < _packing_cost(right):
        left, right = _transposed(right), _transposed(left)
        order[-2], order[-1] = order[-1], order[-2]
    if not right.is_constant:
        right = s.arranged(group, right, range(len(right.shape)))
    epilogue = s.epilogue(group, order)
    with s.kernel(group, "matmul", left, right, epilogue) as k:
        dense.matmul(k, left, right, layer_data(call, s.flow)[1], epilogue.permute(order))


def _transposed(view: View) -> View:
    *outer, rows, columns = range(len(view.shape))
    return view.permute([*outer, columns, rows])


def _packing_cost(view: View) -> tuple[bool, int]:
    """Ranks a matmul's operands as the one to read in vectors: full vectors, then no copy."""
    return view.shape[-1] < 4, 0 if view.is_constant or view.is_contiguous(-1) else view.size


def _attention(s: Schedule, group: Group, call: relax.Call) -> None:
    found, (*batch, _, _) = attention_at(call, s.flow), shape_of(call)
    assert found is not None
    queries, keys, values = map(s.view, group.role.reads[:3])
    keys, last = _transposed(keys), len(batch) + 1

    def readable(view: View, in_rows: bool) -> View:
        if in_rows or view.is_constant:
            view = s.arranged(group, view, range(len(view.shape)), in_arena=view.is_constant)
        return view.broadcast((*batch, *view.shape[-2:]))

    queries, keys = (readable(view, view.is_narrow) for view in (queries, keys))
    values, (product, *_, softmax) = readable(values, True), found.lines
    scores = formula(found.lines[softmax].args[0], found.steps, s.view, product)
    # Heads go back where the queries' came from, so that joining them takes no copy.
    epilogue = s.epilogue(group, [*(axis for axis in queries.order if axis != last), last])
    scores = scores.permute(turn(call))
    whole = replace(group, calls=group.calls | dict(reversed(found.lines.items())))
    with s.kernel(whole, "attention", queries, keys, values, scores, epilogue) as k:
        attention(k, Heads(queries, keys, values, scores, epilogue, found.is_guarded))


def _rows(s: Schedule, group: Group, call: relax.Call) -> None:
    source = formula(call.args[0], group.calls, s.view)
    order = list(source.main_input.order)
    if row_of(call).kind == Kind.REDUCTION and not call.attrs.keepdims:
        kept = [axis for axis in range(len(order)) if axis not in row_axes(call)]
        order = [kept.index(axis) for axis in order if axis in kept]
    epilogue = s.epilogue(group, order)
    with s.kernel(group, op_name(call).removeprefix("nn."), source, epilogue) as k:
        rowwise(k, call, source, epilogue)


def _expectation(s: Schedule, group: Group, call: relax.Call) -> None:
    softmax, weights = s.flow.value(call.args[0]), View.of(array_of(call.args[1]).ravel())
    source, epilogue = formula(softmax.args[0], {}, s.view), s.epilogue(group, range(4))
    with s.kernel(group, "expectation", source, epilogue) as k:
        rowwise(k, softmax, source, epilogue, weights)


def _pointwise(s: Schedule, group: Group, _: relax.Call) -> None:
    epilogue = s.epilogue(group, None)
    with s.kernel(group, "pointwise", epilogue) as k:
        pointwise(k, epilogue)


def _move(s: Schedule, group: Group, call: relax.Call) -> None:
    source = s.view(call.args[0])
    view = moved(call, source)
    if view is None:
        row_major = range(len(shape_of(call)))
        view = s.placement.home(group.result, row_major)
        if view.try_reshape(source.shape) is None:
            view = View.allocate(view.shape, view.dtype, row_major)
        s.copy(group, source, view.reshape(source.shape))
    s.views[group.result] = view


def _concat(s: Schedule, group: Group, call: relax.Call) -> None:
    axis, parts = concat_parts(call)
    largest = max((s.view(part) for part, _ in parts), key=lambda view: view.size)
    whole = s.views[group.result] = s.placement.home(group.result, largest.order)
    for part, start in parts:
        s.copy(group, s.view(part), whole.slice(axis, start, shape_of(part)[axis]))


def _generic(s: Schedule, group: Group, call: relax.Expr) -> None:
    """Any other operator gets whole row-major tensors, and TVM's own implementation."""
    var, reads = group.result, [x for x in group.role.reads if x in s.views]
    for operand in reads:
        if operand not in s.tensors:
            s.tensors[operand] = s.whole(group, s.views[operand])
    storages = [s.tensors[operand] for operand in reads]
    if isinstance(var.ty, relax.TensorType):
        storages.append(s.borrow(var))
    size, work = sum(storage.bytes for storage in storages), multiply_adds(call)
    operators = (op_name(call),) if op_name(call) else ()
    s.steps.append(Step(layer_name(call), "generic", operators, work, size, storages, var))


GENERATORS: dict[str, Callable[[Schedule, Group, relax.Call], None]] = {
    "dense": _dense,
    "transposed": _transposed_convolution,
    "winograd": _winograd,
    "seven_bit": _seven_bit,
    "window": _window,
    "matmul": _matmul,
    "attention": _attention,
    "rows": _rows,
    "expectation": _expectation,
    "pointwise": _pointwise,
    "move": _move,
    "concat": _concat,
    "generic": _generic,
}
