"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), as a rewrite of a convolution.

    U = G g G'      the filters, transformed; done once where they are constant
    V = B' d B      each (m + 2)-square tile of the input, transformed
    M = sum(U * V)  over the channels: one matmul for each of the (m + 2)^2 points
    Y = A' M A      an m-square tile of the output

Each transform is one expression that selects on its position in the tile. With those two loops
unrolled the selections vanish, and the passes along rows are shared between outputs.

Each float in Y is `watch`ed: if one is not finite, the kernel runs again without Winograd.
For 8-bit integers, U and V hold two channels in each word, and M takes integer dot products.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Load, Op
from loopwright.compute_dag.access import summed_factors
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE, ITEM_BYTES
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.errors import ScheduleError
from loopwright.loop_state.algorithms import winograd_transforms as transforms
from loopwright.loop_state.algorithms.dot_product import narrow_operands
from loopwright.loop_state.algorithms.winograd_transforms import Transform
from loopwright.loop_state.definition import Definition, named_axes, without_unit_axes


class Convolution(NamedTuple):
    """`sum(image[..., row + tap_row, ..., column + tap_column, ...] * filters[...])`."""

    image: Load
    filters: Load
    positions: tuple[Axis, Axis]
    taps: tuple[Axis, Axis]


@lru_cache(256)
def match_convolution(definition: Definition) -> Convolution | None:
    """Recognise a 3x3 window that slides by one, from the access pattern alone."""
    floats = definition.dtype in ("float32", "float64")
    sides = summed_factors(definition) if floats else narrow_operands(definition)
    if sides is None or not (floats or all(ITEM_BYTES[side.dtype] == 1 for side in sides)):
        return None
    if not all(axis.extent.lo > 0 for axis in definition.reduce_axes):
        return None
    for image, filters in (sides, sides[::-1]):
        if not isinstance(image, Load) or not isinstance(filters, Load):
            return None
        windows = [w for e in image.args if (w := _window(e, image, filters)) is not None]
        if len(windows) >= 2 and not any(e.reads for e in image.args + filters.args):
            (row, tap_row), (column, tap_column) = windows[-2:]
            found = Convolution(image, filters, (row, column), (tap_row, tap_column))
            return found if floats or _paired_axis(definition, found) is not None else None
    return None


def _window(position: Expr, image: Load, filters: Load) -> tuple[Axis, Axis] | None:
    terms, _ = index.terms_of(position)
    axes = sorted((t for t in terms if isinstance(t, Axis)), key=lambda axis: axis.reduces)
    if len(axes) != 2 or list(terms.values()) != [1, 1]:
        return None
    slide, tap = axes
    alone = all(sum(axis in e.vars for e in image.args) == 1 for axis in axes)
    fits = not slide.reduces and tap.reduces and tap.extent is Const(3)
    return (slide, tap) if alone and fits and slide not in filters.vars else None


def _paired_axis(definition: Definition, found: Convolution) -> Axis | None:
    """The channels that 8-bit operands take two at a time."""
    shared = found.image.vars & found.filters.vars
    channels = [a for a in definition.reduce_axes if a in shared and a not in set(found.taps)]
    return max(channels, key=lambda axis: axis.extent.lo, default=None)


def tiles_of(definition: Definition) -> tuple[int, ...]:
    """The tile sizes that a convolution allows; for integers, only those that are exact."""
    if (found := match_convolution(definition)) is None:
        return ()
    if definition.dtype in FLOATS:
        return transforms.TILES
    terms = math.prod(axis.extent.hi for axis in definition.reduce_axes)
    largest = math.prod(max(map(abs, INTEGER_RANGE[x.dtype])) for x in (found.image, found.filters))
    return tuple(m for m in transforms.TILES if terms * largest < transforms.exact_below(m))


def _in_pairs(load: Load, axis: Axis, half: Axis) -> Expr:
    """low + high * 2^16, of a channel from each half. Transforms are linear, so they treat both."""
    later = half + half.extent
    high = scalar.where(later < axis.extent, substitute(load, {axis: later}), 0)
    return substitute(load, {axis: half}).astype("int32") + (high.astype("int32") << 16)


def _as_word(pair: Expr) -> Expr:
    """Two int16 side by side: a negative low half returns what it borrowed from the high one."""
    return pair + ((pair & 0x8000) << 1)


def _both_ways(
    transform: Transform, size: int, element: Callable[[int, int], Expr], row: Axis, column: Axis
) -> Expr:
    """Entry (row, column) of the transform applied down the columns and then along the rows."""
    columns = [transform([element(r, c) for r in range(size)]) for c in range(size)]
    return _pick(column, transform([_pick(row, values) for values in columns]))


def _pick(position: Axis, values: list[Expr]) -> Expr:
    result = values[-1]
    for place in reversed(range(len(values) - 1)):
        result = scalar.where(position == place, values[place], result)
    return result


