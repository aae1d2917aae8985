"""Shows what the compiler makes at each level, as LOOPWRIGHT_DUMP asks.

`graph,llvm` prints those two levels to stderr, and `all:FOLDER` writes every level to files.
"""

import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

from loopwright.errors import InputError

Level = Literal["graph", "dag", "schedule", "loops", "llvm", "bytecode"]

_numbers = itertools.count(1)


def _setting() -> tuple[set[str], str]:
    """The levels that are asked for, and the folder, which is empty for stderr."""
    names, _, folder = os.environ.get("LOOPWRIGHT_DUMP", "").partition(":")
    levels = set(names.replace(",", " ").split())
    if unknown := levels - {"all", *get_args(Level)}:
        raise InputError(
            f"LOOPWRIGHT_DUMP names no level {min(unknown)!r}; write `all` or some of "
            f"{','.join(get_args(Level))}, and then :FOLDER to get files"
        )
    return set(get_args(Level)) if "all" in levels else levels, folder


def enabled() -> bool:
    """Whether any level is asked for. Caches are then bypassed, since a hit makes nothing."""
    return bool(_setting()[0])


def write(level: Level, title: str, text: Callable[[], object]) -> None:
    """Dumps `text()` if `level` is asked for. `title` names the pass or the kernel."""
    levels, folder = _setting()
    if level not in levels:
        return
    content = str(text()).rstrip("\n") + "\n"
    if not folder:
        sys.stderr.write(f"=== {level}: {title} ===\n{content}")
        sys.stderr.flush()
        return
    # The process id keeps the files of child processes, and of earlier runs, apart.
    stem = re.sub(r"\W+", "_", title, flags=re.ASCII)[:100]
    path = Path(folder, f"{os.getpid()}-{next(_numbers):04}-{level}-{stem}.txt")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise InputError(f"LOOPWRIGHT_DUMP: cannot write {path}: {error.strerror}") from None
