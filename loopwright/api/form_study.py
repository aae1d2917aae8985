"""The measurements behind a plan: the time and the error of each form, and of their mixtures."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from loopwright.api import accuracy
from loopwright.api.accuracy import Metric, Sample
from loopwright.api.request import Request
from loopwright.api.trial_models import TrialModel, speedups
from loopwright.graph import ir
from loopwright.graph.estimates import named_dims
from loopwright.graph.passes.forms import LIKELIEST_FIRST, USUAL_ERRORS, forms_of
from loopwright.graph.passes.sites import SWITCHES, find_sites, label, with_forms, with_switches
from loopwright.graph.pipeline import Pass, prepare
from loopwright.plan import EXACT, Point, Site
from loopwright.scheduler import planner
from loopwright.scheduler.planner import Mixture, Option
from loopwright.scheduler.search.budget import Budget
from loopwright.system.timing_lock import machine_lock

_Options: TypeAlias = Sequence[Sequence[Option]]  # by site, then by form

# Shares of the tolerance. What is left over is for inputs that are worse than any sample.
_CHOOSING_MARGIN = 0.75
_CHECKING_MARGIN = 0.85
_BACK_OFF = 0.85  # of the expected error, after a check has failed
_MOST_CHECKS = 10
_LEAST_SPEEDUP = 1.01
_SPEEDUP_TRIES = 3  # the sites' times promised a gain, so a busy moment must not decide against it

_RANKING_SAMPLES = 3  # on which each single site is tried
_RANKING_SHARE = 0.15  # of the time; the errors that are not measured by then are estimated
_MOST_DAMPING = 15  # of a site's error by the rest of a model; coarser forms are not compiled
_HOPELESS = 4.0  # tolerances, for the error of a form at an average site
_TIMING_ROUNDS = 2, 7  # at least, and at most
_TIMING_SHARE = 0.05  # of the time
_COMPILING_SHARE = 0.4  # of the time; the least likely forms are left out to stay within it
_FINALISTS = 3
_TIE = 1.02  # between their speeds; the more accurate one then wins
_FINALISTS_SHARE = 0.6  # of the time, after which no further finalist is compiled


def _excess(errors: Sequence[float], tolerance: float) -> float:
    """Above 1 if the samples' errors, or those to expect on other inputs, are too large."""
    return max(max(errors) / _CHECKING_MARGIN, planner.likely_worst(errors)) / tolerance


def _sizes_in(sample: Sample, module: ir.Module) -> dict[str, int]:
    names, sizes = named_dims(module), dict[str, int]()
    for port in module.inputs:
        shapes = getattr(port.type, "shape", ()), getattr(sample.get(port.name), "shape", ())
        sizes |= {str(e): size for e, size in zip(*shapes, strict=False) if str(e) in names}
    return sizes


class _Finalist(NamedTuple):
    sites: Sequence[Site]
    error: float  # the worst over all the samples
    model: TrialModel


