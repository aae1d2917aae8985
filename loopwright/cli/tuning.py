"""`loopwright tune`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import loopwright as lw
from loopwright.cli import options
from loopwright.cli.output import Exit, emit_json, emit_table, emit_text, remark
from loopwright.cli.progress import HEADERS, Progress, gain, kernel_rows
from loopwright.tools.units import duration, sizes

if TYPE_CHECKING:
    from loopwright.scheduler.task import TuneResult


def tune(
    what: options.What,
    parameters: options.Parameters = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="S", help="Default: 10 for an operator, 60 for a model.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Stop after measuring this many candidates.")
    ] = None,
    dim: options.DimSizes = None,
    inputs: options.SampleFiles = None,
    records: options.RecordsAt = None,
    target: options.TargetName = None,
    threads: options.Threads = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the search's random choices.")] = 0,
    winograd: options.Winograd = True,
    carry: options.Carry = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    tolerance: options.Tolerance = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for fast schedules, and record them.

    Tuning goes on from what is recorded already, and Ctrl-C loses nothing that was measured.
    """
    where = options.records_from(records)
    subject = options.subject_from(what, parameters, where)
    progress = Progress(quiet=quiet)
    try:
        with progress:
            result = lw.tune(
                subject,
                seconds=seconds,
                trials=trials,
                dims=options.dims_from(dim),
                inputs=list(map(options.read_arrays, inputs)) if inputs else None,
                records=where,
                target=target,
                threads=threads,
                seed=seed,
                winograd=winograd,
                carry=options.carry_from(carry),
                tolerance=tolerance,
                progress=progress,
            )
    except KeyboardInterrupt:
        if progress.latest is not None:
            _report(dataclasses.replace(progress.latest, stopped="cancelled"), as_json)
        remark("Interrupted. Everything that was measured is in the records.")
        raise typer.Exit(Exit.INTERRUPTED) from None
    _report(result, as_json)
    if result.kernels and not any(kernel.best_seconds for kernel in result.kernels):
        remark("No kernel has a record yet; try a larger budget.")
        raise typer.Exit(Exit.FAILED)


def _report(result: TuneResult, as_json: bool) -> None:
    if as_json:
        kernels, plan = list(map(_fields, result.kernels)), result.plan and result.plan.to_json()
        emit_json(_fields(result) | {"kernels": kernels, "plan": plan})
        return
    emit_table(HEADERS, kernel_rows(result))
    print()
    for name, error in {k.name: k.error for k in result.kernels if k.error}.items():
        emit_text(f"{name} has no schedule of its own: {error}")
    for failure in result.failures:
        emit_text(f"A trial failed: {failure}")
    for note in result.notes:
        emit_text(f"Note: {note}")
    if result.plan:
        emit_text(f"Plan: {result.plan.summary()}")
    for name, size in result.defaulted_dims.items():
        emit_text(f"Tuned for {name}={size}, the default; --dim {name}=... sets it.")
    print(str(result).partition("\n")[0])
    firsts = dict(enumerate(result.first_estimated_seconds))
    for place, (dims, after) in enumerate(zip(result.dims, result.estimated_seconds, strict=False)):
        if after is None:
            continue
        before = firsts.get(place)
        change = f"{duration(before)} before, {duration(after)} after ({gain(before, after)})"
        emit_text(f"One run{f' at {sizes(dims)}' * bool(dims)}: {change}")


def _fields(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if field.name != "schedule"]
    return {name: getattr(value, name) for name in names}
