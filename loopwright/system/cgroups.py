"""The CPU quotas that Linux's control groups, of version 2 or 1, put on this process."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")

_QUOTA_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def cpu_quotas(root: Path = ROOT, process: Path = Path("/proc/self")) -> Iterator[float]:
    """In cores: the quota of the process's own group and of each parent. All of them apply."""
    groups = _own_groups(process)
    for version, top, folder in _mounts(root, process):
        group = groups.get(version, top)
        is_visible = group.is_relative_to(top) and ".." not in group.parts
        below = group.relative_to(top) if is_visible else PurePosixPath()
        for level in (below, *below.parents):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max" for no quota
                texts = [(folder / level / name).read_text() for name in _QUOTA_FILES[version]]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0 and period > 0:
                    yield quota / period


def _own_groups(process: Path) -> dict[int, PurePosixPath]:
    """By version, from lines such as `0::/system.slice/a.service` and `3:cpu,cpuacct:/jobs`."""
    groups = {}
    for line in _lines(process / "cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups[1 if controllers else 2] = PurePosixPath(path)
    return groups


def _mounts(root: Path, process: Path) -> list[tuple[int, PurePosixPath, Path]]:
    """For each mount: its version, the group at its top, and its folder.

    A container may be shown only its own part of the tree. The usual folders count even if they
    are not listed, as where /proc is hidden.
    """
    mounts = {root: (2, PurePosixPath("/")), root / "cpu": (1, PurePosixPath("/"))}
    for line in _lines(process / "mountinfo"):
        if found := re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)", line):
            top, folder = PurePosixPath(_unescape(found[1])), Path(_unescape(found[2]))
            if folder.is_relative_to(ROOT):
                folder = root / folder.relative_to(ROOT)
            if found[3] or "cpu" in found[4].split(","):
                mounts[folder] = 2 if found[3] else 1, top
    return [(version, top, folder) for folder, (version, top) in mounts.items()]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
