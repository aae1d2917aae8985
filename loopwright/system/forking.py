"""Locks that survive a fork.

A child has only the thread that forked. A lock that another thread held would stay held for ever,
and what it guards would stay half changed. So a fork first waits until it holds all these locks.
"""

from __future__ import annotations

# Python runs the latest hook first. The hook of `logging` takes a lock that a thread which the fork
# waits for may need, so it must be registered before the one below.
import logging  # noqa: F401
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_locks: set[weakref.ref[Lock]] = set()
_foreign: list[Any] = []
_gate = threading.RLock()  # a thread holds it while it forks
_taken: list[Any] = []
_fork_waits = False


class Lock:
    """A reentrant lock for `with`. The child of a fork finds it free, and what it guards whole.

    `__enter__` and `__exit__` are properties that give the methods of a built-in lock. Python code
    in their place could be cut short by Ctrl-C, with the lock held.
    """

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    @property
    def __enter__(self) -> Callable[[], object]:
        # Python's locks are unfair: without the gate, calls in a tight loop would starve the fork.
        # A thread that holds a lock already goes on, since the fork is waiting for it.
        if _fork_waits and not any(lock._lock._is_owned() for lock in _living()):
            with _gate:
                pass
        return self._lock.__enter__  # type: ignore[no-any-return]

    @property
    def __exit__(self) -> Callable[[Any, Any, Any], None]:
        return self._lock.__exit__  # type: ignore[no-any-return]


def wait_for(*locks: Any) -> None:
    """Has every fork wait for these built-in locks too."""
    _foreign.extend(locks)


def postponing_fork(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A fork waits for the calls under way, which still run side by side.

    For work that takes locks which nobody can list: those of imports, or of a database's driver.
    """

    @wraps(function)
    def postponing(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        lock = Lock()  # named, since only a lock that something refers to is waited for
        with lock:
            return function(*arguments, **keywords)

    return postponing


def _living() -> list[Lock]:
    return [lock for reference in _locks.copy() if (lock := reference()) is not None]


def _take_all() -> None:
    """Waits with no lock in hand, so the order in which threads nest them does not matter."""
    global _fork_waits
    _gate.acquire()
    _fork_waits = True
    while (busy := _first_busy()) is not None:
        _release_taken()
        with busy:
            pass


def _first_busy() -> Any:
    """Takes locks until one is held by another thread. None if it got them all."""
    for lock in [*(lock._lock for lock in _living()), *_foreign]:
        if not lock.acquire(blocking=False):
            return lock
        _taken.append(lock)
    return None


def _release_taken() -> None:
    while _taken:
        _taken.pop().release()


def _resume_parent() -> None:
    global _fork_waits
    _release_taken()
    _fork_waits = False
    _gate.release()


def _resume_child() -> None:
    """New locks, since Ctrl-C may have ended the wait for one."""
    global _fork_waits, _gate
    _release_taken()
    _fork_waits, _gate = False, threading.RLock()
    for lock in _living():
        lock._lock = threading.RLock()
    if sys.version_info < (3, 12):
        _renew_cached_properties()


def _renew_cached_properties() -> None:
    """Python 3.11 holds a lock, one for all instances, while it computes a cached property."""
    for name, module in list(sys.modules.items()):
        if module and name.startswith("loopwright."):
            for kind in (value for value in vars(module).values() if isinstance(value, type)):
                for member in vars(kind).values():
                    if isinstance(member, cached_property):
                        vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_take_all, after_in_parent=_resume_parent, after_in_child=_resume_child)
