"""Products whose weights already lie in panels, so that nothing is packed.

Most are fields of 32-bit words, which the register tile decodes. A decoded vector serves all the
rows of the tile, which is therefore tall and narrow; a single row takes a whole panel, so as to
read memory in order.
"""

import math
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Load
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.definition import Definition
from loopwright.scheduler.rules.blocks import Blocks, Loops, block_size, open_blocks
from loopwright.scheduler.rules.context import RuleContext, ceil_div, is_dynamic
from loopwright.scheduler.rules.fusion import fused_reduction
from loopwright.scheduler.rules.maps import tile_map, whole

_ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12)
_MAX_COPIES = 192  # of the term, in the innermost loop
_TASKS_PER_THREAD = 4
_TASK_BYTES = 8 << 10, 128 << 10  # the least and the most weights in one task


class _Product(NamedTuple):
    name: str
    words: Load
    column: Axis
    rows: list[Axis]
    panel: int  # columns
    on_integers: bool


def tile_packed_products(context: RuleContext) -> None:
    for name in context.schedule.stages:
        if context.is_free(name) and (product := _match(context, context.definition(name))):
            source = product.words.source.name
            if product.words.dtype == "int32":
                context.fired("decode in registers", name, f"{source} holds codes")
            else:
                context.fired("read in place", name, f"{source} lies in panels")
            _schedule(context, product)


def _match(context: RuleContext, definition: Definition) -> _Product | None:
    """A float sum over words or panels that differ from column to column, but not by row."""
    if definition.reduction != "sum" or definition.dtype != "float32":
        return None
    nodes = list(definition.term.walk())
    axes = long_axes(definition.axes)
    for node in sorted(nodes, key=lambda node: isinstance(node, Load)):  # scales lie in panels too
        words = node.args[0] if is_op(node, "shr", "dot_u8_i8") else node
        if not isinstance(words, Load):
            continue
        if not (_is_in_panels(context, words) if words is node else words.dtype == "int32"):
            continue
        name, own = words.source.name, [axis for axis in axes if axis in words.vars]
        if context.is_stage(name) or len(own) != 1 or own[0] not in words.args[-1].vars:
            continue
        panel = context.schedule._shape_of(name)[-1]
        if isinstance(panel, int) and isinstance(own[0].extent, Const):
            rows = [axis for axis in axes if axis is not own[0]]
            on_integers = any(is_op(other, "dot_u8_i8") for other in nodes)
            return _Product(definition.name, words, own[0], rows, panel, on_integers)
    return None


def _is_in_panels(context: RuleContext, load: Load) -> bool:
    """Whether it reads a constant as [column // n, k, column % n], for a reduce axis k."""
    if len(load.args) != 3 or load.source.name not in context.constants():
        return False
    panel, k, lane = load.args
    by_term = isinstance(k, Axis) and k.reduces and k.extent.hi > 1
    return by_term and is_op(lane, "mod") and panel is lane.args[0] // lane.args[1]


def _schedule(context: RuleContext, product: _Product) -> None:
    name = product.name
    height, width = _register_tile(context, product)
    blocks = _blocks(context, product, height)
    operations = context.points(context.definition(name)) * 8
    if (epilogue := _epilogue(context, name)) is None:
        inner = open_blocks(context, name, blocks, operations).inner
    else:
        consumer, axes = epilogue
        context.fired("fuse epilogue", consumer, f"it matches {name} element by element")
        theirs = {axes[axis]: size for axis, size in blocks.items()}
        attach_point, loops = open_blocks(context, consumer, theirs, operations)
        tile_map(context, consumer, loops)
        if attach_point is not None:
            context.schedule = context.schedule.compute_at(name, *attach_point)
        inner = whole(context.definition(name))
    _tile(context, product, inner, height, width)


def _epilogue(context: RuleContext, name: str) -> tuple[str, dict[Axis, Axis]] | None:
    readers = context.consumers(name)
    if len(readers) != 1 or readers[0].reduction or not context.is_free(readers[0].name):
        return None
    found = fused_reduction(context, readers[0].name)
    return (readers[0].name, found[1]) if found is not None and found[0] == name else None


