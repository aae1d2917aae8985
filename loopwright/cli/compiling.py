"""`loopwright compile` and `loopwright run`."""

from __future__ import annotations

import time
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import loopwright as lw
from loopwright.cli import options
from loopwright.cli.output import count_of, emit_json, emit_table, emit_text
from loopwright.errors import InputError, UnsupportedError
from loopwright.tools.units import duration

if TYPE_CHECKING:
    import numpy as np

    from loopwright.vm.model import Model


class Emit(StrEnum):
    lwx = "lwx"
    c = "c"


class Require(StrEnum):
    tuned = "tuned"


def compile(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: the model's name, here."),
    ] = None,
    records: options.RecordsAt = None,
    dim: options.DimSizes = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Default: this machine. Repeat it for several in one file."
        ),
    ] = None,
    threads: options.Threads = None,
    require: Annotated[
        Require | None, typer.Option(help="Fail, and list the kernels, unless all are tuned.")
    ] = None,
    emit: Annotated[
        Emit, typer.Option(help="An executable, or an object file, weights and a header for C.")
    ] = Emit.lwx,
    winograd: options.Winograd = True,
    carry: options.Carry = None,
    tolerance: options.Tolerance = None,
    as_json: options.AsJson = False,
) -> None:
    """Compile a model with the best recorded schedules."""
    start = time.perf_counter()
    output = output or Path(model.stem + ".lwx" * (emit is Emit.lwx))
    options.refuse_overwriting(output, model)
    targets = options.listed(target)
    compiled = lw.compile(
        model,
        records=options.records_from(records),
        dims=options.dims_from(dim),
        target=targets if len(targets) > 1 else next(iter(targets), None),
        threads=threads,
        require="tuned" if require else None,
        winograd=winograd,
        tolerance=tolerance,
        carry=options.carry_from(carry),
    )
    if emit is Emit.c:
        from loopwright.vm.executable.c_export import export_c

        files = export_c(compiled, output)
    else:
        compiled.save(output)
        files = [output]
    _report_compiled(compiled, files, time.perf_counter() - start, as_json)


def _report_compiled(model: Model, files: list[Path], seconds: float, as_json: bool) -> None:
    kernels = [
        {"name": k.name, "workload_key": k.workload_key, "source": k.source} for k in model.kernels
    ]
    if as_json:
        plan = {"plan": model.plan.to_json()} if model.plan else {}
        emit_json({"files": list(map(str, files)), "seconds": seconds, "kernels": kernels} | plan)
        return
    sources = ", ".join(f"{n} {name}" for name, n in Counter(k["source"] for k in kernels).items())
    print(f"{count_of(len(kernels), 'kernel')}{sources and f' ({sources})'} in {duration(seconds)}")
    if model.plan:
        emit_text(f"Plan: {model.plan.summary()}")
    for file in files:
        emit_text(f"Wrote {file} ({file.stat().st_size:,} bytes)")


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An executable or an ONNX file.")],
    inputs: Annotated[Path, typer.Argument(metavar="INPUTS.npz", help="The inputs, by name.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs, by name."),
    ] = None,
    records: options.RecordsAt = None,
    threads: options.Threads = None,
    memory_limit: Annotated[
        int | None, typer.Option(metavar="BYTES", help="The most that the run may allocate.")
    ] = None,
    carry: options.Carry = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.npz", help="Go on from the carried state here, if any, and save it there."
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model once on the arrays in a file."""
    if output is not None:
        options.refuse_overwriting(output, model, inputs)
    if state is not None:
        options.refuse_overwriting(state, model, inputs)
        if output is not None and output.resolve() == state.resolve():
            raise InputError(f"the outputs and the state cannot both be saved in {state}")
    feeds = options.read_arrays(inputs)
    where = options.records_from(records)
    loaded = options.model_from(
        model, where, threads, memory_limit=memory_limit, carry=options.carry_from(carry)
    )
    stream = state and loaded.stream(options.read_arrays(state) if state.exists() else None)
    start = time.perf_counter()
    values = (stream or loaded).run(feeds)
    seconds = time.perf_counter() - start
    arrays = _named_arrays(loaded, values)
    if output is not None:
        _write_arrays(output, arrays)
    if state and stream:
        _write_arrays(state, stream.state)
    found = [(name, str(array.dtype), list(array.shape)) for name, array in arrays.items()]
    if as_json:
        described = [dict(zip(("name", "dtype", "shape"), row, strict=True)) for row in found]
        emit_json({"file": output and str(output), "seconds": seconds, "outputs": described})
        return
    emit_table(("output", "dtype", "shape"), found)
    saved = f"wrote {output}" if output else "-o FILE.npz saves the outputs"
    emit_text(f"Ran in {duration(seconds)}; {saved}")


def _named_arrays(model: Model, values: list[Any]) -> dict[str, np.ndarray]:
    if others := [port for port in model.outputs if port.dtype is None]:
        raise UnsupportedError(f"an .npz file cannot hold the output {others[0]}; use lw.load")
    return {
        port.name: value.astype(str) if port.dtype == "string" else value
        for port, value in zip(model.outputs, values, strict=True)
    }


def _write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """`numpy.savez`, which cannot take an array named "file" or "allow_pickle"."""
    import zipfile

    import numpy as np

    from loopwright.system.files import replacing

    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
