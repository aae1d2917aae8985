"""Choices that span kernels and lose nothing: layouts, merged siblings and fusion.

Each is a rewrite that usually pays. No kernel's own time can tell whether it does in this model, so
the model is timed whole with and without it. What is left out is stored as a plan of tolerance 0.
"""

from __future__ import annotations

import statistics
import time

from loopwright.api.plans import graph_key
from loopwright.api.request import Request
from loopwright.api.tasks import Work
from loopwright.api.trial_models import TrialModel, kernel_calls, speedups, timing_samples
from loopwright.errors import LoopwrightError
from loopwright.graph.estimates import named_dims
from loopwright.graph.passes.rewrites import FUSED_ATTENTION, optional_rewrites
from loopwright.graph.pipeline import prepare
from loopwright.plan import Plan
from loopwright.scheduler.search.budget import Budget
from loopwright.system.timing_lock import machine_lock

_SHARE = 0.2  # of the time
_ROUNDS = 5
_LEAST_SPEEDUP = 1.03


def choose_rewrites(work: Work, request: Request, budget: Budget) -> Plan | None:
    """The plan that leaves out the rewrites that this model is faster without, if there are any.

    All versions run with default schedules, so that none is favoured.
    """
    module, prepared, samples = work.module, work.prepared, timing_samples(work)
    assert module is not None and prepared is not None
    names = optional_rewrites(module)
    if named_dims(module):  # unfused, memory grows with the square of a length that nobody timed
        names = [name for name in names if name != FUSED_ATTENTION]
    deadline = time.monotonic() + _SHARE * budget.seconds
    best, calls, without, gain = None, kernel_calls(prepared), tuple[str, ...](), 1.0
    expected = budget.elapsed  # for one version: so far, the model has been made ready once
    for name in names if samples else ():
        if (start := time.monotonic()) + expected > deadline:
            break
        other = prepare(module, exact=request.options.exact, without=(*without, name))
        if kernel_calls(other) == calls:
            continue
        best = best or TrialModel(prepared, work.dims, request)
        challenger = TrialModel(other, work.dims, request)
        try:
            with machine_lock():
                (ratios,) = speedups([best, challenger], samples, range(_ROUNDS))
        except LoopwrightError:  # made-up inputs need not suit the model
            break
        if min(ratios) > 1 and (speedup := statistics.median(ratios)) >= _LEAST_SPEEDUP:
            best, calls, without = challenger, kernel_calls(other), (*without, name)
            gain *= speedup
        expected = min(expected, time.monotonic() - start)
    if not without:
        return None
    return Plan(
        model=graph_key(module),
        target=request.targets[0].name,
        threads=request.threads,
        tolerance=0.0,
        error=0.0,
        speedup=gain,
        sites=(),
        without=without,
    )
