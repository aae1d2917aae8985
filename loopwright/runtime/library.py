"""Loading object code into this process, through LLVM's ORC."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from loopwright.errors import InternalError, UnsupportedError
from loopwright.lowering.llvm import backend
from loopwright.target import Target, host_features
from loopwright.target.cuda import CudaTarget
from loopwright.target.description import architecture_of
from loopwright.target.host import host_triple

_serials = itertools.count()  # ORC never lets a library's name be used again
_LIBRARIES_PER_LINKER = 16


class Library:
    """Objects linked with each other and with libc. They unload when this is collected."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        serial = next(_serials)
        linker = _linker(serial // _LIBRARIES_PER_LINKER)
        try:
            self._tracker = builder.link(linker, f"loopwright{serial}")
        except RuntimeError as error:
            raise InternalError(f"generated code does not link: {error}") from None

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])

    def keep_forever(self) -> Library:
        """For code that a thread or a destructor may still run while the interpreter shuts down."""
        self._tracker.detach()
        return self


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps about 8 KB of every library that it ever loaded, so each serves only a few.

    Their trackers own it too, and it is freed with the last of them.
    """
    backend.initialize()
    return llvm.create_lljit_compiler(suppress_errors=True)


def why_unrunnable(target: Target) -> str | None:
    """What keeps this machine from running code built for the target, if anything does."""
    if isinstance(target, CudaTarget):
        from loopwright.runtime.cuda import device

        return device.why_unrunnable(target)
    if _platform(target.triple) != _platform(host_triple()):
        return f"{target} code is for {target.triple}, but this machine is {host_triple()}"
    if missing := [feature for feature in target.features if feature not in host_features()]:
        return f"{target} code needs CPU features that this machine lacks: {', '.join(missing)}"
    return None


def require_runnable(target: Target) -> None:
    if reason := why_unrunnable(target):
        raise UnsupportedError(f"{reason}. Build for this machine by leaving out target=.")


def _platform(triple: str) -> tuple[str, str]:
    """The architecture and the OS. Vendors and versions do not change how code is called."""
    system = "darwin" if "apple" in triple else "linux" if "linux" in triple else triple
    return architecture_of(triple), system