def _stage(
    name: str, role: str, axes: Sequence[Axis], term: Expr, reduce_axes: Sequence[Axis] = ()
) -> Definition:
    """A definition over fresh axes in place of the given ones."""
    own, reduced = named_axes(
        [(a.name, a.extent) for a in axes], [(a.name, a.extent) for a in reduce_axes]
    )
    term = substitute(term, dict(zip((*axes, *reduce_axes), own + reduced, strict=True)))
    term = without_unit_axes(term, own + reduced)
    return Definition(name, own, term, reduced, "sum" if reduced else None, f"winograd_{role}")


def _checked(definition: Definition, m: int) -> Convolution:
    if (found := match_convolution(definition)) is None:
        raise ScheduleError(
            f"{definition.name} is not a float 3x3 convolution with stride 1, "
            "nor one of 8-bit integers that sums over channels"
        )
    if m not in transforms.TILES:
        raise ScheduleError(f"Winograd's output tile is 2 or 4, not {m}")
    if m not in tiles_of(definition):
        raise ScheduleError(f"{definition.name} has too many channels for F({m}, 3) to be exact")
    return found


def _operands(definition: Definition, found: Convolution) -> tuple[list[Axis], Expr, Expr]:
    """The axes that the products are summed over, and the image and the filters along them."""
    channels = [a for a in definition.reduce_axes if a not in set(found.taps)]
    if definition.dtype in FLOATS:
        return channels, found.image, found.filters
    paired = _paired_axis(definition, found)
    assert paired is not None
    half = Axis(paired.name, index.ceildiv(paired.extent, 2), reduces=True)
    image, filters = (_in_pairs(load, paired, half) for load in (found.image, found.filters))
    return [half if axis is paired else axis for axis in channels], image, filters


@lru_cache(256)
def transformed(definition: Definition, m: int, names: tuple[str, ...]) -> tuple[Definition, ...]:
    """The stages for filters, inputs, products and outputs, then the result as a view."""
    image, filters, positions, taps = found = _checked(definition, m)
    others = [a for a in definition.axes if a not in set(positions)]
    batch = [a for a in others if a not in filters.vars]
    groups = [a for a in others if a in filters.vars and a in image.vars]
    features = [a for a in others if a in filters.vars and a not in image.vars]
    channels, pixels, weights = _operands(definition, found)
    floats = definition.dtype in FLOATS
    on_filters, on_inputs, on_outputs = (
        transforms.for_floats(m) if floats else transforms.for_integers(m)
    )
    grid = [*(a.extent for a in batch), *(index.ceildiv(p.extent, m) for p in positions)]
    tile = Axis("tile", index.product(grid), serial=-1)
    a, b = Axis("a", m + 2, serial=-1), Axis("b", m + 2, serial=-1)
    y, x = Axis("y", m, serial=-1), Axis("x", m, serial=-1)
    *outer, top, left = index.unflatten(tile, grid)

    def pixel(r: int, c: int) -> Expr:
        at = (top * m + r, left * m + c)
        inside = [at[i] < positions[i].extent + 2 for i in range(2) if (r, c)[i] > 2]
        # The window's index is a plain sum, so the whole offset can stand for its first part.
        places = (*outer, *at, index.ZERO, index.ZERO)
        values = dict(zip((*batch, *positions, *taps), places, strict=True))
        return scalar.where(scalar.all_of(inside), substitute(pixels, values), 0)

    def tap(r: int, c: int) -> Expr:
        return substitute(weights, dict(zip(taps, (r, c), strict=True)))

    def operand(transform: Transform, size: int, element: Callable[[int, int], Expr]) -> Expr:
        value = _both_ways(transform, size, element, a, b)
        return value if floats else _as_word(value)

    u_axes, v_axes = [a, b, *groups, *channels, *features], [tile, a, b, *groups, *channels]
    u = _stage(names[0], "filters", u_axes, operand(on_filters, 3, tap))
    v = _stage(names[1], "inputs", v_axes, operand(on_inputs, m + 2, pixel))
    kept = [*groups, *features]
    sides = v.at(*v_axes), u.at(*u_axes)
    term = sides[0] * sides[1] if floats else Op("dot_i16", sides, "int32")
    products = _stage(names[2], "products", [tile, a, b, *kept], term, channels)
    entry = _both_ways(
        on_outputs, m + 2, lambda r, c: products.at(tile, Const(r), Const(c), *kept), y, x
    )
    entry = Op("watch", (entry,), entry.dtype) if floats else transforms.unscaled(m, entry)
    tiles = _stage(names[3], "outputs", [tile, y, x, *kept], entry)
    which = index.flat_offset([*batch, *(p // m for p in positions)], grid)
    view = without_unit_axes(tiles.at(which, *(p % m for p in positions), *kept), definition.axes)
    return u, v, products, tiles, Definition(definition.name, definition.axes, view, role="copy")
