"""Making a plan for a model and its samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from loopwright.api import accuracy
from loopwright.api.accuracy import Metric, Sample
from loopwright.api.compiling import require_onnx
from loopwright.api.exported import import_if_exported
from loopwright.api.form_study import FormStudy
from loopwright.api.plans import module_key, require_cpu
from loopwright.api.request import Request
from loopwright.api.schedules import require_hardware
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.carry import carry_state
from loopwright.options import Options
from loopwright.plan import Plan
from loopwright.scheduler.search.budget import Budget
from loopwright.target import Target, resolve_target, resolve_threads
from loopwright.vm.carry import CarriedTensor


def make_plan(
    model: Any,
    inputs: Any,
    options: Options,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    metric: Metric | None = None,
    budget: Budget | None = None,
) -> Plan:
    """The plan for `options.tolerance` on this machine, which the caller stores.

    It reads no records: every form runs with its default schedules, so that none is favoured.
    Planning hurries when `budget` is short, but leaves out no check.
    """
    if not (tolerance := options.tolerance):
        raise InputError("a plan needs a tolerance above 0")
    if isinstance(model, ComputeDAG):
        raise InputError("tolerance is for models; a ComputeDAG is computed as it is written")
    (name, measure), samples = accuracy.checked_metric(metric), accuracy.checked_samples(inputs)
    machine, count = resolve_target(target), resolve_threads(threads)
    require_cpu(machine)
    require_hardware(machine)
    module, key = _imported(model, None if options.carry else samples)
    samples = _with_first_state(samples, module, options)
    request = Request(False, (machine,), count, None, Options(winograd=options.winograd))
    # What a norm rules out, the user's metric may well allow.
    norm = tolerance if metric is None else math.inf
    study = FormStudy(module, request, samples, measure, budget or Budget(None, None), norm)
    sites, error, speedup = study.choose(tolerance * _trust_in(len(samples)))
    return Plan(
        model=key,
        target=machine.name,
        threads=count,
        tolerance=tolerance,
        metric=name,
        error=error,
        speedup=speedup,
        sites=tuple(sites),
        samples=len(samples),
        points=tuple(point for point in study.points.values() if math.isfinite(point.error)),
    )


def _trust_in(samples: int) -> float:
    """The fewer the samples, the further the worst input may be from the worst of them."""
    return 0.8 if samples < 4 else 0.9 if samples < 8 else 1.0


def model_key(model: Any) -> str:
    """The `model` of this model's plans."""
    if isinstance(model := import_if_exported(model), ir.Module):
        return module_key(model)
    from loopwright.api.specializing import OnnxSource

    return OnnxSource(require_onnx(model)).fingerprint()


def _imported(model: Any, samples: Sequence[Sample] | None) -> tuple[ir.Module, str]:
    if isinstance(model := import_if_exported(model), ir.Module):
        return model, module_key(model)
    from loopwright.api.specializing import OnnxSource

    source = OnnxSource(require_onnx(model))
    for place, sample in enumerate(samples or ()):
        accuracy.blaming(place, source.arrays, sample)
    return source.module_for(samples), source.fingerprint()


def _with_first_state(samples: list[Sample], module: ir.Module, options: Options) -> list[Sample]:
    """A plan is made with nothing carried, so a sample without state gets a new stream's."""
    if not options.carry:
        return samples
    carried = carry_state(module, options.carry)
    found = carried.attributes["carry"]
    fed = len(carried.inputs) - len(found["tensors"]) - len(found["counts"])
    tensors = [
        CarriedTensor(port.name, port.dtype, item["axes"], None)
        for port, item in zip(carried.inputs[fed:], found["tensors"], strict=False)
    ]

    def completed(sample: Sample) -> Sample:
        with suppress(KeyError, IndexError):  # running it then names the input that is wrong
            values = [np.asarray(sample[port.name]) for port in carried.inputs[:fed]]
            return {t.name: np.zeros(t.first_shape(values), t.dtype) for t in tensors} | dict(
                sample
            )
        return sample

    return list(map(completed, samples))
