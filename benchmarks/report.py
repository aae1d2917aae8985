"""What the benchmark scripts share: their common flags, and results as Markdown or JSON."""

import argparse
import json
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from loopwright.errors import suggest
from loopwright.target import default_threads, host_target
from loopwright.tools.bench import PEERS, Outcome, installed_peers


def parser_for(description: str, saves: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if saves:
        parser.add_argument("--json", type=Path, help="also save the results in this file")
    return parser


def add_timing_flags(parser: argparse.ArgumentParser, seconds: float, turn: float) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=seconds, help="of tuning for each; 0 only times")
    add("--records", help="where tuning resumes from and writes to (default: a temporary file)")
    add("--threads", type=int, default=min(2, default_threads()))
    add("--peers", nargs="+", choices=PEERS, default=installed_peers())
    add("--rounds", type=int, default=9, help="how often each engine gets a turn")
    add("--turn", type=float, default=turn, help="seconds in a turn")


def choose(parser: argparse.ArgumentParser, prefixes: list[str], names: list[str]) -> list[str]:
    """The names that are given, or begin with what is given; all of them if none is."""
    chosen = []
    for prefix in prefixes:
        found = [prefix] if prefix in names else [n for n in names if n.startswith(prefix)]
        if not found:
            parser.error(f"nothing is named {prefix!r}; {suggest(prefix, names)}")
        chosen += found
    return list(dict.fromkeys(chosen)) or names


@contextmanager
def workspace(args: argparse.Namespace) -> Iterator[Path]:
    """A temporary folder, which also holds the records unless --records names others."""
    with tempfile.TemporaryDirectory(prefix="loopwright-benchmark-") as folder:
        args.records = args.records or str(Path(folder, "records.db"))
        yield Path(folder)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def ratio(outcome: Outcome, name: str) -> str:
    """The speedup over the faster library, with its quartiles."""
    low, high = outcome.timings.spread(name, outcome.faster_peer)
    return f"{outcome.speedup(name):.2f}x ({low:.2f}-{high:.2f})"


def verdict(holds: bool) -> str:
    return "met" if holds else "MISSED"


def describe_machine() -> dict[str, str]:
    packages = ["loopwright", "llvmlite", *installed_peers()]
    return {
        "target": host_target().name,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in packages},
    }


class Report:
    """Prints rows as they come, and saves after each, so an interrupted run keeps its results."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._file = args.json
        self._data = {"machine": describe_machine(), "settings": vars(args), "tables": {}}
        threads = f"; {args.threads} threads" if "threads" in args else ""
        print(", ".join(f"{k} {v}" for k, v in self._data["machine"].items()) + threads)

    def table(self, title: str) -> None:
        self._rows = self._data["tables"][title] = []
        print(f"\n### {title}\n", flush=True)

    def row(self, cells: dict[str, object], **data: object) -> None:
        """`cells` are printed under their keys; `data` is saved with them."""
        if not self._rows:
            print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")
        print(f"| {' | '.join(map(str, cells.values()))} |", flush=True)
        self._rows.append(cells | data)
        if self._file:
            self._file.write_text(json.dumps(self._data, indent=1, default=str))
