"""The state that steps act on: the stages, and the record of how they came about."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, TypeAlias
from weakref import WeakKeyDictionary

from loopwright.compute_dag import AccessAnalyzer, ComputeDAG, Extent, Load, Tensor
from loopwright.compute_dag.access import Computation
from loopwright.errors import InputError, ScheduleError, suggest
from loopwright.loop_state.algorithms.word_reads import is_view
from loopwright.loop_state.definition import Definition, definitions_of
from loopwright.loop_state.printer import show_nest
from loopwright.loop_state.stage import Stage, Stages, readers_of
from loopwright.loop_state.steps.gpu_legality import check_gpu
from loopwright.loop_state.steps.legality import check_attach_points
from loopwright.loop_state.steps.trace import Step

StageName: TypeAlias = str | Tensor
Origin: TypeAlias = Mapping[str, int | str | bool]

# Shared between the schedules of a DAG, so that the caches keyed on definitions hit.
_plain_stages: WeakKeyDictionary[ComputeDAG, Stages] = WeakKeyDictionary()


class _StageAnalyzer(AccessAnalyzer[str]):
    def __init__(self, dag: ComputeDAG, definitions: tuple[Definition, ...]) -> None:
        self._named: dict[str, Computation] = {dag.names[t]: t for t in dag.inputs}
        self._named |= {definition.name: definition for definition in definitions}
        super().__init__(list(self._named), [dag.names[t] for t in dag.outputs])

    def _computation(self, tensor: str) -> Computation:
        return self._named[tensor]

    def _source(self, load: Load) -> str:
        return str(load.source.name)


_analyze = lru_cache(64)(_StageAnalyzer)  # most steps leave every definition as it is


class Firing(NamedTuple):
    """A sketch rule that applied to a stage, with the analysis that the rule saw."""

    stage: str
    rule: str
    reason: str
    access: AccessAnalyzer[str]


class LoopState:
    """The stages of a DAG with their loops, and the steps that arranged them."""

    firings: tuple[Firing, ...] = ()  # for `explain`; they are not stored
    _for_gpu = False  # whether it has a step that only a GPU can carry out

    def __init__(self, dag: ComputeDAG) -> None:
        if not isinstance(dag, ComputeDAG):
            raise InputError(f"a schedule is made for a ComputeDAG, not {type(dag).__name__}")
        if dag not in _plain_stages:
            _plain_stages[dag] = {d.name: Stage.plain(d) for d in definitions_of(dag)}
        self.dag = dag
        self.steps: tuple[Step, ...] = ()
        self.origin: Origin = {}  # the search decisions that led here
        self._stages = _plain_stages[dag]
        self._inputs = {dag.names[tensor]: tensor for tensor in dag.inputs}
        self._outputs = tuple(dag.names[tensor] for tensor in dag.outputs)

    @cached_property
    def access(self) -> AccessAnalyzer[str]:
        """The access analysis of the stages as they are now, by name."""
        return _analyze(self.dag, tuple([stage.definition for stage in self._stages.values()]))

    def __str__(self) -> str:
        return show_nest(self._stages, self._precomputed(), self._views())

    def __repr__(self) -> str:
        return f"<Schedule of {len(self.steps)} steps>\n{self}"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LoopState):
            return NotImplemented
        same_dag = self.dag is other.dag or self.dag.workload_key == other.dag.workload_key
        return self.steps == other.steps and same_dag

    def __hash__(self) -> int:
        return hash(self.steps)

    def _stage(self, which: StageName) -> Stage:
        name = self._name(which)
        if name not in self._stages:
            if name in self._inputs:
                raise ScheduleError(f"{name} is an input, so it has no loops to schedule")
            raise ScheduleError(f"there is no stage {name!r}; {suggest(name, self._stages)}")
        return self._stages[name]

    def _name(self, which: StageName) -> str:
        if isinstance(which, str):
            return which
        if not isinstance(which, Tensor) or which not in self.dag.names:
            raise ScheduleError(f"{which!r} is not a tensor of this schedule's DAG")
        return self.dag.names[which]

    def _place(self, name: str) -> int:
        """A name's position among the inputs and the stages, which no renaming changes."""
        return [*self._inputs, *self._stages].index(name)

    def _shape_of(self, name: str) -> tuple[Extent, ...]:
        return (self._inputs.get(name) or self._stages[name].definition).shape

    def _new_name(self, name: str) -> str:
        while name in self._stages or name in self._inputs:
            name += "_"
        return name

    def _precomputed(self) -> set[str]:
        """The stages that depend on constants alone, and so can run when the kernel is built."""
        known = {
            name
            for name, tensor in self._inputs.items()
            if tensor.constant and all(isinstance(extent, int) for extent in tensor.shape)
        }
        for name, stage in self._stages.items():
            definition = stage.definition
            from_constants = definition.reads and known.issuperset(definition.reads)
            if from_constants and definition.is_static and name not in self._outputs:
                known.add(name)
        for name in reversed(self._stages):
            attach_point = self._stages[name].attach_point
            if attach_point is not None and attach_point.stage not in known:
                known.discard(name)
        return known.difference(self._inputs)

    def _views(self) -> set[str]:
        """The stages that are an input's own memory, so that nothing computes them."""
        return {name for name, stage in self._stages.items() if is_view(stage, self._inputs)}

    def _next(self, step: Step, stages: Stages, attach_points_changed: bool = True) -> Self:
        if attach_points_changed:
            check_attach_points(stages)
        if self._for_gpu:
            check_gpu(stages)
        following = self._with_origin({})
        following._stages, following.steps = stages, (*self.steps, step)
        return following

    def _with_origin(self, origin: Origin) -> Self:
        marked = object.__new__(type(self))
        marked.__dict__.update(self.__dict__)
        marked.__dict__.pop("access", None)
        marked.origin = origin
        return marked

    def _updated(self, step: Step, stage: Stage, attach_points_changed: bool = False) -> Self:
        return self._next(step, {**self._stages, stage.name: stage}, attach_points_changed)

    def _expanded(self, step: Step, added: Iterable[Definition], stage: Stage) -> Self:
        """Replace a stage, and put new ones just before it."""
        stages: Stages = {}
        for name, other in self._stages.items():
            if name == stage.name:
                stages.update({definition.name: Stage.plain(definition) for definition in added})
            stages[name] = stage if name == stage.name else other
        return self._next(step, stages)

    def _readers(self, name: str) -> list[Stage]:
        return readers_of(self._stages, name)

    def _attached_to(self, consumer: str) -> list[Stage]:
        stages = self._stages.values()
        return [s for s in stages if s.attach_point and s.attach_point.stage == consumer]
