"""Giving the system back memory that compiling or linking touched, and running does not need."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

_SELDOM = 50_000  # new objects between two collections

# A mapping of LLVM's library that cannot be written, and the sizes listed under it.
_READ_ONLY = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-.p .*/libllvmlite\.so\n((?:[A-Z].*\n)+)", re.MULTILINE
)
_UNCHANGED = re.compile(rb"^(?:Anonymous|Swap): +0 kB$", re.MULTILINE)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Compiling makes many small objects and few cycles, so the collector mostly wastes time.

    Only the thread that raised the threshold puts it back.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _SELDOM:
        yield
        return
    gc.set_threshold(_SELDOM, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def release_heap() -> None:
    """Frees the weights that cycles and the allocator would hold on to."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)


def release_llvm() -> None:
    """Linking one model makes some 60 MB of LLVM's own code resident. On Linux, unmap those pages;
    they come back from the file when it is next used."""
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
        advise = ctypes.CDLL(None).madvise
    except (OSError, AttributeError):
        return
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for start, end, sizes in _READ_ONLY.findall(mappings):
        # What the loader relocated is read-only too, but differs from the file and must stay.
        if len(_UNCHANGED.findall(sizes)) == 2:
            advise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)
