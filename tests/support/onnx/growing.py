"""An ONNX model that grows a node at a time, while onnxruntime runs each node on several samples.

Nothing here reasons about shapes. An extent is the tuple of its sizes in the samples, and a node
that onnxruntime rejects is taken back.
"""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tests.support.peer import session_of

OPSET = 21
_REFUSALS = errors.Fail, errors.InvalidArgument, errors.NotImplemented, errors.RuntimeException
_MOST_ELEMENTS = 30_000
_DEEPEST = 2  # subgraphs inside one another
_LARGEST = 2048  # with six bits after the point, sums and products of these still round to nothing
#: Any other operator is exact on short binary fractions, in every order of evaluation.
_ROUNDING = {"Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Erf", "Exp", "Sqrt", "Log", "Pow"}
_ROUNDING |= {"LayerNormalization", "InstanceNormalization", "BatchNormalization", "Reciprocal"}
_ROUNDING |= {"ReduceMean", "ReduceL2", "AveragePool", "GlobalAveragePool", "Gelu", "Resize", "Div"}
_ROUNDING |= {"ReduceLogSumExp", "LpNormalization", "LRN", "LSTM", "GRU", "RNN"}


class Rejected(Exception):
    """The step does not fit its operands."""


def need(condition):
    if not condition:
        raise Rejected


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(eq=False)
class Value:
    name: str
    arrays: dict  # by sample
    exact: bool = True  # no rounding went into it, so a comparison or an index may depend on it
    scale: float = 1.0  # of the largest number behind it, which bounds its rounding errors

    @property
    def dtype(self):
        return next(iter(self.arrays.values())).dtype.name

    @property
    def ndim(self):
        return next(iter(self.arrays.values())).ndim

    def declared(self, shape=None):
        return helper.make_tensor_value_info(self.name, code_of(self.dtype), shape)


class Growth:
    def __init__(self, seed, samples):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.live = list(range(samples))  # the samples on which every node so far runs
        self.nodes, self.constants, self.inputs, self.values = [], [], [], []
        self.dim_names = {}
        self._named, self._depth = {}, 0

    def value(self, arrays, exact=True, scale=1.0):
        name = f"v{len(self._named)}"
        self._named[name] = Value(name, arrays, exact, scale)
        return self._named[name]

    def shape(self, x):
        return [tuple(x.arrays[s].shape[axis] for s in self.live) for axis in range(x.ndim)]

    def fixed(self, size):
        return (size,) * len(self.live)

    def random(self, shape, dtype):
        whole = self.numbers.integers(-4, 5, shape)
        if dtype == "bool":
            return np.asarray(whole > -2)
        return np.asarray(whole / 2 if "float" in dtype else whole).astype(dtype)

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        made = self.value(dict.fromkeys(self.live, array))
        self.constants.append(numpy_helper.from_array(array, made.name))
        return made

    def weights(self, *shape, dtype="float32"):
        return self.constant(self.random(shape, dtype))

    def input(self, shape, dtype="float32", fill=None):
        """`fill(place of the sample, its shape)` gives the data, which is otherwise random."""
        fill = fill or (lambda _, sizes: self.random(sizes, dtype))
        arrays = [fill(at, [extent[at] for extent in shape]) for at in range(len(self.live))]
        made = self.value({s: np.asarray(a, dtype) for s, a in zip(self.live, arrays, strict=True)})
        self.inputs.append((made, made.declared(list(map(self._declared, shape)))))
        return made

    def _declared(self, extent):
        if len(set(extent)) == 1:
            return extent[0]
        if self.rng.random() < 0.15:  # nothing tells the compiler what it equals
            return None
        key = tuple(zip(self.live, extent, strict=True))
        # Names order the terms of a size, and some of these are also the compiler's.
        name = self.rng.choice(["d", "n", "k", "i", "unk__", "a size "]) + str(len(self.dim_names))
        return self.dim_names.setdefault(key, name)

    def op(self, kind, *operands, outputs=1, **attributes):
        """Lists and numbers among the operands become constants."""
        args = [a if a is None or isinstance(a, Value) else self.constant(a) for a in operands]
        results = [self.value({}) for _ in range(outputs)]
        names = [[v.name if v else "" for v in values] for values in (args, results)]
        node = helper.make_node(kind, *names, **attributes)
        sources = [self._named[name] for name in _read_by(node)]
        self._run(node, sources, results)
        for result in results:
            self._judge(result, kind, sources)
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def _run(self, node, sources, results):
        wanted = [helper.make_empty_tensor_value_info(result.name) for result in results]
        graph = helper.make_graph([node], "step", [v.declared() for v in sources], wanted)
        try:
            session, quiet = session_of(_model_of(graph)), onnxruntime.RunOptions()
        except _REFUSALS:
            raise Rejected from None
        quiet.log_severity_level = 4
        for sample in self.live:
            with contextlib.suppress(*_REFUSALS):
                arrays = session.run(None, {v.name: v.arrays[sample] for v in sources}, quiet)
                if all(a.size <= _MOST_ELEMENTS and np.isfinite(a).all() for a in arrays):
                    for result, array in zip(results, arrays, strict=True):
                        result.arrays[sample] = array
        self.keep(lambda sample: sample in results[0].arrays)

    def keep(self, fits):
        """Gives up the samples that do not fit. That changes extents, so the step starts again."""
        live = list(filter(fits, self.live))
        if live != self.live:
            if len(live) >= 5 and self.rng.random() < 0.3:
                self.live = live
            raise Rejected

    def _judge(self, result, kind, sources):
        arrays = [array.astype("float64") for array in result.arrays.values()]
        largest = max(np.abs(array).max(initial=0) for array in arrays)
        need(len({array.ndim for array in arrays}) == 1)
        if "float" in result.dtype:
            need(largest <= _LARGEST)
            short = all((array * 64 % 1 == 0).all() for array in arrays)
            result.exact = short and kind not in _ROUNDING and all(v.exact for v in sources)
            result.scale = max(largest, 1, *(v.scale for v in sources if not v.exact))

    def attempt(self, step, *args):
        """The step's result; or None, and then it leaves nothing behind."""
        lists = self.nodes, self.constants, self.inputs, self.values
        lengths = list(map(len, lists))
        try:
            return step(self, *args)
        except Rejected:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None

    def subgraph(self, parameters, build):
        """The graph of the values that `build` returns, and those values."""
        start, known = len(self.nodes), len(self.values)
        need(self._depth < _DEEPEST)
        self._depth += 1
        try:
            results = [self.op("Identity", value) for value in build()]
        finally:
            self._depth -= 1
        nodes, self.nodes[start:], self.values[known:] = self.nodes[start:], [], []
        declared = [[v.declared() for v in values] for values in (parameters, results)]
        return helper.make_graph(nodes, "body", *declared), results

    def model(self, outputs):
        declared = [value.declared() for value in outputs]
        inputs = [info for _, info in self.inputs]
        return _model_of(helper.make_graph(self.nodes, "grown", inputs, declared, self.constants))

    def feeds(self, sample):
        return {value.name: value.arrays[sample] for value, _ in self.inputs}


def _read_by(node):
    """The names of its inputs, and of what its subgraphs take from outside."""
    names = list(filter(None, node.input))
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {v.name for v in graph.input} | {name for n in graph.node for name in n.output}
        names += [name for inner in graph.node for name in _read_by(inner) if name not in own]
    return list(dict.fromkeys(names))


def _model_of(graph):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
