"""Choices that span kernels and lose nothing: layouts, merged siblings and fusion.

Each departs from the usual rewrites. No kernel's own time can tell whether that pays, so the model
is timed whole with and without it. Those that do are stored as a plan of tolerance 0.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence

from loopwright.api.plans import graph_key
from loopwright.api.request import Request
from loopwright.api.tasks import Work
from loopwright.api.trial_models import TrialModel, kernel_calls, speedups, timing_samples
from loopwright.errors import LoopwrightError
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates, named_dims
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ops.online_softmax import BLOCK
from loopwright.graph.passes.rewrites import ONLINE_SOFTMAX, UNFUSED_ATTENTION, possible_choices
from loopwright.graph.pipeline import prepare
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.plan import Plan
from loopwright.scheduler.search.budget import Budget
from loopwright.scheduler.sizes import default_size
from loopwright.system.timing_lock import machine_lock

_SHARE = 0.2  # of the time
_ROUNDS = 5
_LEAST_SPEEDUP = 1.03


def choose_rewrites(work: Work, request: Request, budget: Budget) -> Plan | None:
    """The plan with the choices that make this model faster, if there are any.

    Each version is compiled from the records, so a choice must also beat what earlier tuning found.
    """
    module, prepared, samples = work.module, work.prepared, timing_samples(work)
    assert module is not None and prepared is not None
    deadline = time.monotonic() + _SHARE * budget.seconds
    best, calls, choices, gain = None, kernel_calls(prepared), tuple[str, ...](), 1.0
    expected = budget.elapsed  # for one version: so far, the model has been made ready once
    for name in _worth_timing(module, work.dims) if samples else ():
        if (start := time.monotonic()) + expected > deadline:
            break
        other = prepare(module, exact=request.options.exact, choices=(*choices, name))
        if (other_calls := kernel_calls(other)) == calls:
            continue
        best = best or TrialModel(prepared, work.dims, request)
        challenger = TrialModel(other, work.dims, request)
        try:
            with machine_lock():
                (ratios,) = speedups([best, challenger], samples, range(_ROUNDS))
        except LoopwrightError:  # made-up inputs need not suit the model
            break
        if min(ratios) > 1 and (speedup := statistics.median(ratios)) >= _LEAST_SPEEDUP:
            best, calls, choices = challenger, other_calls, (*choices, name)
            gain *= speedup
        expected = min(expected, time.monotonic() - start)
    if not choices:
        return None
    return Plan(
        model=graph_key(module),
        target=request.targets[0].name,
        threads=request.threads,
        tolerance=0.0,
        error=0.0,
        speedup=gain,
        sites=(),
        choices=choices,
    )


def _worth_timing(module: ir.Module, dims: Sequence[Mapping[str, int]]) -> list[str]:
    """The likeliest first."""
    nodes = [node for function in functions_of(module) for node in nodes_in(function.body)]
    lengths = [node.shape[-1] for node in nodes if is_apply(node, "softmax")]
    lengths += [node.args[1].shape[-2] for node in nodes if is_apply(node, "attention")]
    estimates = [Estimates(module, sizes, default_size) for sizes in dims]
    is_long = any(size(length) >= 2 * BLOCK for size in estimates for length in lengths)
    # Unfused, attention's memory grows with the square of a length that nobody may have timed.
    ruled_out = {ONLINE_SOFTMAX: not is_long, UNFUSED_ATTENTION: bool(named_dims(module))}
    names = [name for name in possible_choices(module) if not ruled_out.get(name)]
    return sorted(names, key=lambda name: name != ONLINE_SOFTMAX)
