"""Which element-wise stages are stored at all, and in what order."""

from loopwright.compute_dag import Axis, Expr, Load
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.algorithms.rewrites import slides
from loopwright.loop_state.definition import Definition
from loopwright.scheduler.rules.context import RuleContext, table_axes

_MAX_NODES = 300  # of a body that is inlined further
_CHEAP = 2  # operations that cost no more than the store and the load that they save


def inline_stages(context: RuleContext) -> None:
    constants = context.constants()
    for name in context.schedule.stages:
        definition = context.definition(name)
        if definition.reduction or definition.role not in ("compute", "copy"):
            continue
        if context.access.is_output(name) or not context.is_free(name):
            continue
        if reason := _why_inline(context, definition, constants):
            context.fired("inline", name, reason)
            context.schedule = context.schedule.inline(name)


def can_substitute(context: RuleContext, definition: Definition, max_nodes: int) -> bool:
    """Whether the stage's consumers are still unscheduled, and would not grow too large."""
    readers = context.consumers(definition.name)
    nodes = context.remember(("nodes", definition), lambda: sum(1 for _ in definition.term.walk()))
    copies = sum(len(reader.reads[definition.name]) for reader in readers)
    return nodes * min(copies, 4) <= max_nodes and all(context.is_free(r.name) for r in readers)


def _why_inline(context: RuleContext, definition: Definition, constants: set[str]) -> str | None:
    """The reason to inline a stage, or None if it is to be stored."""
    if not can_substitute(context, definition, _MAX_NODES):
        return None
    name, access, view = definition.name, context.access, _view_of(definition.term)
    readers, cost = context.consumers(name), context.inlining_cost(name)
    if not definition.term.reads:
        return "it reads nothing" if cost <= _CHEAP or _read_once(definition, readers) else None
    if view is not None and access.is_strictly_inlineable(name):
        return "it is a strictly inlineable copy"
    if view is not None and all(map(_is_affine, view.args)):
        return "it is a strided view"
    if name in constants and any(reader.name not in constants for reader in readers):
        return None  # stored, it is computed when the kernel is built
    contracted = any(access.is_contraction(reader.name) for reader in readers)
    if _read_once(definition, readers) and not contracted:
        return "its one consumer reads each element once"
    if cost > 4 * _CHEAP:
        return None
    default = _pays_to_repeat(context, definition, readers, contracted)
    chosen = context.about(name).switch("inline", "location", default, promising=not contracted)
    return f"each read repeats only {cost} operations" if chosen else None


def _pays_to_repeat(
    context: RuleContext, definition: Definition, readers: list[Definition], contracted: bool
) -> bool:
    """Whether computing a stage again at every read is likely to beat storing it."""
    name, term, cost = definition.name, definition.term, context.inlining_cost(definition.name)
    if readers[0].role == "winograd_inputs":
        in_lanes = readers[0].axes[-1] in readers[0].reads[name][0].args[-1].vars
        strides = [context.stride(term.loads()[0], a) for a in long_axes(definition.axes)[-1:]]
        return cost == 0 and in_lanes and max(strides, default=0) <= 1
    if contracted:
        return False
    if is_op(term, "where"):
        # Padding for a window: a test that a whole vector shares costs less than a copy.
        return cost == 0 and term.args[0].vars.isdisjoint(definition.axes[-1:])
    wide = sum(len(long_axes(definition.axes)) <= _rank(load) for load in term.loads())
    uses = sum(context.points(r) * len(r.reads[name]) for r in readers) / context.points(definition)
    return _view_of(term) is None and cost <= _CHEAP and wide <= 1 and uses <= 3


def _read_once(definition: Definition, readers: list[Definition]) -> bool:
    """Whether inlining repeats no work, at any size: one read, at an index that never recurs."""
    if len(readers) != 1 or len(loads := readers[0].reads[definition.name]) != 1:
        return False
    axes = long_axes(tuple(readers[0].all_axes.values()))
    return all(axis in loads[0].vars for axis in axes) and not any(map(slides, loads[0].args))


def _view_of(term: Expr) -> Load | None:
    while is_op(term, "cast"):
        term = term.args[0]
    return term if isinstance(term, Load) else None


def _is_affine(position: Expr) -> bool:
    atoms = [atom for term in index.terms_of(position)[0] for atom in index.factors_of(term)]
    return not position.reads and all(isinstance(a, Axis) or not _rank(a) for a in atoms)


def _rank(e: Expr) -> int:
    return sum(isinstance(var, Axis) for var in e.vars)


def lay_out_copies(context: RuleContext) -> None:
    """A stored stage follows the layout of what it reads, so that neither side is transposed."""
    for name in context.schedule.stages:
        definition = context.definition(name)
        if definition.reduction or definition.role not in ("compute", "words"):
            continue
        if any(table_axes(context, reader) for reader in context.consumers(name)):
            continue  # its reader decides
        axes = long_axes(definition.axes)
        loads = [x for x in definition.loads if all(axis in x.vars for axis in axes)]
        fixed = context.access.is_output(name) or context.stage(name).layout
        if fixed or not loads or not context.is_free(name):
            continue
        order = sorted(axes, key=lambda axis: -context.stride(loads[0], axis))
        names = [axis.name for axis in order]
        if names != [axis.name for axis in axes] and context.stride(loads[0], order[-1]) == 1:
            units = [axis.name for axis in definition.axes if axis not in set(axes)]
            context.fired("store as", name, f"{loads[0].source.name} lies in another order")
            context.schedule = context.schedule.store_as(name, *units, *names)


def make_innermost(context: RuleContext, load: Load, axis: Axis) -> bool:
    """Lay out the stage that `load` reads so that `axis` walks it by one element, if possible."""
    place = movable_dimension(context, load, axis)
    if place is None:
        return False
    stage = context.stage(load.source.name)
    order = [*(i for i in stage.storage_order if i != place), place]
    names = [stage.definition.axes[i].name for i in order]
    context.schedule = context.schedule.store_as(stage.name, *names, padding=stage.padding)
    return True


def movable_dimension(context: RuleContext, load: Load, axis: Axis) -> int | None:
    name = load.source.name
    if not context.is_stage(name) or context.access.is_output(name):
        return None
    places = [place for place, position in enumerate(load.args) if axis in position.vars]
    if len(places) != 1 or len(context.consumers(name)) > 1 or not context.is_free(name):
        return None
    parts = index.split_by(load.args[places[0]], axis)
    return places[0] if parts is not None and parts[0] is index.ONE else None