class FormStudy:
    """Even samples choose the forms, and the odd ones join them to check the choice."""

    def __init__(
        self,
        module: ir.Module,
        request: Request,
        samples: Sequence[Sample],
        metric: Metric,
        budget: Budget,
        norm: float,
    ) -> None:
        """`norm` is the largest relative error that could be acceptable."""
        self._module, self._request, self._samples = module, request, samples
        self._metric, self._budget, self._norm = metric, budget, norm
        self._timed = accuracy.typical_sizes(samples)
        self._choosing = range(0, len(samples), 2)
        self.sites: list[Site] = []
        self.forms: list[list[str]] = []  # of each site; the first is the exact one
        self.points: dict[Mixture, Point] = {}
        start = time.monotonic()
        self._exact = self._compile(self._note_sites)
        self._keep_affordable_forms(time.monotonic() - start)
        self._want = [
            accuracy.blaming(i, self._exact.run, sample) for i, sample in enumerate(samples)
        ]

    def _compile(self, last: Pass) -> TrialModel:
        prepared = prepare(self._module, last=last)
        return TrialModel(prepared, [_sizes_in(self._timed[-1], prepared)], self._request)

    def _compile_with(self, sites: Sequence[Site]) -> TrialModel:
        return self._compile(lambda module: with_forms(module, sites))

    def _keep_affordable_forms(self, compile_seconds: float) -> None:
        """Each form takes about as long to compile as the exact model did."""
        spare = _COMPILING_SHARE * self._budget.seconds - self._budget.elapsed
        names = sorted(self._everywhere().keys() - {EXACT}, key=LIKELIEST_FIRST.index)
        kept = {EXACT, *names[: int(min(max(spare / compile_seconds, 1), len(names)))]}
        self.forms = [[form for form in forms if form in kept] for forms in self.forms]

    def _note_sites(self, module: ir.Module) -> ir.Module:
        for node, site in find_sites(module).items():
            self.sites.append(site)
            fine = [f for f in forms_of(node) if USUAL_ERRORS[f] <= _MOST_DAMPING * self._norm]
            self.forms.append([EXACT, *fine])
        return with_forms(module, ())

    def _add_switches(self, module: ir.Module) -> ir.Module:
        return with_switches(module, dict(zip(find_sites(module), self.forms, strict=True)))

    def choose(self, tolerance: float) -> tuple[Sequence[Site], float, float]:
        """The sites in their forms, the worst error, and the speed-up."""
        exact = self.sites, 0.0, 1.0
        if not any(forms[1:] for forms in self.forms):
            return exact
        self._probe = self._compile(self._add_switches)
        self._times = self._measure_times()
        options: _Options = self._measure_errors()
        error_of = cache(self._probe_error)
        finalists: list[_Finalist] = []
        # A site's time alone misses what forms do to each other and to the caches. So the mixture
        # competes, whole, with those that do without its coarsest forms.
        while len(finalists) < _FINALISTS and (
            found := self._checked(options, error_of, tolerance)
        ):
            finalists.append(found)
            if self._budget.elapsed > _FINALISTS_SHARE * self._budget.seconds:
                break
            options = self._finer_than(found.sites, options)
        if not finalists:
            return exact
        gains = self._speedups([finalist.model for finalist in finalists])
        close = [place for place, gain in enumerate(gains) if gain * _TIE >= max(gains)]
        speedup, (sites, error, _) = gains[close[-1]], finalists[close[-1]]
        return (sites, error, speedup) if speedup >= _LEAST_SPEEDUP else exact

    def _checked(
        self, options: _Options, error_of: Callable[[Mixture], float], tolerance: float
    ) -> _Finalist | None:
        """The fastest mixture by the sites' times, backed off until it holds on all the samples."""

        def holds(mixture: Mixture) -> bool:
            return error_of(mixture) <= _CHOOSING_MARGIN * tolerance

        allowance = math.inf
        for _ in range(_MOST_CHECKS):
            if not any(mixture := planner.fastest_that_holds(options, holds, allowance)):
                break
            # The probe needs no compile, and nearly always gives the model's own verdict.
            errors = self._errors(self._probe, partial(self._switched, mixture=mixture))
            if _excess(errors, tolerance) <= 1:
                sites = list(self._in_forms(mixture, options))
                errors = self._errors(narrow := self._compile_with(sites), dict)
                if _excess(errors, tolerance) <= 1:
                    return _Finalist(sites, max(errors), narrow)
            # The most erratic sites go first, so the excess falls faster than the allowance.
            excess = min(max(math.sqrt(_excess(errors, tolerance)), 1 / _BACK_OFF), 4.0)
            allowance = planner.expected_error(options, mixture) / excess
        return None

    def _errors(self, model: TrialModel, feeds_for: Callable[[Sample], Sample]) -> list[float]:
        pairs = zip(self._samples, self._want, strict=True)
        return [self._metric(model.run(feeds_for(sample)), want) for sample, want in pairs]

    def _finer_than(self, sites: Sequence[Site], options: _Options) -> _Options:
        """The options, less the forms that are as coarse as the coarsest of these sites'."""
        limit = max(USUAL_ERRORS.get(site.form, 0) for site in sites)
        return [
            [
                option if USUAL_ERRORS.get(form, 0) < limit else option._replace(error=math.inf)
                for form, option in zip(forms, own, strict=True)
            ]
            for forms, own in zip(self.forms, options, strict=True)
        ]

    def _in_forms(self, mixture: Mixture, options: _Options) -> Iterator[Site]:
        for site, forms, own, place in zip(self.sites, self.forms, options, mixture, strict=True):
            if place:
                speedup = own[0].time / max(own[place].time, 1e-12)
                site = replace(site, form=forms[place], error=own[place].error, speedup=speedup)
            yield site

    def _everywhere(self) -> dict[str, Mixture]:
        """For each form, the mixture that has it at every site that can take it."""
        names = dict.fromkeys(form for forms in self.forms for form in forms)
        return {n: tuple(own.index(n) if n in own else 0 for own in self.forms) for n in names}

    def _switched(self, sample: Sample, mixture: Mixture) -> Sample:
        return {**sample, SWITCHES: np.array(mixture, "int64")}

    def _rounds(self) -> Iterator[int]:
        """Each holds the timing lock."""
        start, (least, most) = time.monotonic(), _TIMING_ROUNDS
        for number in range(most):
            if number >= least and time.monotonic() - start > _TIMING_SHARE * self._budget.seconds:
                return
            with machine_lock(self._check_cancelled):
                self._check_cancelled()
                yield number

    def _check_cancelled(self) -> None:
        self._budget.check(reserve=-math.inf)

    def _measure_times(self) -> list[list[float]]:
        """Of each site in each form, as shares of the exact model's time, over the timed sizes."""
        labels = [[label(s, f) for f in own] for s, own in zip(self.sites, self.forms, strict=True)]
        every = {name for own in labels for name in own}
        least: list[dict[str, float]] = [{} for _ in self._timed]
        totals = [math.inf] * len(self._timed)
        for _ in self._rounds():
            for size, sample in enumerate(self._timed):
                # Between branches nothing fuses and Winograd is not allowed, so the exact form
                # may well be faster in the exact model.
                runs = [self._exact.seconds_by_name(sample, ())]
                totals[size] = min(totals[size], sum(runs[0].values()))
                for mixture in self._everywhere().values():
                    idle = every - {own[place] for own, place in zip(labels, mixture, strict=True)}
                    runs.append(self._probe.seconds_by_name(self._switched(sample, mixture), idle))
                for name, seconds in (item for run in runs for item in run.items()):
                    least[size][name] = min(least[size].get(name, math.inf), seconds)

        def share(name: str) -> float:
            pairs = zip(least, totals, strict=True)
            return statistics.mean(
                found.get(name, 0.0) / max(total, 1e-12) for found, total in pairs
            )

        return [list(map(share, own)) for own in labels]

    def _measure_errors(self) -> list[list[Option]]:
        """A form that is no faster at a site, or is far too coarse, is not tried there."""
        samples = [self._samples[place] for place in self._choosing[:_RANKING_SAMPLES]]
        exact, start = (0,) * len(self.sites), time.monotonic()
        wanted = [self._probe.run(self._switched(sample, exact)) for sample in samples]
        each, seconds = time.monotonic() - start, _RANKING_SHARE * self._budget.seconds
        if each * len(self.sites) > seconds:  # every site on one sample tells more
            samples, wanted = samples[:1], wanted[:1]

        def distance(mixture: Mixture) -> float:
            outputs = (self._probe.run(self._switched(sample, mixture)) for sample in samples)
            return max(map(accuracy.distance, outputs, wanted))

        averages, trials = {}, []
        for form, mixture in self._everywhere().items():
            self._probe_error(mixture, form)
            if not any(mixture):
                continue
            averages[form] = distance(mixture) / math.sqrt(np.count_nonzero(mixture))
            for site, (place, own) in enumerate(zip(mixture, self._times, strict=True)):
                is_hopeless = _HOPELESS * self._norm < averages[form] < math.inf
                if planner.is_faster(own[place], own[0]) and not is_hopeless:
                    trials.append((LIKELIEST_FIRST.index(form), own[place] - own[0], site, place))
        options = [
            [Option(t, math.inf if i else 0.0) for i, t in enumerate(own)] for own in self._times
        ]
        deadline, sensitivity = time.monotonic() + seconds, dict[int, float]()
        for *_, site, place in sorted(trials):
            self._check_cancelled()
            average = averages[form := self.forms[site][place]]
            if time.monotonic() < deadline:
                error = distance((*exact[:site], place, *exact[site + 1 :]))
                sensitivity[site] = error / average if 0 < average < math.inf else 1.0
            else:  # a site that magnifies one form's error magnifies another's too
                error = average * sensitivity.get(site, 1.0)
            # Outputs such as labels may not show an error. The coarser form then still costs more.
            least = USUAL_ERRORS[form] * 1e-4
            options[site][place] = Option(self._times[site][place], max(error, least))
        return options

    def _probe_error(self, mixture: Mixture, name: str = "") -> float:
        self._check_cancelled()
        runs = ((self._switched(self._samples[i], mixture), self._want[i]) for i in self._choosing)
        error = max(self._metric(self._probe.run(feeds), want) for feeds, want in runs)
        saved = sum(own[0] - own[place] for own, place in zip(self._times, mixture, strict=True))
        self.points.setdefault(mixture, Point(error, 1 / max(1 - saved, 0.01), name))
        return error

    def _speedups(self, models: Sequence[TrialModel]) -> list[float]:
        """Over the exact model, with all of them taking turns."""
        ratios: list[list[float]] = [[] for _ in models]
        for _ in range(_SPEEDUP_TRIES):
            more = speedups([self._exact, *models], self._timed, self._rounds())
            ratios = [old + new for old, new in zip(ratios, more, strict=True)]
            if max(gains := list(map(statistics.median, ratios))) >= _LEAST_SPEEDUP:
                break
        return gains
