"""From a schedule to an IRModule: the kernels, and a `main` that allocates and calls them."""

import tvm
from tvm import relax

from d2py.cpu.schedule import Schedule
from d2py.cpu.weights import Weights, find_weights
from d2py.graph.ir import const, operands
from d2py.graph.rewrite import Block, Rewriter
from d2py.lower.arena import plan_arena
from d2py.lower.views import Storage


def assemble(
    mod: tvm.IRModule, schedule: Schedule, weights: Weights
) -> tuple[tvm.IRModule, list[tuple[str, str]]]:
    """The module, and the layer and the kernel's name for each call of a generated kernel.

    The kernels' constants are added to `weights`.
    """
    builder, params = relax.BlockBuilder(mod), list(mod["main"].params)
    renaming = Rewriter(mod)  # of the variables that generic steps read
    offsets, arena_bytes = plan_arena([step.storages for step in schedule.steps])
    tensors = {schedule.tensors[param]: param for param in params}
    kernels: dict[str, relax.GlobalVar] = {}
    calls = []

    def allocate(storage: Storage, name: str) -> relax.Var:
        shape = relax.ShapeExpr(storage.shape)
        return builder.emit(relax.op.builtin.alloc_tensor(shape, storage.dtype, 0), name)

    def tensor(storage: Storage) -> relax.Expr:
        if storage.data is not None:
            return const(storage.data)
        if storage not in tensors:
            tensors[storage] = allocate(storage, "tensor")
        return tensors[storage]

    def argument(storage: Storage) -> relax.Expr:
        if storage.data is not None:
            return relax.prim_value(weights.add(storage.data))
        if storage.in_arena:
            return relax.prim_value(offsets[storage])
        if storage.dtype == "bfloat16":  # kernels take its bits: see `d2py.cpu.bf16`
            return builder.emit(relax.op.memory.view(tensor(storage), dtype="uint16"), "bits")
        return tensor(storage)

    builder.begin_scope(params)
    with Block(builder, dataflow=False) as block:
        # Each call takes its own arena from TVM's pool, so callers in different threads never meet.
        arena = allocate(Storage((arena_bytes,), "uint8"), "arena")
        blocks = [arena, builder.emit(find_weights(), "weights")]
        for step in schedule.steps:
            if isinstance(step.code, relax.Var):
                line = schedule.flow.value(step.code)
                for var in operands(line):
                    if var in schedule.tensors:
                        renaming.replace(var, tensor(schedule.tensors[var]))
                result = builder.emit(renaming.new(line))
                renaming.replace(step.code, result)
                if step.code in schedule.tensors:
                    tensors[schedule.tensors[step.code]] = result
                continue
            name = str(step.code.attrs["global_symbol"])
            if name not in kernels:
                kernels[name] = builder.add_func(step.code, name)
            builder.emit(relax.Call(kernels[name], [*blocks, *map(argument, step.storages)]), "_")
            calls.append((step.layer, name))
        results = [tensor(storage) for _, storage in sorted(schedule.outputs.items())]
        outputs = builder.emit(relax.Tuple(results))
    body = block.returning(outputs)
    builder.end_scope()
    main = relax.Function(params, body, is_pure=False, attrs=mod["main"].attrs)
    builder.update_func(mod.get_global_var("main"), main.with_attr("global_symbol", "main"))
    return builder.get(), calls
