"""`loopwright records ...`: looking at a store of records, and looking after it."""

from __future__ import annotations

import dataclasses
import itertools
import json
import sys
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from loopwright.cli import options
from loopwright.cli.output import (
    Exit,
    count_of,
    emit_json,
    emit_result,
    emit_table,
    emit_text,
    remark,
    setting,
)
from loopwright.errors import InputError
from loopwright.tools.units import duration, gigaflops, sizes

if TYPE_CHECKING:
    from loopwright.records import Record, Store

app = typer.Typer(help="List, export, import and remove tuning records.", no_args_is_help=True)

OnlyKey = Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only this workload.")]
OnlyTarget = Annotated[
    str | None, typer.Option("--target", metavar="NAME", help="Only this target.")
]
OnlyThreads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Only this number of threads.")
]
OnlyOrigin = Annotated[
    str | None,
    typer.Option(
        "--origin", metavar="NAME", help="Only this origin; `records origins` lists them."
    ),
]


def _open(records: str | None, *, create: bool = False) -> AbstractContextManager[Store]:
    from loopwright.records import open_records

    if records == "none":
        raise InputError("this command needs records; --records none names none")
    return open_records(records, create=create)


@app.command("list")
def list_(
    key: Annotated[
        str | None, typer.Argument(metavar="KEY", help="Show this workload's whole history.")
    ] = None,
    target: OnlyTarget = None,
    threads: OnlyThreads = None,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """The best record for each workload, target, thread count and size."""
    with _open(records) as store:
        if key is None:
            found = store.bests(target=target, threads=threads)
        else:
            found = list(store.find(options.full_key(store, key), target=target, threads=threads))
    if as_json:
        emit_json([record.summary() for record in found])
    elif not found:
        remark(f"There are no such records in {store.location}")
    else:
        headers = ("key", "computes", "target", ">threads", "sizes", ">time", ">GFLOP/s", "status")
        emit_table(headers, [_row(record) for record in found])


def _row(record: Record) -> tuple[object, ...]:
    from loopwright.compute_dag.evaluate import size_of

    seconds = record.latency_seconds
    speed = gigaflops(size_of(record.dag.flops, record.dims), seconds)
    key = record.workload_key[:8] if sys.stdout.isatty() else record.workload_key
    what = key, repr(record.dag.outputs[0])
    where = record.target, record.threads, sizes(record.dims)
    return *what, *where, duration(seconds), speed, record.status


@app.command()
def best(
    key: Annotated[str, typer.Argument(metavar="KEY", help="A workload key, or its start.")],
    target: options.TargetName = None,
    threads: OnlyThreads = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="Default: the largest sizes recorded. Repeatable."),
    ] = None,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """One workload's best schedule. The status is 1 if it has none."""
    from loopwright.target import resolve_target

    name = resolve_target(target).name
    with _open(records) as store:
        key = options.full_key(store, key)
        record = store.best(key, name, threads, _sizes_from(store, key, dim))
        if record is None:
            others = {setting(r.target, r.threads, r.dims) for r in store.bests([key])}
            hint = f"; it has records for {'; '.join(sorted(others))}" if others else ""
            remark(f"{key} has no such record for {name} in {store.location}{hint}")
            if as_json:
                emit_json(None)
            raise typer.Exit(Exit.FAILED)
    loops = str(record.replay())
    if as_json:
        emit_json(record.summary() | {"schedule": json.loads(record.schedule_json), "loops": loops})
        return
    where = setting(record.target, record.threads, record.dims)
    when = f"{datetime.fromtimestamp(record.created):%Y-%m-%d %H:%M}"
    emit_text(f"{duration(record.latency_seconds)} on {where}")
    emit_text(
        f"{record.status} on {record.machine}, {when}, by version {record.version}\n\n{loops}"
    )


def _sizes_from(store: Store, key: str, dim: list[str] | None) -> tuple[int, ...] | None:
    from loopwright.records import sizes_of
    from loopwright.scheduler.sizes import expand_dims

    if (dims := options.dims_from(dim)) is None or (dag := store.workload(key)) is None:
        return None
    wanted = expand_dims(dims, [d.name for d in dag.dims])
    if len(wanted) > 1:
        raise InputError("`records best` takes one size for each dimension")
    return sizes_of(dag, {name: wanted[0][name] for name in dims})


@app.command()
def origins(records: options.RecordsAt = None, as_json: options.AsJson = False) -> None:
    """How many records came from tuning, each job and each import."""
    with _open(records) as store:
        counts = store.origins()
    if as_json:
        emit_json(counts)
    else:
        emit_table(("origin", ">records"), list(counts.items()))


@app.command()
def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write; - is stdout.")],
    only_best: Annotated[bool, typer.Option("--best", help="Leave out the history.")] = False,
    key: OnlyKey = None,
    target: OnlyTarget = None,
    origin: OnlyOrigin = None,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """Write records and plans as JSON Lines."""
    from loopwright.plan import current
    from loopwright.system.files import replacing

    if only_best and origin is not None:
        raise InputError("--best and --origin cannot be combined")
    piped, count = str(file) == "-", 0
    with _open(records) as store:
        if file.is_file() and Path(store.location).is_file() and file.samefile(store.location):
            raise InputError(f"{file} is the database itself; name another file for the export")
        key = key and options.full_key(store, key)
        if only_best:
            found = iter(store.bests(None if key is None else [key], target=target))
        else:
            found = store.find(key, target=target, origin=origin)
        plans = [] if key else store.plans(target=target, origin=origin)
        plans = current(plans) if only_best else plans
        with nullcontext(sys.stdout.buffer) if piped else replacing(file) as to:
            lines = (record.to_line() for record in found), (plan.to_line() for plan in plans)
            for line in itertools.chain(*lines):
                to.write(line.encode() + b"\n")
                count += 1
    if not piped:
        emit_result({"exported": count}, f"Wrote {count_of(count, 'record')} to {file}", as_json)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="JSON Lines; - is stdin.")],
    origin: Annotated[
        str | None, typer.Option(metavar="NAME", help="A name by which to delete them later.")
    ] = None,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """Add exported records: all, or none if a line is bad."""
    with _reading(file) as lines, _open(records, create=True) as store:
        done = store.import_lines(lines, origin)
    added = f"Added {count_of(done.added, 'record')} with the origin {done.origin}"
    emit_result(
        dataclasses.asdict(done), f"{added}; {done.duplicates:,} were known already", as_json
    )


def _reading(file: Path) -> AbstractContextManager[BinaryIO]:
    try:
        return nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


@app.command()
def delete(
    origin: OnlyOrigin = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those measured on this machine.")
    ] = None,
    key: OnlyKey = None,
    target: OnlyTarget = None,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """Remove the records that match every filter. At least one filter is needed."""
    with _open(records) as store:
        key = key and options.full_key(store, key)
        count = store.delete(origin=origin, machine=machine, key=key, target=target)
    emit_result({"deleted": count}, f"Deleted {count_of(count, 'record')}", as_json)


@app.command()
def prune(
    keep: Annotated[
        int, typer.Option(metavar="N", help="For each workload, target, thread count and size.")
    ] = 1,
    records: options.RecordsAt = None,
    as_json: options.AsJson = False,
) -> None:
    """Remove the history, and keep every best."""
    with _open(records) as store:
        count = store.prune(keep)
    emit_result(
        {"deleted": count}, f"Deleted {count_of(count, 'record')}; every best is kept", as_json
    )
