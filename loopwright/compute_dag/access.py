"""How the tensors of a DAG read each other, which decides how they can be scheduled."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import Axis, Const, Expr, Reduce, is_op
from loopwright.compute_dag.tensor import Tensor
from loopwright.errors import InputError

Indices = tuple[Expr, ...]


def plain_axis(position: Expr) -> Axis | None:
    """The spatial axis that an index is, perhaps shifted by a constant."""
    terms, _ = index.terms_of(position)
    if len(terms) == 1:
        ((term, coefficient),) = terms.items()
        if coefficient == 1 and isinstance(term, Axis) and not term.reduces:
            return term
    return None


def is_simple(read: Indices) -> bool:
    return all(isinstance(i, Const) or plain_axis(i) is not None for i in read)


def is_cheap(body: Expr) -> bool:
    """Whether a body has no branch and no costly call."""
    return not any(is_op(node, "where", *scalar.COSTLY) for node in body.walk())


def reuses_data(axes: Sequence[Axis], reads: Iterable[Sequence[Indices]], reduces: bool) -> bool:
    """`reads` holds, for each input, the index tuples with which it is read."""
    long_axes = [axis for axis in axes if axis.extent.hi > 1]
    leaving_out = sum(
        any(all(axis not in i.vars for read in tuples for i in read) for axis in long_axes)
        for tuples in reads
    )
    return leaving_out >= (1 if reduces else 2)


def passes_through(position: Expr, axis: Axis) -> bool:
    return position is axis or (position is index.ZERO and axis.extent is index.ONE)


class AccessAnalyzer:
    """`read_from[a][b]` and `read_by[b][a]` list the index tuples with which a reads b."""

    def __init__(self, tensors: Sequence[Tensor], outputs: Collection[Tensor]) -> None:
        self.topo_order = list(tensors)
        self.read_from: dict[Tensor, dict[Tensor, list[Indices]]] = {t: {} for t in tensors}
        self.read_by: dict[Tensor, dict[Tensor, list[Indices]]] = {t: {} for t in tensors}
        self._outputs = set(outputs)
        for reader in tensors:
            for load in [] if reader.body is None else reader.body.loads():
                reads = self.read_from[reader].setdefault(load.source, [])
                reads.append(load.args)
                self.read_by[load.source][reader] = reads

    def _sources(self, tensor: Tensor) -> dict[Tensor, list[Indices]]:
        if tensor not in self.read_from:
            raise InputError(f"{tensor!r} is not a tensor of this DAG")
        return self.read_from[tensor]

    def _reads(self, tensor: Tensor) -> list[Indices]:
        return [read for reads in self._sources(tensor).values() for read in reads]

    def is_injective(self, tensor: Tensor) -> bool:
        """Each index of each read is a constant or a spatial axis, perhaps shifted."""
        return all(map(is_simple, self._reads(tensor)))

    def is_strictly_inlineable(self, tensor: Tensor) -> bool:
        """Injective, reading in axis order with no axis twice, with no branch or costly call."""
        if not self.is_injective(tensor) or tensor.body is None or tensor.reduce_axes:
            return False
        place_of = {axis: place for place, axis in enumerate(tensor.axes)}
        for read in self._reads(tensor):
            places = [place_of[axis] for axis in map(plain_axis, read) if axis is not None]
            if places != sorted(set(places)):
                return False
        return is_cheap(tensor.body)

    def needs_multi_level_tiling(self, tensor: Tensor) -> bool:
        """Two inputs each leave out a spatial axis, or one does and the body reduces."""
        reduces = isinstance(tensor.body, Reduce)
        return reuses_data(tensor.axes, self._sources(tensor).values(), reduces)

    def is_output(self, tensor: Tensor) -> bool:
        self._sources(tensor)
        return tensor in self._outputs

    def direct_producers(self, tensor: Tensor) -> set[Tensor]:
        return set(self._sources(tensor))

    def producers(self, tensor: Tensor, inlined: Collection[Tensor] = ()) -> set[Tensor]:
        return self._neighbours(tensor, self.read_from, inlined)

    def consumers(self, tensor: Tensor, inlined: Collection[Tensor] = ()) -> set[Tensor]:
        return self._neighbours(tensor, self.read_by, inlined)

    def _neighbours(
        self, start: Tensor, edges: Mapping[Tensor, Collection[Tensor]], inlined: Collection[Tensor]
    ) -> set[Tensor]:
        self._sources(start)
        seen: set[Tensor] = set()
        stack = [start]
        while stack:
            new = set(edges[stack.pop()]) - seen
            seen |= new
            stack += [tensor for tensor in new if tensor in inlined]
        return seen.difference(inlined)

    def num_common_outer_iterators(self, a: Tensor, b: Tensor) -> int:
        """Leading axes of equal extent that every read from a to b passes straight through."""
        self._sources(a), self._sources(b)
        common = {a: a.ndim}
        for reader in self.topo_order:
            counts = [
                min(common[source], _leading_axes(source, reader, read))
                for source, reads in self.read_from[reader].items()
                if source in common
                for read in reads
            ]
            if counts:
                common[reader] = min(counts)
        return common.get(b, 0)

    def elementwise_match(self, a: Tensor, b: Tensor) -> bool:
        """From a to b each tensor has one reader and one shape, and is read where it is written."""
        self._sources(a), self._sources(b)
        while a is not b:
            if len(self.read_by[a]) != 1:
                return False
            ((reader, reads),) = self.read_by[a].items()
            if reader.ndim != a.ndim or any(_leading_axes(a, reader, r) < a.ndim for r in reads):
                return False
            a = reader
        return True


def _leading_axes(source: Tensor, reader: Tensor, read: Indices) -> int:
    count = 0
    for extent, axis, position in zip(source.shape, reader.axes, read, strict=False):
        if index.as_index(extent) is not axis.extent or not passes_through(position, axis):
            break
        count += 1
    return count
