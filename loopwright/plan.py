"""A plan: the form of each site of one model, chosen to stay within a tolerance.

One of tolerance 0 has no sites, and names the choices across kernels that make the model faster.
"""

from __future__ import annotations

import hashlib
import json
import platform
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from loopwright import __version__
from loopwright.errors import InputError, UnsupportedError

FORMAT = 1

#: The form of a site that computes what the model's file says.
EXACT = "exact"
#: The name of the usual measure of error: norm(got - want) / norm(want).
NORM = "norm"


@dataclass(frozen=True, slots=True)
class Site:
    """A dense layer, a convolution or an attention, and the form that it has."""

    name: str
    kind: str
    weights: tuple[int, ...]  # their shape
    form: str = EXACT
    error: float | None = None  # of the whole model, with only this site in its form
    speedup: float | None = None  # of this site alone


class Point(NamedTuple):
    """A mixture of forms that the planner ran: its error, and its speed-up by its sites' times."""

    error: float
    speedup: float
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`error` is the worst over all the samples, and `speedup` is over the exact model."""

    model: str  # a hash of its graph and weights; for tolerance 0, of its graph alone
    target: str
    threads: int
    tolerance: float
    error: float
    speedup: float
    sites: tuple[Site, ...] = field(repr=False)
    metric: str = NORM  # or the name of the user's function
    samples: int = 0
    points: tuple[Point, ...] = field(default=(), repr=False)
    choices: tuple[str, ...] = field(default=(), repr=False)  # see graph/passes/rewrites.py
    machine: str = field(default_factory=platform.node)
    version: str = __version__
    created: float = field(default_factory=time.time)

    @property
    def forms(self) -> dict[str, str]:
        """The form of each site, by the site's name."""
        return {site.name: site.form for site in self.sites}

    @property
    def is_exact(self) -> bool:
        return all(site.form == EXACT for site in self.sites)

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.to_line().encode()).hexdigest()[:32]

    def to_line(self) -> str:
        """One line of JSON. The field `plan` tells it from the line of a record."""
        given = {name: value for name, value in asdict(self).items() if name != "choices" or value}
        return json.dumps({"plan": FORMAT, **given}, separators=(",", ":"), allow_nan=False)

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(self.to_line()))

    @staticmethod
    def from_line(line: str | bytes) -> Plan:
        try:
            data = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"a plan is not valid JSON: {error}") from None
        return Plan.from_json(data)

    @staticmethod
    def from_json(data: Any) -> Plan:
        if not isinstance(data, Mapping):
            raise InputError(f"a plan is a JSON object, not {data!r:.80}")
        if data.get("plan") != FORMAT:
            raise UnsupportedError(
                f"the plan has format {data.get('plan')!r:.20}, but this Loopwright reads "
                f"{FORMAT}; upgrade Loopwright"
            )
        given = {name: value for name, value in data.items() if name != "plan"}
        values = _checked(Plan, {"choices": [], **given})
        values["choices"] = tuple(values["choices"])
        sites = [_checked(Site, site) for site in values["sites"]]
        values["sites"] = tuple(Site(weights=tuple(s.pop("weights")), **s) for s in sites)
        values["points"] = tuple(Point(e + 0.0, s + 0.0, n) for e, s, n in values["points"])
        plan = Plan(**values)
        if plan.error > plan.tolerance:
            raise InputError(f"a plan's error, {plan.error}, cannot be above its tolerance")
        return plan

    def summary(self) -> str:
        measure = "" if self.metric == NORM else f" by {self.metric}"
        if self.choices:
            return f"the model is {self.speedup:.2f}x as fast with {', '.join(self.choices)}"
        if self.is_exact:
            return (
                f"no narrower form is both faster and within the tolerance of {self.tolerance:g}"
                f"{measure}, so the model stays exact"
            )
        counts = Counter(site.form for site in self.sites).most_common()
        return (
            f"{self.speedup:.2f}x the exact model's speed at an error of {self.error:.1e}{measure} "
            f"(tolerance {self.tolerance:g}); sites: {', '.join(f'{n} {f}' for f, n in counts)}"
        )

    def __str__(self) -> str:
        return "\n".join([self.summary(), *(f"  {s.form:<12}{s.name}" for s in self.sites)])


def current(plans: Iterable[Plan]) -> list[Plan]:
    """Oldest first, without those that a later tuning with the same settings has replaced."""
    ordered = sorted(plans, key=lambda plan: (plan.created, plan.id))
    newest = {(p.model, p.target, p.threads, p.tolerance, p.metric): p for p in ordered}
    return [plan for plan in ordered if plan in newest.values()]


def fastest(plans: Iterable[Plan], tolerance: float, target: str, threads: int) -> Plan | None:
    """Of one model's plans whose tolerance is no larger.

    A plan's error is the same on any machine, so one for other settings serves if none has these.
    Tolerances under different metrics cannot be compared, so the metric tuned with last decides.
    """
    fitting = [plan for plan in current(plans) if plan.tolerance <= tolerance]
    return max(
        (plan for plan in fitting if plan.metric == fitting[-1].metric),
        key=lambda plan: (plan.target == target, plan.threads == threads, plan.speedup),
        default=None,
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _matches(pattern: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value, re.ASCII))


def _is_label(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 255 and value.isprintable()


def _is_point(value: Any) -> bool:
    is_triple = isinstance(value, list) and len(value) == 3
    return is_triple and all(map(_is_number, value[:2])) and _is_label(value[2])


_TESTS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("tolerance", "error", "speedup", "created"), _is_number),
    **dict.fromkeys(("threads", "samples"), _is_count),
    **dict.fromkeys(("metric", "machine", "version"), _is_label),
    **dict.fromkeys(("kind", "form"), _matches(r"\w{1,32}")),
    "model": _matches(r"[0-9a-f]{32}"),
    "target": _matches(r"\w{1,15}:[\w.+-]{1,48}"),
    "name": lambda value: isinstance(value, str),
    "sites": lambda value: isinstance(value, list),
    "weights": lambda value: isinstance(value, list) and all(map(_is_count, value)),
    "choices": lambda value: isinstance(value, list) and all(map(_matches(r"\w{1,32}"), value)),
    "points": lambda value: isinstance(value, list) and all(map(_is_point, value)),
}


def _checked(kind: type, data: Any) -> dict[str, Any]:
    """The fields of a Plan or a Site. Those whose default is None may be null."""
    names, what = [each.name for each in fields(kind)], kind.__name__.lower()
    if not isinstance(data, Mapping) or set(data) != set(names):
        raise InputError(f"a {what} is a JSON object with the fields {', '.join(names)}")
    for each in fields(kind):
        value = data[each.name]
        if not (value is None and each.default is None) and not _TESTS[each.name](value):
            raise InputError(f"the {each.name} of a {what} cannot be {value!r:.80}")
    # Tools that rewrite JSON turn 1.0 into 1, which must not make a new plan.
    return {n: v + 0.0 if _TESTS[n] is _is_number and v is not None else v for n, v in data.items()}
