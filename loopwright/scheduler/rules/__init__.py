"""The sketch rules. Each is driven by accesses and by the target, and never by a known shape."""

from loopwright.scheduler.rules.algorithms import choose_algorithms
from loopwright.scheduler.rules.inlining import inline_stages, lay_out_copies
from loopwright.scheduler.rules.packed_products import tile_packed_products
from loopwright.scheduler.rules.placement import place_stages

RULES = (choose_algorithms, inline_stages, lay_out_copies, tile_packed_products, place_stages)
