"""`lw.load`: from a saved executable to a model, with none of the compiler's dependencies."""

from __future__ import annotations

import logging
import os

from loopwright.errors import InternalError, ResourceError, UnsupportedError
from loopwright.runtime.forking import postponing_fork
from loopwright.runtime.library import why_unrunnable
from loopwright.runtime.residency import release_llvm
from loopwright.target.cuda import CudaTarget
from loopwright.vm import executable
from loopwright.vm.executable import Executable
from loopwright.vm.model import Model

log = logging.getLogger(__name__)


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
    model = _best_that_loads(variants, threads, memory_limit)
    model.require_runnable()
    release_llvm()
    return model


@postponing_fork
def _best_that_loads(variants: list[Executable], threads: int | None, limit: int | None) -> Model:
    """Only loading PTX shows whether the driver takes it. If not, the next best target runs."""
    try:
        return Model(variants, threads, limit)
    except (UnsupportedError, ResourceError, InternalError) as error:
        targets = [v.program.target for v in variants if not why_unrunnable(v.program.target)]
        gpus = [target for target in targets if isinstance(target, CudaTarget)]
        if not gpus or len(targets) == 1:
            raise
        refused = max(gpus, key=lambda target: target.capability)
        log.warning("the code for %s does not load, so another target runs: %s", refused, error)
    model = _best_that_loads([v for v in variants if v.program.target != refused], threads, limit)
    model._variants = variants  # it is saved with all of them
    return model
