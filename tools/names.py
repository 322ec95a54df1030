"""Which global names a cell reads and sets, to tell how a page's cells depend on each other."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from IPython.core.inputtransformer2 import TransformerManager


@dataclass
class Names:
    """`reads` may have been set by other cells. `sets` leaves out what the cell only imports."""

    reads: set[str] = field(default_factory=set)
    sets: set[str] = field(default_factory=set)


def names(source: str) -> Names:
    """The names of one cell. A cell with a syntax error has none: running it reports the error."""
    try:
        code = compile(TransformerManager().transform_cell(source), "cell", "exec")
    except SyntaxError:
        return Names()
    found, previous = Names(), ""
    for step in _instructions(code):
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in found.sets:
            found.reads.add(step.argval)
        elif step.opname == "STORE_NAME" and not previous.startswith("IMPORT"):
            found.sets.add(step.argval)
        if step.opname != "EXTENDED_ARG":
            previous = step.opname
    # A function reads its globals when it is called, which may be from another cell.
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_name.startswith("<"):
            found.reads |= {s.argval for s in _instructions(inner) if s.opname == "LOAD_GLOBAL"}
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode in the order of running, with what each function reads where it is defined."""
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from (s for s in _instructions(step.argval) if s.opname == "LOAD_GLOBAL")
