"""The sketch rules. Each is driven by accesses and by the target, and never by a known shape."""

from loopwright.scheduler.rules.algorithms import choose_algorithms
from loopwright.scheduler.rules.inlining import inline_stages, lay_out_copies
from loopwright.scheduler.rules.placement import place_stages

RULES = (choose_algorithms, inline_stages, lay_out_copies, place_stages)
