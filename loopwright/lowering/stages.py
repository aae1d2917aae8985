"""From a schedule's stages to loop IR: buffers, loops, and producers inside their attach points."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import cast

from loopwright.compute_dag import Expr, Extent, Load, Op
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.prover import proves, running
from loopwright.compute_dag.expr.rewrite import rebuild, substitute, transform
from loopwright.loop_state import Schedule
from loopwright.loop_state.algorithms.word_reads import word_read
from loopwright.loop_state.bounds import BoundLoop, BoundStage, infer_bounds
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.stage import enclosing
from loopwright.lowering.ir import Allocate, Block, Buffer, Store, guarded
from loopwright.lowering.prefetch import prefetches
from loopwright.lowering.tiles import LoopNest, plain_nest, reduction_nest
from loopwright.target import Target

_NESTED = 16  # stages whose allocations may all lie inside each other
#: Set when Winograd's algorithm meets a value that it would spread past its window.
SPOILED = Buffer("spoiled", "int32", ())


def storage_shape(own: BoundStage) -> tuple[Extent, ...]:
    shape = [own.regions[axis].size for axis in own.stage.storage_order]
    if shape:
        shape[-1] += own.stage.padding
    return tuple(map(index.as_extent, shape))


class NestBuilder:
    """`buffers` holds the inputs and outputs by name, and gains a buffer for each other stage."""

    reads_words = True  # whether it may load the parts of a dot product's word at once

    def __init__(self, schedule: Schedule, target: Target, buffers: Mapping[str, Buffer]) -> None:
        self.schedule, self.target = schedule, target
        self.bound = infer_bounds(schedule._stages)
        self.buffers = dict(buffers)
        self.external = set(buffers)
        self.watches = False  # whether any code that it has built may set SPOILED
        for name, own in self.bound.items():
            if name not in self.buffers:
                self.buffers[name] = Buffer(name, own.stage.definition.dtype, storage_shape(own))
        self._words: dict[str, Buffer] = {}  # inputs as int32, by the input's name
        self._views = schedule._views() if self.reads_words else set()

    def with_views(self, block: Block) -> Block:
        """The block that `compute` gave, with the views of inputs that it reads."""
        for source, view in self._words.items():
            block = (Allocate(view, block, view_of=self.buffers[source]),)
        return block

    def adopt(self, name: str, buffer: Buffer) -> None:
        """Keep a stage in a buffer that the caller provides."""
        self.buffers[name] = buffer
        self.external.add(name)

    def compute(self, names: Iterable[str], around: tuple[BoundLoop, ...], rest: Block) -> Block:
        """These stages in order, then `rest`, inside the allocations that they need."""
        listed = [name for name in names if name not in self._views]
        if len(listed) <= _NESTED:
            block = tuple(stmt for name in listed for stmt in self._stage(name, around))
            return self._allocate(listed, block + rest)
        # Only the stages that the second half reads live through both, so a long chain nests
        # its allocations to the logarithm of its length, and reuses their memory.
        first, second = listed[: len(listed) // 2], listed[len(listed) // 2 :]
        inside = set(first)
        lasting = [name for name in first if not self._read_only_within(name, inside)]
        held = [name for name in lasting if name not in self.external]
        self.external.update(held)
        block = self.compute(first, around, ()) + self.compute(second, around, rest)
        self.external.difference_update(held)
        return self._allocate(held, block)

    def _allocate(self, names: list[str], block: Block) -> Block:
        for name in reversed(names):
            if name not in self.external:
                block = (Allocate(self.buffers[name], block),)
        return block

    def _read_only_within(self, name: str, consumers: set[str]) -> bool:
        stages = self.schedule._stages
        return all(
            reader.name in consumers
            or any(attach_point.stage in consumers for attach_point in enclosing(stages, reader))
            for reader in self.schedule._readers(name)
        )

    def _stage(self, name: str, around: tuple[BoundLoop, ...]) -> Block:
        own = self.bound[name]
        stage, definition = own.stage, own.stage.definition
        shapes = tuple(self.schedule._shape_of(source) for source in definition.reads)
        term = self._whole_words(definition) if self.reads_words else None
        term = with_selects(definition, shapes) if term is None else term
        term = transform(substitute(term, own.values), self._placed)
        element = self._element(definition.at(*(own.values[axis] for axis in definition.axes)))
        points = {other: b.stage.attach_point for other, b in self.bound.items()}
        attached = [[n for n, at in points.items() if at == (name, x.name)] for x in stage.loops]

        def enter(place: int, body: Block) -> Block:
            loops = around + own.loops[: place + 1]
            hints: Block = ()
            for source, loop, ahead in stage.prefetches:
                if loop == stage.loops[place].name and self._is_whole(source):
                    read = next((x for x in term.loads() if x.source is self.buffers[source]), None)
                    hints += prefetches(read, loops, ahead) if read is not None else ()
            return hints + self.compute(attached[place], loops, body)

        attached_until = max((i + 1 for i, names in enumerate(attached) if names), default=0)
        nest = LoopNest(own.loops, enter, attached_until)
        store = Store(element.source, element.args, term)
        if definition.reduction is None:
            return guarded(own.guard, plain_nest(nest, store))
        padded = {
            self.buffers[n] for n, b in self.bound.items() if b.stage.definition.role == "pack"
        }
        block = reduction_nest(nest, store, definition, padded, self.target)
        return guarded(own.guard, block)

    def _whole_words(self, definition: Definition) -> Expr | None:
        """The term of a stage of words with one load for each, if their parts are neighbours."""
        if (read := word_read(definition, self.schedule._inputs)) is None:
            return None
        if read.source not in self._words:
            count = index.as_extent(index.as_index(self.buffers[read.source].nbytes) // 4)
            self._words[read.source] = Buffer(f"{read.source}.words", "int32", (count,))
        return scalar.where(read.inside, self._words[read.source][read.offset], read.fill)

    def _placed(self, node: Expr) -> Expr:
        if is_op(node, "watch"):
            self.watches = True
            return Op("watch", (node.args[0], SPOILED[()]), node.dtype)
        return self._element(node) if isinstance(node, Load) else node

    def _is_whole(self, name: str) -> bool:
        """Whether a source is complete before it is read. If not, it is still in the cache."""
        return name not in self.bound or self.bound[name].stage.attach_point is None

    def _element(self, load: Load) -> Load:
        """The place in its buffer of an element of an input or a stage."""
        if isinstance(load.source, Buffer):
            return load
        if (name := load.source.name) in self._views:
            definition = self.bound[name].stage.definition
            at = dict(zip(definition.axes, load.args, strict=True))
            word = self._whole_words(definition)
            assert word is not None
            return cast(Load, substitute(word, at))
        if name not in self.bound:
            return Load(self.buffers[name], load.args)
        own = self.bound[name]
        local = [load.args[axis] - own.regions[axis].start for axis in own.stage.storage_order]
        return Load(self.buffers[name], tuple(local))


@lru_cache(1024)
def with_selects(definition: Definition, shapes: tuple[tuple[Extent, ...], ...]) -> Expr:
    """Turn each `where` whose sides are always safe to evaluate into a plain "select"."""
    shape_of = dict(zip(definition.reads, shapes, strict=True))
    nodes = list(definition.term.walk())
    if not any(is_op(node, "where") for node in nodes):
        return definition.term
    facts = running(definition.all_axes.values())
    done: dict[Expr, Expr] = {}
    unsafe: set[Expr] = set()
    for node in nodes:
        args = tuple(done[arg] for arg in node.args)
        done[node] = rebuild(node, args)
        if is_op(node, "checked") or any(arg in unsafe for arg in node.args):
            unsafe.add(node)
        elif isinstance(node, Load):
            pairs = zip(node.args, shape_of[node.source.name], strict=True)
            if not proves(scalar.all_of([(i >= 0) & (i < n) for i, n in pairs]), facts):
                unsafe.add(node)
        if is_op(done[node], "where") and is_op(node, "where") and unsafe.isdisjoint(node.args[1:]):
            done[node] = Op("select", args, node.dtype)
    return done[definition.term]
