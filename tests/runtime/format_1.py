"""A file of format 1, put together from frozen text. Never change it to follow d2py or TVM: it
stands for the files that users have saved. Its model is `x -> (x * WEIGHTS, sort(x))`.

Only the step from LLVM's language to machine code is left to the installed tools.
"""

import hashlib
import json
import struct

WEIGHTS = [1.5, -2.0, 0.25, 8.0]
BUILTINS = [
    "vm.builtin.check_tensor_info",
    "vm.builtin.match_shape",
    "vm.builtin.alloc_storage",
    "vm.builtin.alloc_tensor",
    "vm.builtin.null_value",
    "vm.builtin.make_tuple",
]
# Pointers in the library, which TVM fills in with its functions.
HOOKS = [
    "__TVMBackendParallelLaunch",
    "__TVMBackendAllocWorkspace",
    "__TVMBackendFreeWorkspace",
    "__TVMFFIEnvModLookupFromImports",
    "__TVMFFIFunctionCall",
    "__TVMFFIHandleInitOnce",
]
# An argument takes 16 bytes, with its value in the last 8. A tensor's data pointer is 24 bytes in.
KERNELS = r"""
@__tvm_ffi__library_ctx = global ptr null
@sort_name = private constant [22 x i8] c"tvm.contrib.sort.sort\00"
@sort_handle = private global ptr null

define private ptr @data(ptr %arguments, i64 %index) {
  %slot = getelementptr [2 x ptr], ptr %arguments, i64 %index, i64 1
  %tensor = load ptr, ptr %slot
  %field = getelementptr i8, ptr %tensor, i64 24
  %data = load ptr, ptr %field
  ret ptr %data
}
define private i32 @task(i32 %index, ptr %team, ptr %arguments) {
  %x = call ptr @data(ptr %arguments, i64 0)
  %w = call ptr @data(ptr %arguments, i64 1)
  %y = call ptr @data(ptr %arguments, i64 2)
  %xs = load <4 x float>, ptr %x, align 4
  %ws = load <4 x float>, ptr %w, align 4
  %ys = fmul <4 x float> %xs, %ws
  store <4 x float> %ys, ptr %y, align 4
  ret i32 0
}
define i32 @__tvm_ffi_scale(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %allocate = load ptr, ptr @__TVMBackendAllocWorkspace
  %space = call ptr %allocate(i32 1, i32 0, i64 64, i32 2, i32 32)
  %free = load ptr, ptr @__TVMBackendFreeWorkspace
  %freed = call i32 %free(i32 1, i32 0, ptr %space)
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %launched = call i32 %launch(ptr @task, ptr %arguments, i32 0)
  %status = or i32 %freed, %launched
  ret i32 %status
}
define private i32 @find_sort(ptr %handle) {
  %find = load ptr, ptr @__TVMFFIEnvModLookupFromImports
  %library = load ptr, ptr @__tvm_ffi__library_ctx
  %status = call i32 %find(ptr %library, ptr @sort_name, ptr %handle)
  ret i32 %status
}
define i32 @__tvm_ffi_sort(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %once = load ptr, ptr @__TVMFFIHandleInitOnce
  %found = call i32 %once(ptr @sort_handle, ptr @find_sort)
  %sort = load ptr, ptr @sort_handle
  %call = load ptr, ptr @__TVMFFIFunctionCall
  %status = call i32 %call(ptr %sort, ptr %arguments, i32 %count, ptr %result)
  ret i32 %status
}
"""


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def counted(items):
    """Bytes or words, after their number."""
    return words(len(items)) + (items if isinstance(items, bytes) else words(*items))


def bytecode():
    float32, uint8 = struct.pack("<BBH", 2, 32, 1), struct.pack("<BBH", 1, 8, 1)
    tensor = words(0xDD5E40F096B4A13F, 0) + struct.pack("<3i", 1, 0, 1) + float32 + words(4)
    constants = {  # each one's type index, and its bytes
        "float32": (5, float32),
        "uint8": (5, uint8),
        "global": (65, counted(b"global")),
        "context": (65, counted(b"x")),
        "bytes": (69, counted([16])),
        "shape": (69, counted([4])),
        "weights": (70, tensor + counted(struct.pack("<4f", *WEIGHTS))),
    }
    c = {name: 2 << 56 | index for index, name in enumerate(constants)}
    i, void, vm = [1 << 56 | value for value in range(5)], 1 << 54, 1 << 54 | 1
    check, match, storage, allocate, null, make_tuple, scale, sort = range(1, 9)
    calls = [  # the result's register, the function, the arguments; plain numbers are registers
        (void, check, 0, i[1], c["float32"], c["context"]),
        (void, match, 0, void, i[1], i[0], i[4], c["context"]),
        (1, storage, vm, c["bytes"], i[0], c["uint8"], c["global"]),
        (2, allocate, 1, i[0], c["shape"], c["float32"]),
        (1, storage, vm, c["bytes"], i[0], c["uint8"], c["global"]),
        (3, allocate, 1, i[0], c["shape"], c["float32"]),
        (1, null),
        (void, scale, 0, c["weights"], 2),
        (void, sort, 0, 3, i[0], i[1]),
        (4, make_tuple, 2, 3),
    ]
    code = [[1, result, function, len(rest), *rest] for result, function, *rest in calls] + [[2, 4]]
    main = struct.pack("<i", 1) + counted(b"main") + words(0, len(code), 1, 5, 1) + counted(b"x")
    others = [
        bytes(4) + counted(name.encode()) + bytes(40) for name in [*BUILTINS, "scale", "sort"]
    ]
    return b"".join(
        [
            words(0xD225DE2F4214151E) + counted(b"0.14"),
            words(1 + len(others)) + main + b"".join(others),
            words(0, len(constants)),  # no memory scopes
            *(struct.pack("<i", kind) + value for kind, value in constants.values()),
            counted([sum(map(len, code[:index])) for index in range(len(code))]),
            counted([word for instruction in code for word in instruction]),
        ]
    )


def library_source(triple):
    tree = counted([0, 1, 1]) + counted([1])  # the executable imports the library
    data = counted(tree + counted(b"relax.VMExecutable") + counted(bytecode()) + counted(b"_lib"))
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    lines = [f'target triple = "{triple}"', *(f"@{hook} = global ptr null" for hook in HOOKS)]
    lines.append(f'@__tvm_ffi__library_bin = constant [{len(data)} x i8] c"{escaped}"')
    return "\n".join([*lines, KERNELS])


def sealed(library, architecture, /, version=1, **changes):
    description = {
        "inputs": [{"name": "x", "shape": [4], "dtype": "float32"}],
        "outputs": [
            {"name": "scaled", "shape": [4], "dtype": "float32"},
            {"name": "sorted", "shape": [4], "dtype": "float32"},
        ],
        "architecture": architecture,
        "features": [],
        "tvm": "0.27.0.post1",
        "threads": 1,
        "kernels": [["/Mul", "scale"]],
    }
    text = json.dumps(description | changes).encode()
    covered = library + text + struct.pack("<QI", len(text), version)
    return covered + hashlib.sha256(covered).digest() + b"d2pymodl"