def _register_tile(context: RuleContext, product: _Product) -> tuple[int, int]:
    """Its rows and columns. The sums share the registers with a group's decoded codes."""
    decide, target = context.about(product.name), context.target
    lanes = context.lanes(context.definition(product.name))
    roomy = target.vector_registers >= 32
    if not product.on_integers:
        height, vectors = (8, 2) if roomy else (5, 2)
    else:
        height, vectors = (8, 1) if roomy else (4, 1)
    row = product.rows[-1] if product.rows else None
    count = 1 if row is None else context.size(row.extent)
    if row is None or not is_dynamic(row):
        height = ceil_div(count, ceil_div(count, height))
    options = [n for n in _ROWS if row is not None and n <= row.extent.hi]
    height = decide("rows", "tile", options, height, ordered=True, promising=[4, 6, 8])
    widths = [n * lanes for n in (1, 2, 4, 8) if n * lanes <= product.panel]
    default = product.panel if height == 1 else min(vectors * lanes, product.panel)
    return height, decide("width", "tile", widths, default, ordered=True, promising=widths)


def _blocks(context: RuleContext, product: _Product, height: int) -> Blocks:
    """A task is a few panels, by as many rows as stay in L2 meanwhile."""
    decide, column = context.about(product.name), product.column
    panels = ceil_div(context.size(column.extent), product.panel)
    panel_bytes = _panel_bytes(context, product)
    blocks: Blocks = dict.fromkeys(product.rows[:-1], 1)
    if product.rows:
        row, definition = product.rows[-1], context.definition(product.name)
        varying = {load.source.name for load in definition.loads if row in load.vars}
        count = math.prod(context.size(axis.extent) for axis in product.rows)
        row_bytes = max(4 * sum(map(context.elements, varying)) // count, 1)
        tiles = min(context.target.l2_bytes // 2 // row_bytes, 160) // height
        if panels < _TASKS_PER_THREAD * context.threads:
            tiles = min(tiles, 4)
        blocks[row] = block_size(context, decide, "task_rows", row, height, tiles)
    least, most = (ceil_div(size, panel_bytes) for size in _TASK_BYTES)
    wanted = max(min(panels // (_TASKS_PER_THREAD * context.threads), most, 8), least)
    blocks[column] = block_size(context, decide, "task_panels", column, product.panel, wanted)
    return blocks


def _panel_bytes(context: RuleContext, product: _Product) -> int:
    panels = ceil_div(context.size(product.column.extent), product.panel)
    return _weight_bytes(context, product) // panels


def _weight_bytes(context: RuleContext, product: _Product) -> int:
    return ITEM_BYTES[product.words.dtype] * context.elements(product.words.source.name)


def _tile(context: RuleContext, product: _Product, inner: Loops, height: int, width: int) -> None:
    """for columns: for rows: for the terms of the sum: the register tile."""
    name, definition = product.name, context.definition(product.name)
    decide, loops = context.about(name), dict(inner)
    registers: list[str] = []
    row = product.rows[-1] if product.rows else None

    def cut(loop: str, factor: int) -> tuple[list[str], str]:
        if context.stage(name).bounds()[loop] <= factor:
            return [], loop
        context.schedule = context.schedule.split(name, loop, factor)
        return [f"{loop}.0"], f"{loop}.1"

    panels, columns = cut(loops.pop(product.column), product.panel)
    slices, vector = cut(columns, width)
    row_tiles: list[str] = []
    if row in loops and height > 1:
        row_tiles, within_tile = cut(loops.pop(row), height)
        registers.append(within_tile)
    registers.append(vector)
    outer = [*panels, *slices, *(loops[axis] for axis in loops if not axis.reduces), *row_tiles]
    sums = [loops[axis] for axis in definition.reduce_axes]
    # Unrolled, the loops within a word shift by constants.
    within = [a for a in definition.reduce_axes if a not in product.words.vars]
    unrolled: list[Axis] = []
    for axis in reversed(within if len(within) < len(sums) else []):
        if height * math.prod(a.extent.hi for a in (axis, *unrolled)) <= _MAX_COPIES:
            unrolled.append(axis)
    rolled = [loops[axis] for axis in definition.reduce_axes if axis not in set(unrolled)]
    flat = [loops[axis] for axis in reversed(unrolled)] + registers
    schedule = context.schedule.reorder(name, *outer, *rolled, *flat)
    for loop in flat[:-1]:
        schedule = schedule.unroll(name, loop)
    context.schedule = schedule.vectorize(name, flat[-1])
    streaming = [loops[axis] for axis in definition.reduce_axes if axis in product.words.vars]
    if streaming and _weight_bytes(context, product) > context.target.l1_bytes:
        options = ("none", "1024", "4096", "panel")
        how = decide("prefetch", "prefetch", options, "panel", promising=options)
        if how != "none":
            ahead = 0 if how == "panel" else int(how)
            source = product.words.source.name
            context.schedule = context.schedule.prefetch(name, source, streaming[-1], ahead)
