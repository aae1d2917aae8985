"""Which sketch rule fired on each stage of a schedule, and on which facts."""

import contextlib
from collections.abc import Mapping

from loopwright.compute_dag.access import FLAGS
from loopwright.errors import ScheduleError
from loopwright.loop_state import Schedule
from loopwright.loop_state.state import Firing
from loopwright.options import Options
from loopwright.scheduler.rules.space import Space
from loopwright.target import Target


def explain_rules(
    schedule: Schedule, target: Target, threads: int, sizes: Mapping[str, int]
) -> str:
    """A stored schedule keeps only its decisions, so this runs the rules again with them."""
    for options in (Options(), Options(winograd=False)):
        with contextlib.suppress(ScheduleError):
            again = Space(schedule.dag, target, threads, sizes, options).realize(schedule.origin)
            if again.schedule == schedule:
                by_stage = sorted(again.schedule.firings, key=lambda firing: firing.stage)
                return "\n".join(map(_describe, by_stage))
    return "The rules do not make this schedule here: it was made by hand, or for another setting."


def _describe(firing: Firing) -> str:
    stage, rule, reason, access = firing
    flags = FLAGS | {"is_contraction": "contraction"}
    facts = [words for flag, words in flags.items() if getattr(access, flag)(stage)]
    facts += [f"read by {consumer}" for consumer in sorted(access.consumers(stage))]
    return f"{stage}: {rule}, because {reason}\n  facts: {', '.join(facts)}"
