"""Rules that change how a reduction is computed: Winograd, dot products and rfactor."""

import math

from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import FLOATS, ITEM_BYTES
from loopwright.errors import ScheduleError
from loopwright.loop_state.algorithms.dot_product import narrow_operands
from loopwright.loop_state.algorithms.winograd import Convolution, match_convolution, tiles_of
from loopwright.loop_state.definition import Definition
from loopwright.lowering.math import has_dot_product
from loopwright.scheduler.rules.context import LATE_TILES, RuleContext, ceil_div
from loopwright.scheduler.rules.register_tiles import packable

_LONG_REDUCTION = 1 << 16
_FEW_WEIGHTS = 1 << 16
_DEEP = 1024


def choose_algorithms(context: RuleContext) -> None:
    for name in reversed(context.schedule.stages):
        definition = context.definition(name)
        if definition.reduction is None or not context.is_free(name) or context.stage(name).layout:
            continue
        if (
            context.options.winograd
            and name not in context.constants()
            and _winograd(context, name)
        ):
            continue
        if narrow_operands(definition) is not None:
            _dot_product(context, _with_unsigned_operand(context, name))
        else:
            _rfactor(context, name)


def _winograd(context: RuleContext, name: str) -> bool:
    definition = context.definition(name)
    convolution, options = match_convolution(definition), (0, *tiles_of(definition))
    usable = definition.dtype in FLOATS or has_dot_product("dot_i16", context.target)
    if convolution is None or not options[1:] or not usable:
        return False
    # Transformed, stored weights of 8 bits would take four to eight times their bytes.
    filters = convolution.filters.source.name
    late = definition.dtype not in FLOATS and filters in context.constants()
    late = late and context.elements(filters) > _FEW_WEIGHTS
    if late and not packable(context, definition, convolution.filters):
        return False
    cycles = {tile: _winograd_cycles(context, name, convolution, tile, late) for tile in options}
    ranked = sorted(cycles, key=cycles.__getitem__)
    close = [tile for tile in ranked if cycles[tile] < 2 * cycles[ranked[0]]]
    if tile := context.about(name)("winograd", "sketch", options, ranked[0], promising=close):
        context.fired("winograd", name, "it is a 3x3 convolution that tolerates the rounding")
        packed = _pack_filters(context, name, convolution) if late else None
        context.schedule = context.schedule.winograd(name, tile)
        if packed is not None:
            (transform,) = context.access.consumers(packed)
            context.late.add(transform)
    return bool(tile)


def _pack_filters(context: RuleContext, name: str, convolution: Convolution) -> str:
    """In panels, each of which a task transforms just before it multiplies by it."""
    definition, (image, filters, _, taps) = context.definition(name), convolution
    spatial = [axis for axis in definition.axes if axis in filters.vars]
    *outer, feature = sorted(spatial, key=lambda axis: axis not in image.vars)
    channels = [a for a in definition.reduce_axes if a in filters.vars and a not in set(taps)]
    layout = [axis.name for axis in (*outer, feature, *channels, *taps)]
    panel = feature.name, 2 * context.lanes(definition)
    context.schedule = context.schedule.pack(name, filters.source.name, [*layout, panel])
    return context.schedule.stages[context.schedule.stages.index(name) - 1]


def _winograd_cycles(
    context: RuleContext, name: str, convolution: Convolution, tile: int, late: bool
) -> float:
    """A rough estimate; a tile of 0 is the direct convolution. `late` filters are transformed at
    run time, once for every so many tiles."""
    definition = context.definition(name)
    image, filters, positions, taps = convolution
    window = {*positions, *taps}
    sizes = {a: context.size(a.extent) for a in definition.all_axes.values() if a not in window}
    side = max(tile, 1)
    tiles = math.prod(ceil_div(context.size(axis.extent), side) for axis in positions)
    points = (tile + 2) ** 2 if tile else 9
    weights = points * math.prod(n for a, n in sizes.items() if a in filters.vars)
    together = 1 if definition.dtype in FLOATS else 2 if tile else _widths(context, definition)[0]
    operations = points * tiles * math.prod(sizes.values()) / together
    if tile:
        inputs = math.prod(n for a, n in sizes.items() if a in image.vars)
        outputs = math.prod(n for a, n in sizes.items() if not a.reduces)
        channels = math.prod(n for a, n in sizes.items() if a.reduces)
        wasted_lanes = max(context.lanes(definition) / channels, 1)
        operations = operations * 1.1 + 14 * points * tiles * (inputs * wasted_lanes + outputs)
        if filters.source.name not in context.constants():
            operations += 40 * weights
        operations += late * 3 * weights * ceil_div(tiles, LATE_TILES)
    machine, nbytes = context.target.machine, weights * ITEM_BYTES[definition.dtype] / together
    nbytes = 9 * weights / points if late else nbytes
    instructions = operations / (context.lanes(definition) * context.threads)
    return machine.arithmetic_cycles(instructions) + machine.traffic_cycles(memory=nbytes)


