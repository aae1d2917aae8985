"""How far a model's outputs are from the exact ones, and the samples on which that is measured."""

from __future__ import annotations

import hashlib
import math
import numbers
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopwright.errors import InputError
from loopwright.plan import NORM
from loopwright.runtime.values import DataValue

Metric: TypeAlias = Callable[[list[Any], list[Any]], float]
Sample: TypeAlias = Mapping[str, Any]


def relative_error(got: Sequence[Any], want: Sequence[Any]) -> float:
    """The largest norm(got - want) / norm(want) of the float outputs; inf if another differs."""
    return max(_errors(got, want, lambda share: math.inf if share else 0.0), default=0.0)


def distance(got: Sequence[Any], want: Sequence[Any]) -> float:
    """Like `relative_error`, but it grows by degrees, so that it can rank small changes."""
    return max(_errors(got, want, lambda share: share), default=0.0)


def _errors(got: Any, want: Any, of_unequal: Callable[[float], float]) -> Iterator[float]:
    """`of_unequal` gives the error of an output of no floats, from the share that differs."""
    pending = [(got, want)]  # no recursion, since a list of a data type may be very deep
    while pending:
        got, want = pending.pop()
        if isinstance(want, DataValue):
            if got.constructor == want.constructor:
                pending.append((got.fields, want.fields))
            else:
                yield math.inf
        elif isinstance(want, Mapping):
            pending.append(([*got.values()], [*want.values()]))
        elif isinstance(want, list | tuple):
            if isinstance(got, list | tuple) and len(got) == len(want):
                pending += zip(got, want, strict=True)
            else:
                yield math.inf
        elif np.shape(got) != np.shape(want):
            yield math.inf
        elif np.asarray(want).dtype.kind == "f":
            yield _float_error(np.asarray(got, "float64"), np.asarray(want, "float64"))
        elif np.size(want):
            yield of_unequal(float(np.mean(np.asarray(got) != np.asarray(want))))


def _float_error(got: np.ndarray, want: np.ndarray) -> float:
    """Infinities and NaNs must be where they were; the norms are of the other elements."""
    if not (finite := np.isfinite(want)).all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf
        got, want = got[finite], want[finite]
    # Not linalg.norm, whose BLAS threads would go on spinning while models are timed.
    with np.errstate(all="ignore"):
        difference, size = np.square(got - want).sum(), np.square(want).sum()
        error = float(np.sqrt(difference / size)) if difference else 0.0
    return error if math.isfinite(error) else math.inf


def checked_metric(metric: Any) -> tuple[str, Metric]:
    """The metric's name, and a function that gives its value as a float that is 0 or more."""
    if metric is None:
        return NORM, relative_error
    if not callable(metric):
        raise InputError(f"metric takes a function of two lists of outputs, not {metric!r:.80}")

    def measure(got: list[Any], want: list[Any]) -> float:
        value: Any = metric(got, want)
        is_number = isinstance(value, numbers.Real | np.bool_ | np.ndarray)
        if not is_number or np.asarray(value).size != 1:
            raise InputError(f"metric must return one number, not {value!r:.80}")
        error = float(np.asarray(value).item())
        return math.inf if math.isnan(error) else max(error, 0.0)

    return f"{getattr(metric, '__name__', type(metric).__name__)[:200]}()", measure


def checked_samples(inputs: Any) -> list[Sample]:
    """The samples without repeats, since checking with a copy of one that chose proves nothing."""
    samples = list(inputs) if isinstance(inputs, list | tuple) else [inputs] * (inputs is not None)
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("inputs= takes a list of dicts from input names to arrays")
    distinct = list({_fingerprint(sample): sample for sample in samples}.values())
    if len(distinct) < 2:
        given = f"the {len(samples)} given are equal" if samples[1:] else f"got {len(samples)}"
        raise InputError(
            "tuning with a tolerance needs at least two different samples of real inputs, one to "
            f"choose with and one to check with, but {given}; pass inputs=[{{...}}, {{...}}], "
            "or repeat --inputs"
        )
    return distinct


def blaming(place: int, action: Callable[[Sample], Any], sample: Sample) -> Any:
    """The action's result. If it refuses the sample, the error says which one that is."""
    try:
        return action(sample)
    except InputError as error:
        raise type(error)(f"sample {place + 1} does not fit the model: {error}") from None


def _fingerprint(sample: Sample) -> object:
    if not all(isinstance(value, np.ndarray) for value in sample.values()):
        return id(sample)
    arrays = [(name, sample[name]) for name in sorted(sample, key=str)]
    return hashlib.sha256(pickle.dumps([(n, a.shape, a.tobytes()) for n, a in arrays])).digest()


def typical_sizes(samples: Sequence[Sample]) -> list[Sample]:
    """Samples of the smallest, the middle and the largest of the sizes that occur."""
    by_shape = {tuple(_shape(s[name]) for name in sorted(s, key=str)): s for s in samples}
    ordered = sorted(by_shape, key=lambda shapes: sum(map(math.prod, shapes)))
    places = sorted({0, len(ordered) // 2, len(ordered) - 1})
    return [by_shape[ordered[place]] for place in places]


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
