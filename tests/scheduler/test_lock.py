"""The timing lock, among other users and processes."""

import errno
import fcntl
import os

import pytest

import loopwright as lw
from loopwright.system.timing_lock import machine_lock


@pytest.fixture(autouse=True)
def lock(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_LOCK", str(tmp_path / "lock"))
    return tmp_path / "lock"


def test_other_users_can_read_it_whatever_the_umask(lock):
    before = os.umask(0o077)
    try:
        with machine_lock():
            assert [file.stat().st_mode & 0o777 for file in lock.parent.iterdir()] == [0o644] * 2
    finally:
        os.umask(before)


def test_a_copy_of_its_descriptor_does_not_keep_it(monkeypatch):
    flock, copies = fcntl.flock, []

    def copying(descriptor, operation):  # as a fork does
        copies.append(os.dup(descriptor))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", copying)
    for _ in range(2):
        with machine_lock(lambda: pytest.fail("it is still held")):
            assert copies
    for copy in copies:
        os.close(copy)


def test_a_file_system_without_locks_is_named(monkeypatch):
    def refuse(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(lw.ResourceError, match=r"No locks available.*LOOPWRIGHT_LOCK"),
        machine_lock(),
    ):
        pass
