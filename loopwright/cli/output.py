"""What commands print: results on stdout, remarks on stderr, and no decoration when piped."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from loopwright.tools.units import sizes

if TYPE_CHECKING:
    from rich.table import Table

Rows = Sequence[Sequence[object]]

_NARROWEST = 6  # below this, the other columns of a table give way too


class Exit(IntEnum):
    OK = 0
    FAILED = 1  # the command ran, and the answer is no
    BAD_INPUT = 2
    UNSUPPORTED = 3
    NO_RESOURCE = 4
    BUG = 70
    INTERRUPTED = 130


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def emit_json(data: Any) -> None:
    # JSON has no infinity or NaN, so they become null.
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2))


def emit_result(data: Any, text: str, as_json: bool) -> None:
    if as_json:
        emit_json(data)
    else:
        emit_text(text)


def printable(value: object) -> str:
    """Names come from models and records, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def emit_text(text: object, indent: int = 0) -> None:
    for line in str(text).split("\n"):
        print(" " * indent * bool(line) + printable(line))


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def setting(target: object, threads: int, dims: Mapping[str, int]) -> str:
    """Where and at what sizes something was timed."""
    return ", ".join(filter(None, [str(target), count_of(threads, "thread"), sizes(dims)]))


def rich_table(headers: Sequence[str], rows: Rows, width: int, *, wrap: bool = True) -> Table:
    """In too narrow a terminal the gaps shrink, and then the widest text is wrapped or cut."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    (titles, *body), widths = _cells(headers, rows)
    roomy = sum(widths) + 2 * (len(widths) - 1) <= width
    gap = 0, int(roomy), 0, 0
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=gap, pad_edge=False)
    widest = max(range(len(widths)), key=lambda i: (not headers[i].startswith(">"), widths[i]))
    others_fit = sum(widths) - widths[widest] + len(widths) + _NARROWEST <= width
    for place, (header, title) in enumerate(zip(headers, titles, strict=True)):
        table.add_column(
            Text(title),
            justify="right" if header.startswith(">") else "left",
            no_wrap=others_fit and place != widest,
            overflow="fold" if wrap else "ellipsis",
        )
    for row in body:
        table.add_row(*(Text(cell, no_wrap=not wrap) for cell in row))
    return table


def emit_table(headers: Sequence[str], rows: Rows) -> None:
    """A header that starts with ">" is aligned to the right."""
    if sys.stdout.isatty():
        from rich.console import Console

        console = Console()
        console.print(rich_table(headers, rows, console.width))
        return
    lines, widths = _cells(headers, rows)
    formats = [f"{'>' if h[:1] == '>' else '<'}{w}" for h, w in zip(headers, widths, strict=True)]
    for line in lines:
        print("  ".join(map(format, line, formats)).rstrip())


def _cells(headers: Sequence[str], rows: Rows) -> tuple[list[list[str]], list[int]]:
    """The text of every line, the headers' first, and the width of each column."""
    lines = [[h.removeprefix(">") for h in headers], *([*map(printable, row)] for row in rows)]
    return lines, [max(map(len, column)) for column in zip(*lines, strict=True)]


def times(ratio: float | None) -> str:
    return "-" if ratio is None or not math.isfinite(ratio) else f"{ratio:.2f}x"
