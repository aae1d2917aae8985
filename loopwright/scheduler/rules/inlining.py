"""Which element-wise stages are stored at all, and in what order."""

from __future__ import annotations

from loopwright.compute_dag import Axis, Expr, Load
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.algorithms.rewrites import slides
from loopwright.loop_state.definition import Definition
from loopwright.scheduler.rules.context import Draft, long_axes, table_axes

_MAX_NODES = 300  # of a body that is inlined further
_CHEAP = 2  # operations that cost no more than the store and the load that they save


def inline_stages(draft: Draft) -> None:
    constants = draft.constants()
    for name in draft.schedule.stages:
        definition = draft.definition(name)
        if definition.reduction or definition.role not in ("compute", "copy"):
            continue
        if (
            not draft.is_output(name)
            and draft.is_free(name)
            and _inlines(draft, definition, constants)
        ):
            draft.schedule = draft.schedule.inline(name)


def _inlines(draft: Draft, definition: Definition, constants: set[str]) -> bool:
    name, term = definition.name, definition.term
    readers = draft.readers(name)
    if any(not draft.is_free(reader.name) for reader in readers):
        return False
    nodes = draft.remember(("nodes", definition), lambda: sum(1 for _ in term.walk()))
    copies = sum(len(reader.reads[name]) for reader in readers)
    if nodes * min(copies, 4) > _MAX_NODES:
        return False
    if not term.reads:
        return draft.cost(definition) <= _CHEAP or _read_once(definition, readers)
    view = _view_of(term)
    if view is not None and all(map(_is_affine, view.args)):
        return True
    if name in constants and any(reader.name not in constants for reader in readers):
        return False  # stored, it is computed when the kernel is built
    contracted = any(draft.reuses(reader.name) for reader in readers)
    if _read_once(definition, readers) and not contracted:
        return True
    if draft.cost(definition) > 4 * _CHEAP:
        return False
    default = _pays_to_repeat(draft, definition, readers, contracted)
    return draft.about(name).switch("inline", "location", default, promising=not contracted)


def _pays_to_repeat(
    draft: Draft, definition: Definition, readers: list[Definition], contracted: bool
) -> bool:
    """Whether computing a stage again at every read is likely to beat storing it."""
    name, term, cost = definition.name, definition.term, draft.cost(definition)
    if readers[0].role == "winograd_inputs":
        in_lanes = readers[0].axes[-1] in readers[0].reads[name][0].args[-1].vars
        return cost == 0 and in_lanes and not _transposes(draft, definition, term.loads()[0])
    if contracted:
        return False
    if is_op(term, "where"):
        # Padding for a window: a test that a whole vector shares costs less than a copy.
        return cost == 0 and term.args[0].vars.isdisjoint(definition.axes[-1:])
    wide = sum(len(long_axes(definition.axes)) <= _rank(load) for load in term.loads())
    uses = sum(draft.points(r) * len(r.reads[name]) for r in readers) / draft.points(definition)
    return _view_of(term) is None and cost <= _CHEAP and wide <= 1 and uses <= 3


def _transposes(draft: Draft, definition: Definition, load: Load) -> bool:
    return any(draft.stride(load, axis) > 1 for axis in long_axes(definition.axes)[-1:])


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


def lay_out_copies(draft: Draft) -> None:
    """A stored stage follows the layout of what it reads, so that neither side is transposed."""
    for name in draft.schedule.stages:
        definition = draft.definition(name)
        if definition.reduction or definition.role not in ("compute", "words"):
            continue
        if any(table_axes(draft, reader) for reader in draft.readers(name)):
            continue  # its reader decides
        axes = long_axes(definition.axes)
        loads = [x for x in definition.loads if all(axis in x.vars for axis in axes)]
        if (
            draft.is_output(name)
            or not loads
            or not draft.is_free(name)
            or draft.stage(name).layout
        ):
            continue
        order = sorted(axes, key=lambda axis: -draft.stride(loads[0], axis))
        if (
            any(a is not b for a, b in zip(order, axes, strict=True))
            and draft.stride(loads[0], order[-1]) == 1
        ):
            units = [axis.name for axis in definition.axes if axis not in set(axes)]
            draft.schedule = draft.schedule.store_as(name, *units, *(axis.name for axis in order))


def make_innermost(draft: Draft, load: Load, axis: Axis) -> bool:
    """Lay out the stage that `load` reads so that `axis` walks it by one element, if possible."""
    place = movable_dimension(draft, load, axis)
    if place is None:
        return False
    stage = draft.stage(load.source.name)
    order = [*(i for i in stage.storage_order if i != place), place]
    names = [stage.definition.axes[i].name for i in order]
    draft.schedule = draft.schedule.store_as(stage.name, *names, padding=stage.padding)
    return True


def movable_dimension(draft: Draft, load: Load, axis: Axis) -> int | None:
    name = load.source.name
    if not draft.is_stage(name) or draft.is_output(name) or len(draft.readers(name)) > 1:
        return None
    places = [place for place, position in enumerate(load.args) if axis in position.vars]
    if len(places) != 1 or not draft.is_free(name):
        return None
    parts = index.split_by(load.args[places[0]], axis)
    return places[0] if parts is not None and parts[0] is index.ONE else None
