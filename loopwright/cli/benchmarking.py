"""`loopwright bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopwright.cli import options
from loopwright.cli.output import emit_json, emit_table, remark, times
from loopwright.errors import InputError
from loopwright.tools.units import duration, sizes

if TYPE_CHECKING:
    from loopwright.tools.bench import Outcome


def bench(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file or an executable.")],
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIBRARY,...", help="onnxruntime, openvino, or both. Needs an ONNX file."
        ),
    ] = None,
    dim: options.DimSizes = None,
    inputs: options.SampleFiles = None,
    records: options.RecordsAt = None,
    threads: options.Threads = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", min=0, max=3600, help="For each engine at each size.")
    ] = 2.0,
    tolerance: options.Tolerance = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a model, alone or in turns with other libraries.

    Each engine gets the same inputs and threads, in a process that is stopped between its turns.
    """
    from loopwright.tools.bench import OURS, Match, check_peers
    from loopwright.tools.samples import blaming, samples_for

    check_peers(peers := [name.lower() for name in options.listed(against)])
    dims, feeds = options.dims_from(dim), list(map(options.read_arrays, inputs or ()))
    if peers and options.is_executable(model):
        raise InputError(f"{peers[0]} cannot open {model}; give the ONNX file instead")
    compiled = options.model_from(
        model, options.records_from(records), threads, dims=dims, tolerance=tolerance
    )
    samples = [sample for given in feeds for sample in samples_for(compiled.inputs, dims, given)]
    samples = samples or samples_for(compiled.inputs, dims, None)
    tuned = sum(kernel.source == "tuned" for kernel in compiled.kernels)
    remark(f"{tuned} of {len(compiled.kernels)} kernels are tuned; threads: {compiled.threads}")
    if compiled.plan:
        remark(f"Plan: {compiled.plan.summary()}")
    results = []
    with Match(model, {OURS: compiled}, peers, compiled.threads) as match:
        for sample in samples:
            with blaming(sample):
                results.append(
                    (sample.sizes, match.compare(sample.feeds, rounds=9, seconds=seconds / 9))
                )
    if as_json:
        cases = [{"dims": at, **outcome.to_json()} for at, outcome in results]
        facts = {"target": compiled.target.name, "threads": compiled.threads}
        emit_json(facts | {"kernels": len(compiled.kernels), "tuned": tuned, "cases": cases})
        return
    headers = ["sizes", *(f">{name}" for name in match.engines)]
    headers += [">speedup", ">quartiles", ">error"] * bool(peers)
    emit_table(headers, [[sizes(at) or "fixed", *_cells(outcome)] for at, outcome in results])


def _cells(outcome: Outcome) -> list[str]:
    from loopwright.tools.bench import OURS

    cells = [duration(outcome.timings.seconds(name)) for name in outcome.timings.rounds]
    if outcome.peers:
        low, high = outcome.timings.spread(OURS, outcome.faster_peer)
        cells += [times(outcome.speedup()), f"{low:.2f}-{high:.2f}", f"{outcome.errors[OURS]:.1e}"]
    return cells
