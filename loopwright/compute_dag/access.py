"""How the tensors of a DAG read each other, which decides how they can be scheduled."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import Axis, Const, Expr, Extent, Load, Op, is_op
from loopwright.errors import InputError

Indices = tuple[Expr, ...]
T = TypeVar("T")

#: The analyzer's yes-or-no questions about one tensor, and how reports word them.
FLAGS = {
    "is_injective": "injective",
    "is_strictly_inlineable": "strictly inlineable",
    "needs_multi_level_tiling": "needs multi-level tiling",
    "is_output": "output",
}


class Computation(Protocol):
    """A tensor, or a stage's definition. An input has no term."""

    @property
    def shape(self) -> tuple[Extent, ...]: ...
    @property
    def axes(self) -> tuple[Axis, ...]: ...
    @property
    def term(self) -> Expr | None: ...
    @property
    def reduction(self) -> str | None: ...
    @property
    def loads(self) -> list[Load]: ...


class MatrixAxes(NamedTuple):
    """A contraction's spatial axes, seen as those of a batched matrix product."""

    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]  # these hold the result's innermost axis, unless `batch` does


class AccessAnalyzer(Generic[T]):
    """Answers the questions from which the sketch rules decide what to inline, tile and fuse.

    `dag.access` is asked about tensors, and `schedule.access` about the names of the current
    stages. `read_from[a][b]` and `read_by[b][a]` list the index tuples with which a reads b.
    """

    def __init__(self, tensors: Sequence[T], outputs: Collection[T]) -> None:
        self.topo_order = list(tensors)
        self.read_from: dict[T, dict[T, list[Indices]]] = {t: {} for t in tensors}
        self.read_by: dict[T, dict[T, list[Indices]]] = {t: {} for t in tensors}
        self._outputs = set(outputs)
        for reader in tensors:
            for load in self._computation(reader).loads:
                reads = self.read_from[reader].setdefault(self._source(load), [])
                reads.append(load.args)
                self.read_by[self._source(load)][reader] = reads

    def _computation(self, tensor: Any) -> Computation:
        return tensor  # type: ignore[no-any-return]

    def _source(self, load: Load) -> Any:
        return load.source

    def _get(self, tensor: T) -> Computation:
        if tensor not in self.read_from:
            raise InputError(f"{tensor!r} is not a tensor of this DAG")
        return self._computation(tensor)

    def is_injective(self, tensor: T) -> bool:
        """Each index of each read is a constant or a spatial axis, perhaps shifted."""
        indices = (i for load in self._get(tensor).loads for i in load.args)
        return all(isinstance(i, Const) or _plain_axis(i) is not None for i in indices)

    def is_strictly_inlineable(self, tensor: T) -> bool:
        """Injective, reading in axis order with no axis twice, with no branch or costly call."""
        own = self._get(tensor)
        if own.term is None or own.reduction or not self.is_injective(tensor):
            return False
        place_of = {axis: place for place, axis in enumerate(own.axes)}
        for load in own.loads:
            places = [place_of[axis] for axis in map(_plain_axis, load.args) if axis is not None]
            if places != sorted(set(places)):
                return False
        return not any(is_op(node, "where", *scalar.COSTLY) for node in own.term.walk())

    def needs_multi_level_tiling(self, tensor: T) -> bool:
        """Two inputs each leave out a spatial axis, or one read does and the body reduces."""
        return reuses_data(self._get(tensor))

    def factors(self, tensor: T) -> tuple[Expr, ...]:
        """The two factors, if the tensor is a sum of products; otherwise empty."""
        return summed_factors(self._get(tensor)) or ()

    def is_contraction(self, tensor: T) -> bool:
        """A sum of products of several reads that needs multi-level tiling, such as a matmul."""
        own = self._get(tensor)
        dots = own.reduction == "sum" and isinstance(own.term, Op) and "dot_" in own.term.op
        multiplies = dots or bool(self.factors(tensor))
        return multiplies and len(own.loads) > 1 and self.needs_multi_level_tiling(tensor)

    def matrix_axes(self, tensor: T) -> MatrixAxes | None:
        """None unless the tensor is a contraction in which each factor has an axis of its own."""
        factors = [x.vars for x in self.factors(tensor) if x.reads]
        if len(factors) != 2 or not self.is_contraction(tensor):
            return None
        axes, (a, b) = self._get(tensor).axes, factors
        rows = [axis for axis in axes if axis in a and axis not in b]
        columns = [axis for axis in axes if axis in b and axis not in a]
        if not rows or not columns:
            return None
        if long_axes(axes)[-1] in {*rows}:
            rows, columns = columns, rows
        return MatrixAxes([axis for axis in axes if (axis in a) == (axis in b)], rows, columns)

    def is_output(self, tensor: T) -> bool:
        self._get(tensor)
        return tensor in self._outputs

    def direct_producers(self, tensor: T) -> set[T]:
        return self.producers(tensor)

    def producers(self, tensor: T, inlined: Collection[T] = ()) -> set[T]:
        return self._neighbours(tensor, self.read_from, inlined)

    def consumers(self, tensor: T, inlined: Collection[T] = ()) -> set[T]:
        return self._neighbours(tensor, self.read_by, inlined)

    def _neighbours(
        self, start: T, edges: Mapping[T, Collection[T]], inlined: Collection[T]
    ) -> set[T]:
        self._get(start)
        seen: set[T] = set()
        stack = [start]
        while stack:
            new = set(edges[stack.pop()]) - seen
            seen |= new
            stack += [tensor for tensor in new if tensor in inlined]
        return seen.difference(inlined)

    def common_iterators(self, a: T, b: T, *, exclusive: bool = False) -> dict[Axis, Expr]:
        """The axes of a that all reads from a to b index by the same axis of b, or by a constant.

        These select the row of a that one row of b needs. With `exclusive`, an axis counts only
        if no other index of the same read mentions it.
        """
        self._get(a)
        common: dict[T, dict[Any, Any]] = {b: {axis: axis for axis in self._get(b).axes}}

        def meaning(reader: T, read: Indices, at: Expr) -> Expr | None:
            if exclusive and sum(at in other.vars for other in read) != 1:
                return None
            return at if isinstance(at, Const) else common[reader].get(at)

        for source in self.topo_order[self.topo_order.index(a) : self.topo_order.index(b)][::-1]:
            reads = [(r, x) for r, xs in self.read_by[source].items() if r in common for x in xs]
            if reads:
                axes = enumerate(self._get(source).axes)
                found = {own: {meaning(r, x, x[place]) for r, x in reads} for place, own in axes}
                agreed = (own for own, ats in found.items() if len(ats) == 1 and None not in ats)
                common[source] = {own: found[own].pop() for own in agreed}
        return common.get(a, {})

    def num_common_outer_iterators(self, a: T, b: T, *, any_order: bool = False) -> int:
        """Leading axes of equal extent that every read from a to b passes straight through.

        With `any_order`, the axes that pass through anywhere: reordering can make them outermost.
        """
        if any_order:
            return len({at for at in self.common_iterators(a, b).values() if isinstance(at, Axis)})
        self._get(b)
        common = {a: len(self._get(a).shape)}
        for reader in self.topo_order:
            counts = [
                min(common[source], _leading_axes(self._get(source), self._get(reader), read))
                for source, reads in self.read_from[reader].items()
                if source in common
                for read in reads
            ]
            if counts:
                common[reader] = min(counts)
        return common.get(b, 0)

    def elementwise_match(self, a: T, b: T, *, any_order: bool = False) -> bool:
        """From a to b each tensor has one reader and one shape, and is read where it is written.

        With `any_order`, a reader may permute the axes, and add or drop axes of extent 1.
        """
        self._get(a), self._get(b)
        while a != b:
            if len(self.read_by[a]) != 1:
                return False
            ((following, reads),) = self.read_by[a].items()
            source, reader = self._get(a), self._get(following)
            if any_order:
                matches = len(reads) == 1 and paired_axes(source, reader, reads[0]) is not None
            else:
                counts = {_leading_axes(source, reader, read) for read in reads}
                matches = counts == {len(source.shape)} == {len(reader.shape)}
            if not matches:
                return False
            a = following
        return True


