"""The process's GPU: its lock, its pool of memory, and the kernels' shared status."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwright.cuda.lowering import abi
from loopwright.cuda.runtime.driver import FORKED, Driver
from loopwright.errors import ResourceError, UnsupportedError
from loopwright.system import forking
from loopwright.target.cuda import CudaTarget

_SMALLEST = 512  # bytes; even an empty tensor has an address of its own
_LARGEST = 1 << 62
_STEPS = 4  # size classes between two powers of two, so at most a fifth of a block is wasted

_serials = itertools.count()


class Block:
    """Device memory, which goes back to its owner when this is collected."""

    def __init__(
        self, address: int, nbytes: int, pool: Device | None = None, owner: object = None
    ) -> None:
        self.address, self.nbytes, self._pool, self._owner = address, nbytes, pool, owner
        self.serial = next(_serials)
        self.lent = False  # to another library, whose streams we know nothing of

    def __del__(self) -> None:
        # A collection can happen in any thread and in mid-capture, so this only queues the block.
        if self._pool is not None:
            notes = self._pool.returned_by_others if self.lent else self._pool.returned
            notes.append((self.address, self.nbytes))


class Pointer(NamedTuple):
    block: Block
    offset: int = 0

    @property
    def address(self) -> int:
        return self.block.address + self.offset


class Handle:
    """A module or a graph. Once this is collected, the next `Device.locked` releases it."""

    def __init__(self, device: Device, value: Any, release: Callable[[Any], None]) -> None:
        self.value, self._device, self._release = value, device, release

    def __del__(self) -> None:
        self._device.garbage.append((self._release, self.value))


class Device:
    """All work is on one stream, so a block may be reused while its last kernel is yet to run."""

    def __init__(self) -> None:
        self.driver, self._process = Driver(), os.getpid()
        self.returned: deque[tuple[int, int]] = deque()
        self.returned_by_others: deque[tuple[int, int]] = deque()
        self.garbage: deque[tuple[Callable[[Any], None], Any]] = deque()
        self.status_pending = False  # whether a kernel may have set it since it was last read
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # heaps of addresses, by size
        self._lock, self._inside = forking.Lock(), False
        self.driver.open()
        with self.driver.current():
            self.status = self.driver.allocate(8 * abi.STATUS_WORDS)
            self._clear_status()

    def require_unforked(self) -> None:
        """A child inherits handles that mean nothing."""
        if os.getpid() != self._process:
            raise UnsupportedError(FORKED)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """All other methods are called inside this block. The stream is idle when it ends."""
        self.require_unforked()
        with self._lock:
            if self._inside:
                yield
                return
            self._inside = True
            try:
                with self.driver.current():
                    self._tidy()
                    try:
                        yield
                    finally:
                        # A failed bounds check is the cause of any later error, so it is raised.
                        self.finish()
            finally:
                self._inside = False

    def finish(self) -> None:
        """Waits for the stream. Raises ShapeError if a kernel has met an index out of range."""
        if not self.status_pending:
            self.driver.wait()
            return
        words = np.zeros(abi.STATUS_WORDS, np.int64)
        self.driver.download(words, self.status)
        error = abi.status_error(words.tolist())
        if error:
            self._clear_status()
        self.status_pending = False
        if error:
            raise error

    def _clear_status(self) -> None:
        self.driver.fill(self.status, 0, 8 * abi.STATUS_WORDS)
        self.driver.wait()

    def _tidy(self) -> None:
        while self.garbage:
            release, value = self.garbage.popleft()
            release(value)
        if count := len(self.returned_by_others):
            self.driver.wait_for_all_streams()  # their kernels may still be reading these
            self.returned.extend([self.returned_by_others.popleft() for _ in range(count)])

    def allocate(self, nbytes: int) -> Block:
        """The lowest free address of its size: equal calls reuse addresses, as graphs need."""
        if nbytes > _LARGEST:
            raise ResourceError(f"cannot allocate {nbytes} bytes on the GPU")
        step = max((1 << nbytes.bit_length()) // (2 * _STEPS), _SMALLEST)
        size = max(-(-nbytes // step), 1) * step
        self._take_back()
        if self._free[size]:
            return Block(heapq.heappop(self._free[size]), size, self)
        with contextlib.suppress(ResourceError):
            return Block(self.driver.allocate(size), size, self)
        self.trim()
        try:
            return Block(self.driver.allocate(size), size, self)
        except ResourceError:
            raise ResourceError(f"the GPU has no room for {nbytes} more bytes") from None

    def trim(self) -> None:
        """Gives the driver back all that is not in use."""
        self.driver.wait()
        self._take_back()
        for addresses in self._free.values():
            while addresses:
                self.driver.free(addresses.pop())

    def _take_back(self) -> None:
        while self.returned:
            address, size = self.returned.popleft()
            heapq.heappush(self._free[size], address)

    def upload(self, array: np.ndarray) -> Block:
        """A copy of a contiguous array."""
        block = self.allocate(array.nbytes)
        self.driver.upload(block.address, array)
        self.driver.wait()
        return block

    def graph(self, work: Callable[[], None]) -> Handle | None:
        graph = self.driver.capture(work)
        return None if graph is None else Handle(self, graph, self.driver.destroy)


_opening = forking.Lock()
_open = cache(Device)


def the_device() -> Device:
    """Raises UnsupportedError, with the reason, on a machine that has no GPU to use."""
    with _opening:
        device = _open()
    device.require_unforked()
    return device


def why_unrunnable(target: CudaTarget) -> str | None:
    """If the GPU fits the target, this opens it: another process may have it to itself."""
    if reason := why_unfit(target):
        return reason
    try:
        the_device()
    except (UnsupportedError, ResourceError) as error:
        return f"{target} code needs an NVIDIA GPU, but {error}"
    return None


def why_unfit(target: CudaTarget) -> str | None:
    """What the driver can tell without a context."""
    try:
        capability = Driver().capability
    except (UnsupportedError, ResourceError) as error:
        return f"{target} code needs an NVIDIA GPU, but {error}"
    if capability < target.capability:
        return f"{target} code needs a later GPU than this machine's, which is sm_{capability}"
    return None
