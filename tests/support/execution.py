"""Runs a schedule between guard bytes, on outputs that start as NaN."""

from loopwright.compute_dag.evaluate import size_of
from loopwright.lowering import lower
from loopwright.lowering.native import compile_function
from loopwright.runtime.buffers import Guarded
from loopwright.runtime.function import LoadedFunction
from loopwright.runtime.kernel import prepare_constants
from loopwright.target import host_target


class Runner:
    def __init__(self, schedule, threads=2, target=None):
        self.dag, target = schedule.dag, target or host_target()
        self.winograd = schedule.uses_winograd
        self.lowered = lower(schedule, target)
        self.function = LoadedFunction(compile_function(self.lowered.main, target), threads)

    def __call__(self, *arrays, sizes=None):
        dag = self.dag
        sizes = dag.bind_sizes(dict(zip(dag.inputs, (a.shape for a in arrays), strict=True)), sizes)
        inputs = [Guarded.holding(array) for array in arrays]
        constants = [g.array for g, t in zip(inputs, dag.inputs, strict=True) if t.constant]
        prepared = [Guarded.holding(a) for a in prepare_constants(self.lowered, constants)]
        outputs = [Guarded([size_of(e, sizes) for e in t.shape], t.dtype) for t in dag.outputs]
        everything = inputs + prepared + outputs
        slots = [None if i in self.lowered.unused else g.array for i, g in enumerate(everything)]
        call = self.function.bind(slots, [sizes[d.name] for d in dag.dims], guarded=True)
        call()
        assert all(g.intact() for g in everything) and call.workspace_intact()
        return [g.array for g in outputs]


def run(schedule, *arrays, sizes=None):
    outputs = Runner(schedule)(*arrays, sizes=sizes)
    return outputs[0] if len(outputs) == 1 else outputs
