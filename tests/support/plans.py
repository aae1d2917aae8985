"""Plans made by hand, and a planner whose clock is scripted."""

from dataclasses import replace

from loopwright.api.compiling import program_for
from loopwright.api.form_study import FormStudy
from loopwright.api.request import Request
from loopwright.graph.passes.sites import find_sites, with_forms
from loopwright.graph.pipeline import prepare
from loopwright.plan import Plan, Point, Site
from loopwright.target import resolve_target
from loopwright.vm.model import Model

COSTS = {"exact": 1.0, "float16": 0.8, "int16": 0.5, "int8": 0.25}


def pass_for(*forms):
    """The pass that gives the sites these forms in order."""

    def last(module):
        sites = zip(find_sites(module).values(), forms, strict=True)
        return with_forms(module, [replace(site, form=form) for site, form in sites])

    return last


def in_forms(module, *forms, target=None):
    return _compiled(prepare(module, last=pass_for(*forms)), target)


def with_choices(module, *choices):
    return _compiled(prepare(module, choices=choices))


def _compiled(prepared, target=None):
    target = resolve_target(target)
    return Model([program_for(prepared, [{}], target, Request(False, (target,), 1))], 1)


def a_plan(**changes):
    fields = {
        "model": "a" * 32,
        "target": "cpu:znver3",
        "threads": 2,
        "tolerance": 2e-3,
        "error": 5e-4,
        "speedup": 1.5,
        "sites": (Site("<b>'up'\0é", "dense", (32, 8), "int16", 5e-4, 2.0),),
        "points": (Point(5e-4, 1.5, "int16"),),
        "created": 1.0,
    }
    return Plan(**fields | changes)


def script_the_clock(monkeypatch, costs=COSTS, speedup=1.5, finer=0.8):
    """Errors are still measured, but a form takes the time that `costs` gives it. Each finalist
    has `finer` times the speed of the one before."""

    def times(study):
        return [[costs.get(f, 2.0) / len(study.forms) for f in forms] for forms in study.forms]

    def speedups(study, finalists):
        return [speedup * finer**place for place in range(len(finalists))]

    monkeypatch.setattr(FormStudy, "_measure_times", times)
    monkeypatch.setattr(FormStudy, "_speedups", speedups)
