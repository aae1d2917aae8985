"""Tuning's progress: a live table on a terminal, and an occasional line anywhere else."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Self

from loopwright.cli.output import Rows, count_of, remark, rich_table, times
from loopwright.tools.units import duration, gigaflops, sizes

if TYPE_CHECKING:
    from rich.console import RenderableType

    from loopwright.scheduler.task import KernelResult, TuneResult

HEADERS = ("kernel", "key", "sizes", ">calls", ">trials", ">before", ">after", ">gain", ">GFLOP/s")
_LINE_SECONDS = 5


def gain(before: float | None, after: float | None) -> str:
    return times(before / after if before and after else None)


def kernel_rows(result: TuneResult) -> Rows:
    """The kernels that take the most time come first."""

    def row(k: KernelResult) -> tuple[object, ...]:
        change = duration(k.first_seconds), duration(k.best_seconds)
        speed = gain(k.first_seconds, k.best_seconds), gigaflops(k.flops, k.best_seconds)
        return k.name, k.workload_key[:8], sizes(k.dims), k.weight, k.trials, *change, *speed

    return [row(k) for k in sorted(result.kernels, key=lambda k: -k.weight * (k.best_seconds or 0))]


def headline(result: TuneResult) -> str:
    known = [duration(seconds) for seconds in result.estimated_seconds if seconds]
    best = f"; a run takes {', '.join(known)}" if known else ""
    return f"{result.seconds:.0f} s, {count_of(result.trials, 'trial')}{best}"


class Progress:
    """Give it to `tune` as `progress=`, inside its own `with` block. It writes to stderr."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.latest: TuneResult | None = None
        self._quiet, self._next_line = quiet, 0.0
        self._live = None
        if not quiet and sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            # Drawn only between measurements: a refreshing thread would disturb them.
            self._live = Live(
                "Finding the kernels...",
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
            )

    def __call__(self, result: TuneResult) -> None:
        self.latest = result
        if self._quiet or result.seconds < self._next_line:
            return
        if self._live is None:
            remark(headline(result))
            self._next_line = result.seconds + _LINE_SECONDS
        else:
            self._live.update(_picture(result, *self._live.console.size), refresh=True)
            self._next_line = result.seconds + 0.5

    def __enter__(self) -> Self:
        if self._live is not None:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()


def _picture(result: TuneResult, width: int, height: int) -> RenderableType:
    from rich.console import Group
    from rich.text import Text

    rows = kernel_rows(result)
    shown = rows[: max(height - 6, 1)]
    table = rich_table(HEADERS, shown, width, wrap=False)
    more = [Text(f"and {len(rows) - len(shown)} more", style="dim")] * (len(rows) > len(shown))
    return Group(Text(headline(result), style="bold"), table, *more)
