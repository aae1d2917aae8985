"""`loopwright target`, `serve` and `worker`: what this machine is, and putting it to work."""

import dataclasses
import json
from typing import Annotated

import typer

from loopwright.cli import options
from loopwright.cli.output import emit_json, emit_result, emit_table


def target(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Default: this machine.")
    ] = None,
    list_all: Annotated[bool, typer.Option("--list", help="Name every known target.")] = False,
    peak: Annotated[
        bool, typer.Option("--peak", help="Also measure this machine's arithmetic and memory.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Describe this machine, or another target."""
    from loopwright.target import default_threads, resolve_target
    from loopwright.target.names import TARGET_NAMES

    if list_all:
        emit_result(TARGET_NAMES, "\n".join(TARGET_NAMES), as_json)
        return
    found = resolve_target(name)
    facts = {"name": found.name, **dataclasses.asdict(found)}
    facts |= {"vector_bytes": found.vector_bytes, "vector_registers": found.vector_registers}
    if name is None:
        facts["threads"] = default_threads()
    if peak:
        if name is not None:
            raise typer.BadParameter("only this machine can be measured", param_hint="--peak")
        from loopwright.tools.roofline import measure_roofline

        roofline = measure_roofline(default_threads())
        facts["peak_gflops"] = round(roofline.flops_per_second / 1e9, 1)
        facts["memory_gb_per_second"] = round(roofline.memory_bytes_per_second / 1e9, 1)
    if as_json:
        emit_json(facts)
    else:
        shown = facts | {"features": " ".join(found.features)}
        emit_table(("target", shown.pop("name")), list(shown.items()))


def serve(
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs LOOPWRIGHT_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8642,
    records: options.RecordsAt = None,
    workers: Annotated[int, typer.Option(min=0, help="0 runs only the API.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print its address as JSON.")] = False,
) -> None:
    """Run the tuning service: its REST API, dashboard and workers."""
    from loopwright import service

    def announce(url: str) -> None:
        print(json.dumps({"url": url}), flush=True)

    service.serve(_database(records), host, port, workers, announce if as_json else None)


def worker(
    records: options.RecordsAt = None,
    threads: options.Threads = None,
    target: options.TargetName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print an error as JSON.")] = False,
) -> None:
    """Take tuning jobs from a service's database."""
    from loopwright import service

    service.work(records=_database(records), threads=threads, target=target)


def _database(records: str | None) -> str | None:
    if records == "none":
        raise typer.BadParameter("the service needs a database", param_hint="--records")
    return records
