"""`lw.load`: from a saved executable to a model, with none of the compiler's dependencies."""

from __future__ import annotations

import os

from loopwright.system.forking import postponing_fork
from loopwright.system.memory import release_llvm
from loopwright.vm.executable import file as executable
from loopwright.vm.model import Model


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Model:
    """Open a `.lwx` file, or the bytes of one, and take the best of its targets that runs here.

    A call that would hold more than `memory_limit` bytes, not counting weights and inputs, raises
    ResourceError instead. The file contains machine code: load only what you would run.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        variants = executable.decode(source)
    else:
        variants = executable.read(source)
    model = postponing_fork(Model)(variants, threads, memory_limit)
    model.require_runnable()
    release_llvm()
    return model
