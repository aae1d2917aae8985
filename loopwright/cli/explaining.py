"""`loopwright explain`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopwright.cli import options
from loopwright.cli.output import emit_json, emit_table, emit_text, remark, setting
from loopwright.errors import InputError, suggest
from loopwright.tools.units import duration

if TYPE_CHECKING:
    from loopwright.tools.explain import Explanation, KernelReport

_USUAL = ["dag", "access", "rules", "schedule"]


def explain(
    what: options.What,
    parameters: options.Parameters = None,
    kernel: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Look into this kernel of a model: its name or key."),
    ] = None,
    show: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LEVEL,...",
            help="Any of dag, access, rules, schedule, loops, llvm and asm, or all. "
            "Default for one kernel: the first four.",
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write all of it as one page, with plots.")
    ] = None,
    dim: options.DimSizes = None,
    inputs: options.SampleFiles = None,
    records: options.RecordsAt = None,
    target: options.TargetName = None,
    threads: options.Threads = None,
    carry: options.Carry = None,
    tolerance: options.Tolerance = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where the time goes, and each kernel's code."""
    from loopwright.system.files import replacing
    from loopwright.tools.explain import explain_dag, explain_model, findings, render_page

    where, dims, levels = options.records_from(records), options.dims_from(dim), _levels(show)
    subject = options.subject_from(what, parameters, where)
    if isinstance(subject, Path):
        if html is not None:
            options.refuse_overwriting(html, subject)
        if inputs and inputs[1:]:
            remark(f"explain looks at one run, which is that on {inputs[0]}")
        feeds = options.read_arrays(inputs[0]) if inputs else None
        model = options.model_from(
            subject,
            where,
            threads,
            dims=dims,
            target=target,
            carry=options.carry_from(carry),
            tolerance=tolerance,
        )
        found = explain_model(model, subject.name, dims=dims, inputs=feeds)
    elif tolerance:
        raise InputError("--tolerance is for models; a computation runs as it is written")
    elif inputs is None:
        found = explain_dag(subject, records=where, dims=dims, target=target, threads=threads)
        found = dataclasses.replace(found, title=" ".join([what, *(parameters or ())]))
    else:
        raise InputError("--inputs is for models; --dim gives a computation's sizes")
    chosen = found.kernels if kernel is None else _named(found, kernel)
    if not levels and (as_json or kernel is not None or not isinstance(subject, Path)):
        levels = _USUAL
    if html is not None:
        page = render_page(found).encode(errors="replace")
        with replacing(html) as file:
            file.write(page)
        remark(f"Wrote {html}")
    if as_json:
        emit_json({"findings": findings(found)} | found.to_json(chosen, levels))
        return
    emit_text("\n".join(findings(found)) + "\n")
    _print_summary(found)
    for each in chosen:
        _print_code(each, levels)
    if not levels and html is None:
        remark("\n--kernel NAME looks into one kernel; --html FILE writes all of them, with plots.")


def _levels(show: list[str] | None) -> list[str]:
    from loopwright.tools.explain import LEVELS

    names = options.listed(show)
    if unknown := [name for name in names if name not in (*LEVELS, "all")]:
        raise InputError(f"--show has no level {unknown[0]!r}; {suggest(unknown[0], LEVELS)}")
    return [level for level in LEVELS if level in names or "all" in names]


def _named(found: Explanation, name: str) -> list[KernelReport]:
    chosen = [k for k in found.kernels if k.name == name]
    chosen = chosen or [k for k in found.kernels if (k.workload_key or "").startswith(name)]
    if not chosen:
        names = [k.name for k in found.kernels]
        raise InputError(f"no kernel has the name or key {name!r}; {suggest(name, names)}")
    return chosen


def _print_code(kernel: KernelReport, levels: list[str]) -> None:
    from loopwright.tools.explain import LEVELS

    if kernel.code is not None:
        for level in levels:
            emit_text(f"\n{LEVELS[level]} of {kernel.name} ({kernel.workload_key}):")
            emit_text(kernel.code.text(level), indent=2)


def _print_summary(found: Explanation) -> None:
    where = setting(found.target, found.threads, found.dims)
    if found.seconds is None:
        emit_text(f"{found.title} for {where}: not timed, since it is for another machine")
    else:
        emit_text(f"{found.title} on {where}: {duration(found.seconds)}")
    if found.roofline is not None:
        print(
            f"Roofline: {found.roofline.flops_per_second / 1e9:.0f} GFLOP/s, "
            f"{found.roofline.cache_bytes_per_second / 1e9:.0f} GB/s from cache, "
            f"{found.roofline.memory_bytes_per_second / 1e9:.0f} GB/s from memory"
        )
    print()
    emit_table(*found.table())
    if found.plan is not None:
        from loopwright.tools.explain.plans import site_table

        emit_text(f"\nPlan: {found.plan.summary()}\n")
        emit_table(*site_table(found.plan))
