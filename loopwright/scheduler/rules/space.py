"""The schedules that the rules can make for a DAG, each named by the decisions that lead to it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, ScheduleError
from loopwright.loop_state import Schedule
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.scheduler.rules.context import RuleContext
from loopwright.scheduler.rules.decisions import Decider, Decision, Value
from loopwright.scheduler.rules.winograd_safety import may_use_winograd
from loopwright.target import Target
from loopwright.target.backend import backend_of

__all__ = ["Candidate", "Decision", "Space", "Value", "register_rule"]

Choose: TypeAlias = Callable[[str, list[Any]], Any]
UserRule: TypeAlias = Callable[[Schedule, str, Choose], Schedule | None]

_user_rules: dict[str, UserRule] = {}
_MAX_SKETCHES = 32


def register_rule(rule: UserRule) -> UserRule:
    """Add `rule(schedule, stage, choose)` to the search; usable as a decorator.

    It is offered each stage, outputs first, and returns a new schedule, or None where it does not
    apply. `choose(name, options)` returns the option that the search wants to try. The built-in
    rules finish the stages that it leaves alone. A rule replaces an earlier one of the same name.
    """
    if not callable(rule):
        raise InputError(f"a rule is a function of (schedule, stage, choose), not {rule!r}")
    _user_rules[getattr(rule, "__name__", type(rule).__name__)] = rule
    return rule


def has_user_rules() -> bool:
    return bool(_user_rules)


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    schedule: Schedule
    decisions: dict[str, Decision]

    @property
    def values(self) -> dict[str, Value]:
        return {name: decision.value for name, decision in self.decisions.items()}

    def hints(self) -> list[tuple[str, Value]]:
        """The single changes that the rules think promising: other sketches first, then by rank."""
        ranked = [
            (decision.kind != "sketch", rank, name, option)
            for name, decision in self.decisions.items()
            for rank, option in enumerate(decision.promising)
        ]
        return [hint[2:] for hint in sorted(ranked, key=lambda hint: hint[:2])]


class Space:
    """Defaults aim at `sizes`, but every schedule is right for every size."""

    def __init__(
        self,
        dag: ComputeDAG,
        target: Target,
        threads: int,
        sizes: Mapping[str, int],
        options: Options = DEFAULT_OPTIONS,
    ) -> None:
        self.dag, self.target, self.threads = dag, target, threads
        self.options = options.for_kernel(winograd_safe=options.winograd and may_use_winograd(dag))
        self.sizes = dict(sizes)
        self._memo: dict[Any, Any] = {}

    def realize(self, values: Mapping[str, Value], rng: random.Random | None = None) -> Candidate:
        """Run the rules. A decision that `values` leaves open is random, or else the default."""
        decider = Decider(values, rng)
        context = RuleContext(
            Schedule(self.dag),
            self.target,
            self.threads,
            self.sizes,
            self.options,
            decider,
            self._memo,
        )
        for name, user_rule in _user_rules.items():
            _offer(context, name, user_rule)
        for rule in backend_of(self.target).sketch_rules():
            rule(context)
        origin = {name: decision.value for name, decision in decider.made.items()}
        return Candidate(context.schedule._with_origin(origin), decider.made)

    def sketches(self) -> list[Candidate]:
        """The default of each structure: every combination of the "sketch" decisions."""
        found = [self.realize({})]
        seen = {found[0].schedule}
        for base in found:
            fixed = {name: d.value for name, d in base.decisions.items() if d.kind == "sketch"}
            for name in fixed:
                for option in base.decisions[name].options:
                    if len(found) < _MAX_SKETCHES:
                        self._add(fixed | {name: option}, found, seen)
        return found

    def constructed(self) -> list[Candidate]:
        """The default, then what the rules themselves think may beat it, most promising first."""
        default = self.realize({})
        found, seen = [default], {default.schedule}
        for name, option in default.hints():
            self._add({name: option}, found, seen)
        return found

    def _add(
        self, values: Mapping[str, Value], found: list[Candidate], seen: set[Schedule]
    ) -> None:
        with contextlib.suppress(ScheduleError):
            if (candidate := self.realize(values)).schedule not in seen:
                seen.add(candidate.schedule)
                found.append(candidate)


def _offer(context: RuleContext, name: str, rule: UserRule) -> None:
    for place, stage in reversed(list(enumerate(context.schedule.stages))):
        if stage not in context.schedule.stages:
            continue
        decide = context.decider.about(f"{name}{place}")
        before = dict(context.decider.made)

        def choose(what: str, options: list[Any], decide: Any = decide) -> Any:
            if not (listed := list(options)):
                raise InputError(f"rule {name} offers no options for {what!r}")
            return listed[decide(f"choice.{what}", "other", range(len(listed)), 0)]

        result = rule(context.schedule, stage, choose)
        if result is not None and (
            not isinstance(result, Schedule) or result.dag is not context.schedule.dag
        ):
            raise InputError(f"rule {name} must return the schedule with steps added, or None")
        chosen, context.decider.made = context.decider.made, before
        if result is not None and decide("apply", "sketch", (False, True), False, promising=[True]):
            context.decider.made |= chosen
            context.fired(name, stage, "it is a registered rule")
            result.firings, context.schedule = context.schedule.firings, result
