"""A schedule as data: stages, loops, the attach map and checked steps."""

from loopwright.loop_state.choice import Choice, Variant
from loopwright.loop_state.schedule import Schedule

__all__ = ["Choice", "Schedule", "Variant"]
