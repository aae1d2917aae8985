"""Loading object code into this process, through LLVM's ORC."""

from __future__ import annotations

import ctypes
import itertools
import mmap
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from loopwright.errors import InternalError, ResourceError, UnsupportedError
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.text import ModuleText
from loopwright.target import Target, host_features
from loopwright.target.description import architecture_of
from loopwright.target.host import host_triple

_serials = itertools.count()  # ORC never lets a library's name be used again
_LIBRARIES_PER_LINKER = 16
_SPARE_BYTES = 16 << 20  # several times what LLVM takes to link a model, or to compile glue
_SPARE_MAPPINGS = 16

_protect = ctypes.CDLL(None, use_errno=True).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Library:
    """Objects linked with each other and with libc. They unload when this is collected."""

    def __init__(self, objects: Sequence[bytes], symbols: Iterable[str]) -> None:
        _require_room(objects)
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

    @staticmethod
    def of_glue(module: ModuleText, symbols: Iterable[str]) -> Library:
        """Compiles a small module of the runtime's own, unoptimised, and keeps it for ever."""
        _require_room([])
        code = codegen.object_code(module.render(), module.target, optimize=False)
        return Library([code], symbols).keep_forever()

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])

    def keep_forever(self) -> Library:
        """For code that a thread or a destructor may still run while the interpreter shuts down."""
        self._tracker.detach()
        return self


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps about 8 KB of every library that it ever loaded, so each serves only a few,
    and is freed with the last of them.

    JITLink gives each object one block of memory, and reaches other objects through stubs. LLVM's
    older linker maps each section by itself, and aborts when two land more than 2 GiB apart.
    """
    codegen.initialize()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _require_room(objects: Sequence[bytes]) -> None:
    """LLVM aborts the process if it cannot allocate memory or protect it, so both are tried first.

    An object takes up to three of the mappings that a process may have, and each page that is
    protected here takes two.
    """
    pages = 2 * len(objects) + _SPARE_MAPPINGS
    nbytes = _SPARE_BYTES + 8 * sum(map(len, objects)) + 2 * pages * mmap.PAGESIZE
    try:
        with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            for page in range(pages):
                address = start + 2 * page * mmap.PAGESIZE
                if _protect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
                    raise OSError(ctypes.get_errno(), "mprotect failed")
    except PermissionError:
        raise UnsupportedError(
            "this process may not make memory executable, so it cannot load generated code; "
            "a policy such as systemd's MemoryDenyWriteExecute= or SELinux's execmem forbids it"
        ) from None
    except OSError:
        raise ResourceError(
            "there is no room to load code: the process has reached its limit on memory, or on "
            "the number of mappings (vm.max_map_count)"
        ) from None


def why_unrunnable(target: Target) -> str | None:
    """What keeps this machine from running code built for a CPU target, if anything does."""
    if _platform(target.triple) != _platform(host_triple()):
        return f"{target} code is for {target.triple}, but this machine is {host_triple()}"
    if missing := [feature for feature in target.features if feature not in host_features()]:
        return f"{target} code needs CPU features that this machine lacks: {', '.join(missing)}"
    return None


def _platform(triple: str) -> tuple[str, str]:
    """The architecture and the OS. Vendors and versions do not change how code is called."""
    system = "darwin" if "apple" in triple else "linux" if "linux" in triple else triple
    return architecture_of(triple), system
