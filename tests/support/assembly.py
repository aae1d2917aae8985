"""The innermost loops of a schedule's assembly, for any target, with nothing run."""

import re
from typing import NamedTuple

from loopwright.lowering.kernel import lower
from loopwright.lowering.llvm import codegen
from loopwright.lowering.native import llvm_text

_MULTIPLY = re.compile(r"\s(vfn?madd\w+|vpdp\w+|vpmadd\w+|vpmull\w|f?ml[as]|[su]dot|[su]mlal2?)\s")
_VECTOR_ON_STACK = re.compile(r"[xyz]mm\d.*\(%rsp\)|\(%rsp\).*[xyz]mm\d|\s[qds]\d+,.*\[sp")
_VECTOR_STORE = re.compile(r"\sv\w+\s.*[xyz]mm\d+, -?\d*\(|\sst(r|ur|p|1)\s+[{qds]")
_BRANCH = re.compile(r"\s(?:j\w+|b\.\w+|[ct]bn?z)\s.*?(\.LBB\w+)$")


class Loop(NamedTuple):
    multiplies: int
    spills: int  # loads and stores of vector registers on the stack
    stores: int  # of vector registers, to anywhere else
    text: str

    @property
    def accumulates(self) -> bool:
        """Whether it is a register tile's loop, which multiplies and writes no result."""
        return self.multiplies > 0 and not self.stores


def assembly_of(schedule, target) -> str:
    return codegen.assembly(llvm_text(lower(schedule, target).main, target), target)


def innermost_loops(assembly: str) -> list[Loop]:
    """The blocks that end in a branch to their own start."""
    loops, label, body = [], None, []
    for line in assembly.splitlines():
        if line.startswith(".LBB"):
            label, body = line.partition(":")[0], []
        body.append(line)
        if (branch := _BRANCH.search(line)) and branch[1] == label:
            others = [x for x in body if not _VECTOR_ON_STACK.search(x)]
            multiplies = sum(bool(_MULTIPLY.search(x)) for x in body)
            stores = sum(bool(_VECTOR_STORE.search(x)) for x in others)
            loops.append(Loop(multiplies, len(body) - len(others), stores, "\n".join(body)))
    return loops