def long_axes(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent is not index.ONE]


def summed_factors(own: Computation) -> tuple[Expr, ...] | None:
    term = own.term if own.reduction == "sum" else None
    return term.args if term is not None and is_op(term, "mul") else None


def reuses_data(own: Computation) -> bool:
    """Whether several results need the same input elements, so that tiling saves loads."""
    axes = {axis for axis in own.axes if axis.extent.hi > 1}
    if own.reduction:
        return any(not axes <= load.vars for load in own.loads)
    unused: dict[object, set[Axis]] = {}
    for load in own.loads:
        unused[load.source] = unused.get(load.source, axes) - load.vars
    return sum(map(bool, unused.values())) >= 2


def paired_axes(source: Computation, reader: Computation, read: Indices) -> dict[Axis, Axis] | None:
    """The reader's axis for each long axis of the source, if the read pairs off their elements."""
    pairs = [(a, at) for a, at in zip(source.axes, read, strict=False) if a.extent is not index.ONE]
    paired = {a: at for a, at in pairs if isinstance(at, Axis) and at.extent is a.extent}
    wanted = set(long_axes(reader.axes))
    complete = len(paired) == len(pairs) == len(wanted) and set(paired.values()) == wanted
    return paired if complete else None


def _plain_axis(position: Expr) -> Axis | None:
    """The spatial axis that an index is, perhaps shifted by a constant."""
    match list(index.terms_of(position)[0].items()):
        case [(Axis() as axis, 1)] if not axis.reduces:
            return axis
    return None


def _leading_axes(source: Computation, reader: Computation, read: Indices) -> int:
    count = 0
    for extent, axis, at in zip(source.shape, reader.axes, read, strict=False):
        passes = at is axis or (at is index.ZERO and axis.extent is index.ONE)
        if index.as_index(extent) is not axis.extent or not passes:
            break
        count += 1
    return count
