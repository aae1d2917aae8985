"""Which element-wise stages are stored at all, and in what order."""

from __future__ import annotations

from loopwright.compute_dag import Axis, Expr, Load
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.algorithms.rewrites import slides
from loopwright.loop_state.definition import Definition
from loopwright.scheduler.rules.context import RuleContext, long_axes, table_axes

_MAX_NODES = 300  # of a body that is inlined further
_CHEAP = 2  # operations that cost no more than the store and the load that they save


def inline_stages(context: RuleContext) -> None:
    constants = context.constants()
    for name in context.schedule.stages:
        definition = context.definition(name)
        if definition.reduction or definition.role not in ("compute", "copy"):
            continue
        if (
            not context.is_output(name)
            and context.is_free(name)
            and _inlines(context, definition, constants)
        ):
            context.schedule = context.schedule.inline(name)


def _inlines(context: RuleContext, definition: Definition, constants: set[str]) -> bool:
    name, term = definition.name, definition.term
    readers = context.readers(name)
    if any(not context.is_free(reader.name) for reader in readers):
        return False
    nodes = context.remember(("nodes", definition), lambda: sum(1 for _ in term.walk()))
    copies = sum(len(reader.reads[name]) for reader in readers)
    if nodes * min(copies, 4) > _MAX_NODES:
        return False
    if not term.reads:
        return context.cost(definition) <= _CHEAP or _read_once(definition, readers)
    view = _view_of(term)
    if view is not None and all(map(_is_affine, view.args)):
        return True
    if name in constants and any(reader.name not in constants for reader in readers):
        return False  # stored, it is computed when the kernel is built
    contracted = any(context.reuses(reader.name) for reader in readers)
    if _read_once(definition, readers) and not contracted:
        return True
    if context.cost(definition) > 4 * _CHEAP:
        return False
    default = _pays_to_repeat(context, definition, readers, contracted)
    return context.about(name).switch("inline", "location", default, promising=not contracted)


def _pays_to_repeat(
    context: RuleContext, definition: Definition, readers: list[Definition], contracted: bool
) -> bool:
    """Whether computing a stage again at every read is likely to beat storing it."""
    name, term, cost = definition.name, definition.term, context.cost(definition)
    if readers[0].role == "winograd_inputs":
        in_lanes = readers[0].axes[-1] in readers[0].reads[name][0].args[-1].vars
        return cost == 0 and in_lanes and not _transposes(context, definition, term.loads()[0])
    if contracted:
        return False
    if is_op(term, "where"):
        # Padding for a window: a test that a whole vector shares costs less than a copy.
        return cost == 0 and term.args[0].vars.isdisjoint(definition.axes[-1:])
    wide = sum(len(long_axes(definition.axes)) <= _rank(load) for load in term.loads())
    uses = sum(context.points(r) * len(r.reads[name]) for r in readers) / context.points(definition)
    return _view_of(term) is None and cost <= _CHEAP and wide <= 1 and uses <= 3


def _transposes(context: RuleContext, definition: Definition, load: Load) -> bool:
    return any(context.stride(load, axis) > 1 for axis in long_axes(definition.axes)[-1:])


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
        if any(table_axes(context, reader) for reader in context.readers(name)):
            continue  # its reader decides
        axes = long_axes(definition.axes)
        loads = [x for x in definition.loads if all(axis in x.vars for axis in axes)]
        if (
            context.is_output(name)
            or not loads
            or not context.is_free(name)
            or context.stage(name).layout
        ):
            continue
        order = sorted(axes, key=lambda axis: -context.stride(loads[0], axis))
        if (
            any(a is not b for a, b in zip(order, axes, strict=True))
            and context.stride(loads[0], order[-1]) == 1
        ):
            units = [axis.name for axis in definition.axes if axis not in set(axes)]
            context.schedule = context.schedule.store_as(
                name, *units, *(axis.name for axis in order)
            )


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
    if not context.is_stage(name) or context.is_output(name) or len(context.readers(name)) > 1:
        return None
    places = [place for place, position in enumerate(load.args) if axis in position.vars]
    if len(places) != 1 or not context.is_free(name):
        return None
    parts = index.split_by(load.args[places[0]], axis)
    return places[0] if parts is not None and parts[0] is index.ONE else None
