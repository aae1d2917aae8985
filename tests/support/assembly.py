"""The register tiles in a schedule's assembly, for any target, with nothing run."""

import re

from loopwright.lowering.kernel import lower
from loopwright.lowering.llvm import codegen
from loopwright.lowering.native import llvm_text

_LABEL_OR_BRANCH = re.compile(r"^\.LBB\w+:|\s\.LBB\w+$", re.MULTILINE)
_MULTIPLY_ADD = re.compile(r"(?:#|//)APP")  # the empty assembly that follows each one of a tile
_VECTOR_ON_STACK = re.compile(r"[xyz]mm\d.*\(%rsp\)|\(%rsp\).*[xyz]mm\d|\s[qds]\d+,.*\[sp")


def assembly_of(schedule, target) -> str:
    return codegen.assembly(llvm_text(lower(schedule, target).main, target), target)


def tile_bodies(assembly: str) -> list[str]:
    """The basic blocks with a tile's multiply-adds. One that is no loop by itself may also start
    and store the sums, so it is taken from its first multiply-add to its last."""
    bodies = []
    for label, block in re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.LBB\w+:|\Z)", assembly):
        for part in _LABEL_OR_BRANCH.split(block):
            if marks := [mark.start() for mark in _MULTIPLY_ADD.finditer(part)]:
                loops = block.startswith(part) and block[len(part) :].split()[:1] == [label]
                bodies.append(part if loops else part[marks[0] : marks[-1]])
    return bodies


def spills(body: str) -> list[str]:
    """The instructions that load or store a vector register on the stack."""
    return [line for line in body.splitlines() if _VECTOR_ON_STACK.search(line)]
