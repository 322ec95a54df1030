"""The one table of instruction sets. No kernel knows more of a CPU than its row here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import tvm
from tvm.target.codegen import (
    llvm_cpu_has_features,
    llvm_get_cpu_archlist,
    llvm_get_cpu_features,
    llvm_get_system_triple,
)

from d2py.cpu.dot import Dot, Pairs, instruction, neon_pairs, plain_pairs, widening, x86_pairs
from d2py.errors import InputError
from d2py.runtime.host import CPU, host_cpu


@dataclass(frozen=True)
class InstructionSet:
    """What the kernel generators may assume."""

    name: str
    architecture: str  # empty for any
    features: tuple[str, ...]  # as LLVM spells them
    lanes: int  # 32-bit values in a vector register
    registers: int
    dot: Dot
    dot_registers: int = 1  # how many registers each operand of `dot` fills
    dot_pixels: str = "uint8"  # its weights are always int8
    pairs: Pairs | None = None  # where 16-bit products are faster than those of floats
    bf16: bool = False  # whether it has the instructions of `d2py.cpu.bf16`
    triple: str = ""

    @property
    def target(self) -> tvm.target.Target:
        """A target with these features and no others, so that `cpu` is all that its code needs."""
        return tvm.target.Target(
            {
                "kind": "llvm",
                "mtriple": self.triple,
                "mcpu": "x86-64" if self.architecture == "x86_64" else "generic",
                "mattr": [f"+{feature}" for feature in self.features],
                "opt-level": 1,  # the kernels come vectorized and unrolled; more only takes longer
            }
        )

    @property
    def cpu(self) -> CPU:
        """The least CPU that runs this instruction set."""
        spelling = {"fma": "fma3", "neon": "asimd", "dotprod": "asimddp"}
        features = frozenset(spelling.get(f, f) for f in self.features)
        return CPU(self.architecture, features, _system(self.triple))


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI512 = instruction("llvm.x86.avx512.vpdpbusd.512")
_VNNI256 = instruction("llvm.x86.avx512.vpdpbusd.256")
_MADD512 = x86_pairs("llvm.x86.avx512.pmaddw.d.512")
_MADD256 = x86_pairs("llvm.x86.avx2.pmadd.wd")
_SDOT = instruction("llvm.aarch64.neon.sdot")
_BF16 = (*_AVX512, "avx512vnni", "avx512bf16")

#: Best first.
INSTRUCTION_SETS = {
    row.name: row
    for row in (
        InstructionSet("avx512-bf16", "x86_64", _BF16, 16, 32, _VNNI512, pairs=_MADD512, bf16=True),
        InstructionSet(
            "avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, _VNNI512, pairs=_MADD512
        ),
        InstructionSet("avx512", "x86_64", _AVX512, 16, 32, widening(_MADD512), 2, pairs=_MADD512),
        InstructionSet("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, _VNNI256, pairs=_MADD256),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 16, widening(_MADD256), 2, pairs=_MADD256),
        InstructionSet("neon-dot", "aarch64", ("neon", "dotprod"), 4, 32, _SDOT, dot_pixels="int8"),
        InstructionSet("neon", "aarch64", ("neon",), 4, 32, widening(neon_pairs), dot_registers=2),
        InstructionSet("generic", "", (), 4, 16, widening(plain_pairs), dot_registers=2),
    )
}
# What a word in a triple says of the operating system. Android's triples name Linux too.
_SYSTEMS = {
    "android": "android",
    "linux": "linux",
    "darwin": "darwin",
    "macos": "darwin",
    "wasm": "wasm",
    "windows": "windows",
    "freebsd": "freebsd",
}
Target: TypeAlias = str | InstructionSet | dict[str, Any] | tvm.target.Target | None


def instruction_set(target: Target = None, bf16: bool = False) -> InstructionSet:
    """The row for a name from the table, the best row for an LLVM target, or for this CPU.

    Arm's names stand for boards, and so for Linux, even on Apple silicon. A row of the table
    itself is built for this machine's system, if it has the row's architecture. A row with bf16
    instructions is the best only for code that uses them, which `bf16` says.

    Taught in :doc:`/doc/kernels/network`.
    """
    if isinstance(target, InstructionSet) and target.triple:
        return target
    host = host_cpu()
    triple = str(llvm_get_system_triple())
    useful = [row for row in INSTRUCTION_SETS.values() if bf16 or not row.bf16]
    name = target.name if isinstance(target, InstructionSet) else target
    if isinstance(name, str) and name in INSTRUCTION_SETS:
        rows = [INSTRUCTION_SETS[name]]
        board = isinstance(target, str) and rows[0].architecture == "aarch64"
        other_architecture = rows[0].architecture not in ("", host.architecture)
        if other_architecture or (board and _system(triple) != "linux"):
            triple = f"{rows[0].architecture}-linux-gnu"
    elif target is None:
        rows = [row for row in useful if not host.lacks(row.cpu)]
    else:
        if isinstance(target, dict) and target.get("kind") == "llvm":
            target = {"mtriple": triple, **target}
        llvm = _llvm_target(target)
        triple = str(llvm.attrs.get("mtriple", triple))
        rows = [
            row
            for row in useful
            if row.architecture == _architecture(triple)
            and llvm_cpu_has_features(list(row.features), llvm)
        ]
    row = rows[0] if rows else INSTRUCTION_SETS["generic"]
    return replace(row, architecture=_architecture(triple), triple=triple)


def instruction_sets(targets: Sequence[Target], bf16: bool = False) -> list[InstructionSet]:
    """The rows for the targets of one model, each once, from the plainest to the best."""
    rows = {instruction_set(target, bf16) for target in targets}
    systems = sorted({f"{row.architecture} {row.cpu.system}" for row in rows})
    if len(systems) != 1:
        raise InputError(
            f"One model holds code for one architecture and system, and the targets name "
            f"{systems}. Build a model for each."
        )
    by_name = {row.name: row for row in sorted(rows, key=lambda row: row.triple)}
    return [by_name[name] for name in reversed(INSTRUCTION_SETS) if name in by_name]


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def _system(triple: str) -> str:
    known = (system for word, system in _SYSTEMS.items() if word in triple)
    return next(known, triple.partition("-")[2])


def _llvm_target(target: Target) -> tvm.target.Target:
    advice = f"Pass one of {list(INSTRUCTION_SETS)}, or an LLVM target such as {{'kind': 'llvm'}}."
    try:
        llvm = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The target {target!r} is unknown. {advice}") from error
    if llvm.kind.name != "llvm":
        raise InputError(f"The target {target!r} is not a CPU. {advice}")
    wanted = target.get("mcpu") if isinstance(target, dict) else None
    if wanted and not _is_known(wanted, llvm):
        raise InputError(f"LLVM knows no CPU {wanted!r} for this target's `mtriple`. {advice}")
    return llvm


def _is_known(cpu: str, llvm: tvm.target.Target) -> bool:
    """LLVM's list leaves out aliases, such as apple-m1. Unlike a mistake, they bring features."""
    if cpu in llvm_get_cpu_archlist(llvm):
        return True
    plain = {"kind": "llvm", "mtriple": llvm.attrs["mtriple"]}
    named, generic = (tvm.target.Target({**plain, "mcpu": name}) for name in (cpu, "generic"))
    return set(llvm_get_cpu_features(named)) != set(llvm_get_cpu_features(generic))