def _widths(context: RuleContext, definition: Definition) -> list[int]:
    """How many of these narrow numbers the target can multiply and add at once; widest first."""
    kinds = sorted((x.dtype for x in narrow_operands(definition) or ()), reverse=True)
    instructions = {4: "dot_" + "_".join(f"{kind[0]}8" for kind in kinds), 2: "dot_i16"}
    if definition.dtype in FLOATS:
        instructions = {2: "dot_bf16"}
    elif "int16" in kinds:
        del instructions[4]
    return [width for width, op in instructions.items() if has_dot_product(op, context.target)]


def _with_unsigned_operand(context: RuleContext, name: str) -> str:
    """Lets a product of int8 values by int8 weights use VNNI; the stage that then contracts."""
    operands = narrow_operands(context.definition(name))
    assert operands is not None
    signed = all(load.dtype == "int8" for load in operands)
    weighted = operands[1].source.name in context.constants() and name not in context.constants()
    if not (signed and weighted and has_dot_product("dot_u8_i8", context.target)):
        return name
    if not context.access.is_contraction(name) or not context.access.matrix_axes(name):
        return name
    try:
        schedule = context.schedule.make_unsigned(name)
    except ScheduleError:
        return name
    context.fired("make unsigned", name, "the target multiplies unsigned by signed bytes")
    schedule.firings, shifted = (
        context.schedule.firings,
        schedule.stages[schedule.stages.index(name) - 1],
    )
    context.rename(name, shifted)
    context.schedule = schedule
    return shifted


def _dot_product(context: RuleContext, name: str) -> None:
    definition = context.definition(name)
    operands = narrow_operands(definition)
    assert operands is not None
    shared = [a for a in long_axes(definition.reduce_axes) if all(a in x.vars for x in operands)]
    # Words along a sliding axis would copy the operand once for every position of the window.
    alone = [a for a in shared if all(any(i is a for i in x.args) for x in operands)]
    if not alone or not context.access.is_contraction(name):
        return
    axis = max(alone, key=lambda a: context.size(a.extent))
    widths = _widths(context, definition)
    default = widths[0] if widths else 0
    options = [0, 2] if any(ITEM_BYTES[x.dtype] > 1 for x in operands) else [0, 2, 4]
    if width := context.about(name)("dot_product", "sketch", options, default, promising=widths):
        context.fired("dot product", name, "it is a contraction of narrow numbers")
        context.schedule = context.schedule.dot_product(name, axis.name, width)


def _rfactor(context: RuleContext, name: str) -> None:
    """A long reduction with too few results to share out is cut into parts for the threads."""
    definition = context.definition(name)
    axes = long_axes(definition.reduce_axes)
    results = context.elements(name)
    terms = context.points(definition) // results
    few = results < 4 * context.lanes(definition)
    # A few register tiles cannot keep every thread busy either, but only a timing can tell.
    alone = list(filter(context.access.is_contraction, context.schedule.stages)) == [name]
    deep = alone and context.threads > 1 and terms >= max(_DEEP, results // context.threads)
    if not axes or not (few or deep) or terms < 64:
        return
    worthwhile = terms >= _LONG_REDUCTION and results < 2 * context.threads
    decide, promising = context.about(name), terms >= _LONG_REDUCTION // 8
    if not decide.switch("rfactor", "sketch", worthwhile, promising):
        return
    outer, extent = axes[0], context.size(axes[0].extent)
    wanted = max(_LONG_REDUCTION // 8 * extent // terms if few else extent // context.threads, 1)
    factors = [f for f in (1 << n for n in range(18)) if f < extent or f == 1]
    exact = [f for f in factors if extent % f == 0 and f * 8 >= wanted] or factors
    nearest = min(exact, key=lambda f: abs(f - wanted))
    factor = decide("part", "tile", factors, nearest, ordered=True)
    context.fired("rfactor", name, f"it has {terms} terms for each of only {results} results")
    divided = context.schedule.split(name, outer.name, factor)
    context.schedule = divided.rfactor(name, f"{outer.name}.0")
