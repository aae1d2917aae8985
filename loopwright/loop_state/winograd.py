"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), as a rewrite of a convolution.

    U = G g G'      the filters, transformed; done once where they are constant
    V = B' d B      each (m + 2)-square tile of the input, transformed
    M = sum(U * V)  over the channels: one matmul for each of the (m + 2)^2 points
    Y = A' M A      an m-square tile of the output

Each transform is one expression that selects on its position in the tile. With those two loops
unrolled the selections vanish, and the passes along rows are shared between outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Load, Op, index, scalar
from loopwright.compute_dag.rewrite import substitute
from loopwright.errors import ScheduleError
from loopwright.loop_state.algorithm import factors_of
from loopwright.loop_state.definition import Definition, named_axes, without_unit_axes

Transform = Callable[[Sequence[Expr]], list[Expr]]


class Convolution(NamedTuple):
    """`sum(image[..., row + tap_row, ..., column + tap_column, ...] * filters[...])`."""

    image: Load
    filters: Load
    positions: tuple[Axis, Axis]
    taps: tuple[Axis, Axis]


@lru_cache(256)
def match_convolution(definition: Definition) -> Convolution | None:
    """Recognise a 3x3 window that slides by one, from the access pattern alone."""
    sides = factors_of(definition)
    if sides is None or definition.dtype not in ("float32", "float64"):
        return None
    if not all(axis.extent.lo > 0 for axis in definition.reduce_axes):
        return None
    for image, filters in (sides, sides[::-1]):
        if not isinstance(image, Load) or not isinstance(filters, Load):
            return None
        windows = [w for e in image.args if (w := _window(e, image, filters)) is not None]
        if len(windows) >= 2 and not any(e.reads for e in image.args + filters.args):
            (row, tap_row), (column, tap_column) = windows[-2:]
            return Convolution(image, filters, (row, column), (tap_row, tap_column))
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


def _fma(a: Expr, factor: float, b: Expr) -> Expr:
    return Op("fma", (a, Const(factor, a.dtype), b), a.dtype)


def _filter_2(g: Sequence[Expr]) -> list[Expr]:
    ends = g[0] + g[2]
    return [g[0], (ends + g[1]) / 2, (ends - g[1]) / 2, g[2]]


def _input_2(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _output_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


# F(4, 3) interpolates at 0, 1, -1, 2, -2 and infinity.
def _filter_4(g: Sequence[Expr]) -> list[Expr]:
    near, far = g[0] + g[2], _fma(g[2], 4, g[0])
    rising, falling = _fma(g[1], 2, far), _fma(g[1], -2, far)
    return [g[0] / 4, (near + g[1]) / -6, (near - g[1]) / -6, rising / 24, falling / 24, g[2]]


def _input_4(d: Sequence[Expr]) -> list[Expr]:
    even, odd = _fma(d[2], -4, d[4]), _fma(d[1], -4, d[3])
    even_step, odd_step = d[4] - d[2], d[3] - d[1]
    return [
        _fma(d[0], 4, _fma(d[2], -5, d[4])),
        even + odd,
        even - odd,
        _fma(odd_step, 2, even_step),
        _fma(odd_step, -2, even_step),
        _fma(d[1], 4, _fma(d[3], -5, d[5])),
    ]


def _output_4(m: Sequence[Expr]) -> list[Expr]:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        _fma(far_gap, 2, near_gap),
        _fma(far_sum, 4, near_sum),
        _fma(far_gap, 8, near_gap) + m[5],
    ]


_TRANSFORMS: dict[int, tuple[Transform, Transform, Transform]] = {
    2: (_filter_2, _input_2, _output_2),
    4: (_filter_4, _input_4, _output_4),
}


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
    name: str,
    role: str,
    axes: Sequence[Axis],
    term: Expr,
    reduce_axes: Sequence[Axis] = (),
) -> Definition:
    """A definition over fresh axes in place of the given ones."""
    own, reduced = named_axes(
        [(a.name, a.extent) for a in axes], [(a.name, a.extent) for a in reduce_axes]
    )
    term = substitute(term, dict(zip((*axes, *reduce_axes), own + reduced, strict=True)))
    term = without_unit_axes(term, own + reduced)
    return Definition(name, own, term, reduced, "sum" if reduced else None, f"winograd_{role}")


@lru_cache(256)
def transformed(definition: Definition, m: int, names: tuple[str, ...]) -> tuple[Definition, ...]:
    """U, V, M and Y under these names, then the convolution itself as a view of Y."""
    found = match_convolution(definition)
    if found is None:
        raise ScheduleError(f"{definition.name} is not a float 3x3 convolution with stride 1")
    if m not in _TRANSFORMS:
        raise ScheduleError(f"Winograd's output tile is 2 or 4, not {m}")
    on_filters, on_inputs, on_outputs = _TRANSFORMS[m]
    image, filters, positions, taps = found
    others = [a for a in definition.axes if a not in set(positions)]
    batch = [a for a in others if a not in filters.vars]
    groups = [a for a in others if a in filters.vars and a in image.vars]
    features = [a for a in others if a in filters.vars and a not in image.vars]
    channels = [a for a in definition.reduce_axes if a not in set(taps)]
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
        return scalar.where(scalar.all_of(inside), substitute(image, values), 0)

    def tap(r: int, c: int) -> Expr:
        return substitute(filters, dict(zip(taps, (r, c), strict=True)))

    u_axes, v_axes = [a, b, *groups, *channels, *features], [tile, a, b, *groups, *channels]
    u = _stage(names[0], "filters", u_axes, _both_ways(on_filters, 3, tap, a, b))
    v = _stage(names[1], "inputs", v_axes, _both_ways(on_inputs, m + 2, pixel, a, b))
    kept = [*groups, *features]
    products = _stage(
        names[2], "products", [tile, a, b, *kept], v.at(*v_axes) * u.at(*u_axes), channels
    )
    entry = _both_ways(
        on_outputs, m + 2, lambda r, c: products.at(tile, Const(r), Const(c), *kept), y, x
    )
    tiles = _stage(names[3], "outputs", [tile, y, x, *kept], entry)
    which = index.flat_offset([*batch, *(p // m for p in positions)], grid)
    view = without_unit_axes(tiles.at(which, *(p % m for p in positions), *kept), definition.axes)
    return u, v, products, tiles, Definition(definition.name, definition.axes, view, role="copy")
