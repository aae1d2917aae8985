"""Words of a dot product whose parts already lie side by side in an input.

One load then fetches a whole word. If all the words are the input's own, in its order, their stage
is only another view of that memory, and takes no time.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from loopwright.compute_dag import Const, Expr, Extent, Load, Tensor
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.algorithms.dot_product import word_of
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.stage import Stage


class WordRead(NamedTuple):
    """`where(inside, words[offset], fill)`, with `words` the flat input seen as int32."""

    source: str
    offset: Expr
    inside: Expr
    fill: Expr


def word_read(definition: Definition, inputs: Mapping[str, Tensor]) -> WordRead | None:
    if definition.role != "words" or len(definition.reads) != 1:
        return None
    source = inputs.get(next(iter(definition.reads)))
    return None if source is None or source.constant else _word_read(definition, source.shape)


def is_view(stage: Stage, inputs: Mapping[str, Tensor]) -> bool:
    own = stage.definition
    if stage.layout or (read := word_read(own, inputs)) is None:
        return False
    pairs = zip(own.axes, own.shape, strict=True)
    in_order = index.flat_offset([index.ZERO if n == 1 else a for a, n in pairs], own.shape)
    return read.inside is scalar.TRUE and read.offset is in_order


@lru_cache(256)
def _word_read(definition: Definition, shape: tuple[Extent, ...]) -> WordRead | None:
    loads = definition.loads
    width, name = len(loads), loads[0].source.name
    if width * ITEM_BYTES[loads[0].dtype] != ITEM_BYTES["int32"]:
        return None
    guards = [
        n for n in definition.term.walk() if is_op(n, "where") and isinstance(n.args[1], Load)
    ]
    inside, _, fill = guards[0].args if guards else (scalar.TRUE, None, Const(0, loads[0].dtype))
    first, *others = (index.flat_offset(load.args, shape) for load in loads)
    adjacent = all(offset is first + place for place, offset in enumerate(others, 1))
    if not adjacent or first % width is not index.ZERO or first.reads or inside.reads or fill.reads:
        return None
    if (
        word_of([scalar.where(inside, load, fill) for load in loads], "int32")
        is not definition.term
    ):
        return None
    return WordRead(name, first // width, inside, word_of([fill] * width, "int32"))
